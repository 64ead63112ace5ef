"""Chooses the names whose values the editor shows at the ends of lines during a stop. The debugger gives the values."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from lsprotocol import types

from tf_dap.features.editor import run_map
from tf_dap.features.lsp.document import Document
from tf_dap.features.lsp.syntax import FunctionNode, all_parameters, holds_line, own_nodes
from tf_dap.source_map import part_frames

InlineValue = types.InlineValueVariableLookup | types.InlineValueEvaluatableExpression


def inline_values(
    document: Document, notes: run_map.RunMap, stopped_at: types.Range, wanted: types.Range
) -> Iterator[InlineValue]:
    """Show each name once, where it was last bound. At an earlier line, the name's present value would be wrong."""
    stopped_line = stopped_at.start.line + 1
    is_layers_line = stopped_line in notes.lines and notes.lines[stopped_line].is_layers_line
    if is_layers_line:
        end = document.end_of_line(stopped_line)
        yield types.InlineValueVariableLookup(
            types.Range(end, end), case_sensitive_lookup=True, variable_name="outputs"
        )
    for name, node in _last_bindings(document.tree, stopped_line).items():
        if is_layers_line and name in part_frames.OF_LAYER:
            continue  # the layer's frame has another value under that name
        place = document.range_of(node)
        if not wanted.start.line <= place.start.line <= wanted.end.line:
            continue
        if isinstance(node, ast.Attribute):
            yield types.InlineValueEvaluatableExpression(place, name)
        else:
            yield types.InlineValueVariableLookup(place, case_sensitive_lookup=True, variable_name=name)


def _last_bindings(tree: ast.Module, line: int) -> dict[str, ast.expr | ast.arg]:
    """The parameter or the target that last bound each name, such as `x` or `self.h`, before a stop on `line`."""
    bindings: dict[str, ast.expr | ast.arg] = {}
    for scope in _scopes_at(tree, line):
        if isinstance(scope, FunctionNode):
            for parameter in all_parameters(scope):
                if parameter.arg not in ("self", "cls"):
                    bindings[parameter.arg] = parameter
        for target in _targets_before(scope, line):
            bindings[ast.unparse(target)] = target
    return bindings


def _scopes_at(tree: ast.Module, line: int) -> list[ast.AST]:
    """The scopes that a stop on `line` may be in: the innermost function, and any lambdas on that line.

    A line alone cannot tell a stop in a lambda from a stop in the code around the lambda. Offering the names of both
    is harmless, since a lookup that fails shows nothing. But if both use the same name, no scope is offered.
    """
    scope = _innermost_function(tree, line)
    lambdas = [node for node in own_nodes(scope) if isinstance(node, ast.Lambda) and holds_line(node.body, line)]
    if not lambdas:
        return [scope]
    outer_names = {node.id for node in own_nodes(scope) if isinstance(node, ast.Name)}
    outer_names.update(node.arg for node in own_nodes(scope) if isinstance(node, ast.arg))
    for function in lambdas:
        if any(parameter.arg in outer_names for parameter in all_parameters(function)):
            return []
    return [scope, *lambdas]


def _innermost_function(tree: ast.Module, line: int) -> ast.AST:
    """The innermost `def` whose body has this line, or else the module."""
    scope: ast.AST = tree
    for node in ast.walk(tree):  # outermost first
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.lineno < line and holds_line(node, line):
            scope = node
    return scope


def _targets_before(scope: ast.AST, line: int) -> Iterator[ast.expr]:
    """The targets of a scope's assignments and loops that can have run before a stop on `line`, in source order."""
    in_other_branch: set[ast.AST] = set()
    for node in own_nodes(scope):
        if not isinstance(node, ast.stmt) or node.lineno >= line or node in in_other_branch:
            continue
        if isinstance(node, ast.If) and _is_in_else_branch(node, line):
            for statement in node.body:
                in_other_branch.update(ast.walk(statement))
        elif isinstance(node, ast.For):
            yield from run_map.assignment_targets(node.target)
        elif not holds_line(node, line):
            yield from run_map.assignment_targets(node)


def _is_in_else_branch(statement: ast.If, line: int) -> bool:
    if not statement.orelse:
        return False
    return statement.orelse[0].lineno <= line and holds_line(statement, line)
