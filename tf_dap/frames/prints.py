"""Does a `print` of the user's graph code, with the values of the run."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
from types import CodeType

from tf_dap.frames.graph_frame import GraphFrame
from tf_dap.record.source import source_of

_HARMLESS = ("str", "repr", "len", "type", "format")


def write(frame: GraphFrame) -> None:
    """An argument that has no effect is evaluated again, so `x.shape` is live too. Others are as the trace had them."""
    assert frame.event.printed
    values, options, tensors = (frame.restored(part) for part in frame.event.printed)
    expressions = _arguments(frame.f_code.co_filename, frame.f_lineno) if frame.f_code.co_name != "<lambda>" else ()
    with frame.as_on_the_line(()):
        if len(expressions) == len(values):
            values = [_evaluated(code, frame, value) for code, value in zip(expressions, values, strict=True)]
        texts = [str(value) for value in values]
        for symbolic, tensor in tensors.items():
            live = repr(tensor) if symbolic.startswith("<") else format(tensor)  # as an f-string has it
            texts = [text.replace(symbolic, live) for text in texts]
        print(*texts, **{**options, "file": getattr(sys, options["file"])})


def _evaluated(code: CodeType | None, frame: GraphFrame, as_traced: object) -> object:
    with contextlib.suppress(Exception):
        if code:
            return eval(code, frame.event.call.globals, frame.f_locals)
    return as_traced


@functools.lru_cache(maxsize=256)
def _arguments(file: str, line: int) -> tuple[CodeType | None, ...]:
    """For a statement that is one call of print: each argument's code, or None if it might have an effect."""
    match source_of(file).clauses(line):
        case [ast.Expr(value=ast.Call(func=ast.Name(id="print"), args=arguments))]:
            return tuple(
                compile(ast.Expression(each), file, "eval") if _is_harmless(each) else None for each in arguments
            )
    return ()


def _is_harmless(argument: ast.expr) -> bool:
    calls = (node for node in ast.walk(argument) if isinstance(node, ast.Call))
    if any(isinstance(node, ast.NamedExpr | ast.Starred | ast.comprehension) for node in ast.walk(argument)):
        return False
    return all(getattr(call.func, "id", getattr(call.func, "attr", "")) in _HARMLESS for call in calls)
