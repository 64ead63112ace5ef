"""The shape of the Python that AutoGraph generates."""

from __future__ import annotations

import ast
import os
import tempfile
from types import FrameType
from typing import NamedTuple


class ControlStatement(NamedTuple):
    """An `if`, `while` or `for` that AutoGraph has turned into a call and some nested functions."""

    bodies: list[str]
    test: str | None  # the function that decides whether a loop goes on
    condition: ast.expr | None  # of an `if`
    kept: frozenset[str]  # the names whose values leave the statement when it becomes a graph op

    @property
    def is_loop(self) -> bool:
        return self.condition is None


def file_prefix() -> str:
    return os.path.join(tempfile.gettempdir(), "__autograph_generated_file")


def is_autograph(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("tensorflow.python.autograph.")


def is_vectorizer(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_pfor_impl" and str(frame.f_globals.get("__name__")).startswith("tensorflow.")


def operator_name(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id="ag__"), attr=name)):
            return name
    return None


def control_statement(node: ast.stmt) -> ControlStatement | None:
    """Read a generated statement as an `if`, `while` or `for`. None if it is none of them."""
    if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
        return None
    match operator_name(node.value), node.value.args:
        case "if_stmt", [condition, ast.Name(id=body), ast.Name(id=orelse), _, _, names, count]:
            kept = ast.literal_eval(names)[: ast.literal_eval(count)]
            return ControlStatement([body, orelse], None, condition, frozenset(kept))
        case ("while_stmt", [test, ast.Name(id=body), _, _, names, _]) | (
            "for_stmt",
            [_, test, ast.Name(id=body), _, _, names, _],
        ):
            name = test.id if isinstance(test, ast.Name) else None
            return ControlStatement([body], name, None, frozenset(ast.literal_eval(names)))
    return None


def is_placeholder(node: ast.expr) -> bool:
    return operator_name(node) in ("Undefined", "UndefinedReturnValue")


def opens_function_scope(node: ast.stmt) -> bool:
    return isinstance(node, ast.With) and operator_name(node.items[0].context_expr) == "FunctionScope"


def user_lambda(node: ast.AST) -> ast.Lambda | None:
    """The user's lambda that this node wraps, if any. AutoGraph leaves its own, as for `and`, unwrapped."""
    if isinstance(node, ast.Call) and operator_name(node) == "autograph_artifact":
        return node.args[0] if isinstance(node.args[0], ast.Lambda) else None
    return None
