"""The quick fix that turns print into tf.print. There is none where the result would print something else."""

from __future__ import annotations

import ast
import json

from lsprotocol import types

from tf_dap.lsp.document import Document
from tf_dap.lsp.mistakes import Mistake, printed_values
from tf_dap.lsp.names import Names

_KEYWORDS = {"sep", "end"}
_MODULES = {"tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2"}


def edits_for(document: Document, names: Names, mistake: Mistake) -> list[types.TextEdit]:
    call = mistake.call
    if "jit_compile" in mistake.function.options:  # XLA has no print
        return []
    if not _KEYWORDS.issuperset(word.arg for word in call.keywords):
        return []
    if (edits := _argument_edits(document, call)) is None:
        return []
    module = _name_of_tensorflow(names, call)
    if not module and names.bindings("tf", call)[1]:
        return []
    edits.insert(0, types.TextEdit(document.range_of(call.func), f"{module or 'tf'}.print"))
    return edits if module else [_import_edit(document), *edits]


def _argument_edits(document: Document, call: ast.Call) -> list[types.TextEdit] | None:
    """Python would format a tensor into a string while tracing, so an f-string is taken apart."""
    if all(isinstance(argument, ast.Constant) or [*printed_values(argument)] == [argument] for argument in call.args):
        return []
    match call:
        case ast.Call(args=[ast.JoinedStr(values=parts) as text], keywords=[]):
            pieces = list(map(_piece, parts))
            if all(pieces):
                return [types.TextEdit(document.range_of(text), ", ".join([*pieces, 'sep=""']))]
    return None


def _piece(part: ast.expr) -> str:
    match part:
        case ast.Constant(value=str(text)):
            return json.dumps(text, ensure_ascii=False)
        case ast.FormattedValue(value=value, format_spec=None) if [*printed_values(value)] == [value]:
            return ast.unparse(value)
    return ""


def _name_of_tensorflow(names: Names, near: ast.AST) -> str:
    for node in names.nodes:
        if isinstance(node, ast.alias) and node.name in _MODULES and isinstance(names.parent[node], ast.Import):
            name = node.asname or "tensorflow"
            if node in names.bindings(name, near)[1]:
                return name
    return ""


def _import_edit(document: Document) -> types.TextEdit:
    """Where the framework is first imported, which is after any setting of os.environ that it needs."""
    first = next(node for node in document.tree.body if any(map(_imports_framework, ast.walk(node))))
    line = min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))
    start = document.position(line, 0)
    return types.TextEdit(types.Range(start, start), f"import tensorflow as tf{document.newline}")


def _imports_framework(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom) and any(
        word in ast.unparse(node) for word in ("tensorflow", "keras")
    )
