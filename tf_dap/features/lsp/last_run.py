"""Inlay hints, hovers and code lenses, made from the run map that the last debug run left for a file."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from lsprotocol import types

from tf_dap.features.editor import run_map
from tf_dap.features.editor.run_map import FunctionNotes, LineNotes, ProfiledTime, RunMap
from tf_dap.features.lsp.document import Document
from tf_dap.features.lsp.syntax import FunctionNode, holds_line

_MAX_SHOWN_TYPES = 3
_MAX_HINT_LENGTH = 43  # VS Code cuts a line's hints off there
_STARTS_ICON = re.compile(r"\$(?=\()")  # in a lens, VS Code draws `$(name)` as an icon


def type_hints(document: Document, notes: RunMap, wanted: types.Range) -> Iterator[types.InlayHint]:
    """The dtype and shape of each assigned name, just after the name."""
    for node in ast.walk(document.tree):
        if not isinstance(node, ast.stmt) or node.lineno not in notes.lines:
            continue
        line_notes = notes.lines[node.lineno]
        if line_notes.time:  # the time comes last, and would be cut off
            continue
        for target in run_map.assignment_targets(node):
            tensor_types = line_notes.types.get(ast.unparse(target))
            position = document.end_of(target)
            if tensor_types and wanted.start <= position <= wanted.end:
                tooltip = "The dtype and shape in the last debug run"
                label = f": {_alternatives(tensor_types)}"
                yield types.InlayHint(position, label, types.InlayHintKind.Type, tooltip=tooltip)


def output_hints(document: Document, notes: RunMap, wanted: types.Range) -> Iterator[types.InlayHint]:
    """The dtype and shape that a Keras layer gives, at the end of its line."""
    for line, line_notes in notes.lines.items():
        if line_notes.outputs and not line_notes.time and _is_wanted(line, wanted):
            label = f"→ {_alternatives(line_notes.outputs)}"
            tooltip = "The layer's output in the last debug run"
            yield types.InlayHint(document.end_of_line(line), label, tooltip=tooltip, padding_left=True)


def _alternatives(tensor_types: list[str]) -> str:
    shown = tensor_types[:_MAX_SHOWN_TYPES]
    if len(tensor_types) > _MAX_SHOWN_TYPES:
        shown.append("…")
    return " | ".join(shown)


def _is_wanted(line: int, wanted: types.Range) -> bool:
    return wanted.start.line <= line - 1 <= wanted.end.line


def time_hints(document: Document, notes: RunMap, wanted: types.Range) -> Iterator[types.InlayHint]:
    """The profiled time of each line, at the line's end."""
    for line, line_notes in notes.lines.items():
        time = line_notes.time
        if time and _is_wanted(line, wanted):
            label = _time_label(time, line_notes.outputs)
            tooltip = _time_tooltip(time)
            if line_notes.outputs:
                tooltip += f" It gives {_alternatives(line_notes.outputs)}."
            yield types.InlayHint(document.end_of_line(line), label, tooltip=tooltip, padding_left=True)


def _time_label(time: ProfiledTime, outputs: list[str]) -> str:
    """The share and the time, such as `95% slowest · 4.10 ms shared`, and then as much else as fits."""
    label = _time_text(time)
    extras = [f"→ {_alternatives(outputs)}"] if outputs else []
    if time.share_of_peak:
        extras.append(f"~{time.share_of_peak:.0%} of peak")
    for extra in extras:
        if len(f"{label} · {extra}") <= _MAX_HINT_LENGTH:
            label = f"{label} · {extra}"
    return label


def _time_tooltip(time: ProfiledTime) -> str:
    text = f"This line's ops in each step of {time.step_name}, in the last profiled run: {_both_ways(time)}."
    if time.fused:
        text += f" {_milliseconds(time.fused)} more is in kernels that are fused with other lines, and counts on each."
    if time.share_of_peak:
        text += f" {_peak_sentence(time)}"
    return text


def hover(document: Document, notes: RunMap, position: types.Position) -> types.Hover | None:
    """A table of the graph nodes that the statement under the pointer made."""
    line = position.line + 1
    line_notes = notes.lines.get(line) or notes.lines.get(_first_line_of_statement(document.tree, line))
    if not line_notes or not line_notes.nodes:
        return None
    title = f"**{_counted(line_notes.node_count, 'graph node')}** from this line in the last debug run"
    text = "\n".join([title, "```text", *_node_rows(line_notes), "```"])  # TensorFlow allows no backtick in a name
    if line_notes.time and line_notes.time.share_of_peak:
        text += f"\n{_peak_sentence(line_notes.time)}"
    return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text))


def _node_rows(line_notes: LineNotes) -> list[str]:
    name_width = max(len(name) for name, _, _ in line_notes.nodes)
    op_width = max(len(op) for _, op, _ in line_notes.nodes)
    rows = [f"{name:{name_width}}  {op:{op_width}}  {outputs}".rstrip() for name, op, outputs in line_notes.nodes]
    if unlisted := line_notes.node_count - len(rows):
        rows.append(f"… and {unlisted:,} more")
    return rows


def _first_line_of_statement(tree: ast.Module, line: int) -> int:
    """The first line of the innermost statement that has this line, not counting a body. It is 0 if none has."""
    first_line = 0
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and holds_line(node, line) and line <= _last_own_line(node):
            first_line = max(first_line, node.lineno)
    return first_line


def _last_own_line(statement: ast.stmt) -> int:
    """The last line of a simple statement, or of the header of a statement that has a body."""
    has_body = hasattr(statement, "body") or hasattr(statement, "cases")
    if not has_body:
        return statement.end_lineno or statement.lineno
    header = [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr)]
    return max((part.end_lineno or 0 for part in header), default=statement.lineno)


def code_lenses(document: Document, notes: RunMap) -> Iterator[types.CodeLens]:
    """Above each traced function: its counts of ops and traces, its time, and the cause of its latest retrace."""
    functions = [node for node in ast.walk(document.tree) if isinstance(node, FunctionNode)]
    keys = [_function_key(function) for function in functions]
    for function, key in zip(functions, keys, strict=True):
        if key in notes.functions and keys.count(key) == 1:  # two lambdas can share a line, and so a key
            start = document.start_of(function)
            title = _lens_title(notes.functions[key])
            yield types.CodeLens(types.Range(start, start), types.Command(title, ""))


def _lens_title(function_notes: FunctionNotes) -> str:
    facts = [_counted(function_notes.ops, "op"), _counted(function_notes.traces, "trace")]
    if function_notes.time:
        facts += [f"{function_notes.time.share:.0%}", _both_ways(function_notes.time)]
        if function_notes.time.share_of_peak:
            facts.append(f"~{function_notes.time.share_of_peak:.0%} of peak memory")
    if function_notes.retrace:
        cause = _STARTS_ICON.sub("$\u200b", function_notes.retrace)
        facts.append(f"retraced for {cause}")
    return " · ".join(facts)


def _function_key(function: FunctionNode) -> str:
    if isinstance(function, ast.Lambda):
        return run_map.function_key("<lambda>", function.lineno)
    first_line = min(node.lineno for node in (function, *function.decorator_list))
    return run_map.function_key(function.name, first_line)


def _time_text(time: ProfiledTime) -> str:
    share = f"{time.share:.0%} slowest" if time.is_slowest else f"{time.share:.0%}"
    total = _milliseconds(time.forward + time.backward + time.fused)
    return f"{share} · {total} shared" if time.fused else f"{share} · {total}"


def _both_ways(time: ProfiledTime) -> str:
    text = _milliseconds(time.forward)
    if time.backward:
        text += f" forward, {_milliseconds(time.backward)} backward"
    return text


def _peak_sentence(time: ProfiledTime) -> str:
    return f"Its tensors hold an estimated {time.share_of_peak:.0%} of the peak memory of {time.step_name}."


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-5 else "<0.01 ms"


def _counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"
