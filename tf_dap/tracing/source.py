"""The statements and lambdas of a source file.

A *clause* is a statement, an `except` or a `case`, without the statements nested in it. So the clause of an `if` covers
only the lines of its condition. Several clauses can share a line, as in `if done: break`.
"""

from __future__ import annotations

import ast
import collections
import dis
import functools
import linecache
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from tf_dap.source_map.events import Statement

Clause = ast.stmt | ast.ExceptHandler | ast.match_case
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_BOOKKEEPING_INSTRUCTIONS = {"RESUME", "RETURN_VALUE", "COPY_FREE_VARS", "MAKE_CELL"}


class AttributeStore(NamedTuple):
    """A statement's change of an attribute, as in `block.rate = 0`. What the source does not tell is None."""

    owner: str | None  # the name that holds the object
    attribute: str | None


class SourceFile:
    """A parsed file, with its statements by line. A file that does not parse has no statements."""

    def __init__(self, text: str) -> None:
        self.text = text
        try:
            with warnings.catch_warnings(action="ignore"):  # Python has already shown them once
                self.tree = ast.parse(text)
        except (SyntaxError, ValueError):
            self.tree = ast.Module([], [])
        self._lambdas: list[ast.Lambda] = []
        self._statements: dict[int, Statement] = {}
        self._clauses: dict[int, list[Clause]] = {}
        self._statements_of_calls: dict[int, Statement] = {}
        self._for_loops: list[ast.For] = []
        self.stores: dict[int, set[AttributeStore]] = {}
        """The attributes that each statement sets, by the statement's first line."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Lambda):
                self._lambdas.append(node)
            elif isinstance(node, Clause):
                self._add_clause(node)
            if isinstance(node, ast.For):
                self._for_loops.append(node)

    def _add_clause(self, clause: Clause) -> None:
        expressions = list(own_expressions(clause))
        lines = _lines_of_clause(clause, expressions)
        first_line = lines[0]
        # A breakpoint in a lambda's body is for the lambda, unless the statement begins on that line too.
        binds = set(lines)
        for node in expressions:
            if isinstance(node, ast.Lambda):
                binds.difference_update(_lines_of(node.body))
        binds.add(first_line)
        statement = Statement(first_line, frozenset(binds))
        for line in lines:
            self._statements.setdefault(line, statement)  # the outermost clause on a line comes first
            self._clauses.setdefault(line, []).append(clause)
        for store in _attribute_stores(expressions):
            self.stores.setdefault(first_line, set()).add(store)

    def statement(self, line: int) -> Statement:
        """The statement that covers a line. A line that no statement covers counts as a statement of its own."""
        return self._statements.get(line) or Statement.at(line)

    def statement_of_call(self, line: int) -> Statement:
        """The piece of a statement that makes the call on a line, such as one layer of a list that spans many lines.

        model = Sequential([  # a piece, with the last line
            Dense(8),         # another, since it is an item, a call, and on a line of its own
        ])
        """
        if line not in self._statements_of_calls:
            for piece in self._pieces_of_statement(line):
                self._statements_of_calls.update(dict.fromkeys(piece.binds, piece))
        return self._statements_of_calls.setdefault(line, self.statement(line))

    def _pieces_of_statement(self, line: int) -> list[Statement]:
        whole = self.statement(line)
        first_line_of_piece = dict.fromkeys(whole.binds, whole.line)  # for each line
        for call in _calls_as_items(self.expressions(line)):  # outer ones first
            if first_line_of_piece.get(call.lineno) == call.lineno:
                continue
            lines = whole.binds.intersection(_lines_of(call)) | {call.lineno}
            first_line_of_piece.update(dict.fromkeys(lines, call.lineno))
        pieces = collections.defaultdict(set)
        for each, first_line in first_line_of_piece.items():
            pieces[first_line].add(each)
        return [Statement(first_line, frozenset(lines)) for first_line, lines in pieces.items()]

    def loop_variables(self, line: int) -> set[str]:
        """The targets of the `for` loops around a line."""
        around = (loop for loop in self._for_loops if line in _lines_of(loop))
        return {name for loop in around for name in bound_names(loop.target)}

    def clauses(self, line: int) -> list[Clause]:
        """The clauses that cover a line, outermost first."""
        return self._clauses.get(line, [])

    def holds(self, line: int, *kinds: type) -> bool:
        """Whether a line has a clause of one of these classes, such as `ast.Return`."""
        return any(isinstance(clause, kinds) for clause in self.clauses(line))

    def expressions(self, line: int) -> Iterator[ast.AST]:
        """All the nodes in the clauses that cover a line."""
        for clause in self.clauses(line):
            yield from own_expressions(clause)

    def names_read(self, line: int) -> set[str]:
        """The names that the clauses on a line read."""
        names = (node for node in self.expressions(line) if isinstance(node, ast.Name))
        return {name.id for name in names if isinstance(name.ctx, ast.Load)}

    def names_on(self, statement: Statement) -> set[str]:
        """The words on a statement's lines that may be names."""
        return {word for line in statement.binds for word in re.findall(r"\w+", self._line_texts.get(line, ""))}

    @functools.cached_property
    def _line_texts(self) -> dict[int, str]:
        return dict(enumerate(self.text.split("\n"), 1))

    def may_catch(self, line: int) -> bool:
        """Whether a line is in a `try` that has an `except`."""
        tries = (node for node in ast.walk(self.tree) if isinstance(node, ast.Try) and node.handlers)
        return any(node.lineno <= line < node.handlers[0].lineno for node in tries)

    def is_one_line_loop(self, line: int) -> bool:
        """Whether a loop's body begins on a line of its header, as in `for layer in layers: x = layer(x)`."""
        return any(isinstance(clause, _LOOPS) and clause.body[0].lineno == line for clause in self.clauses(line))

    def definition_of(self, code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
        """The `def` or the lambda that some code was compiled from."""
        if code.co_name == "<lambda>":
            return self._lambda_of(code)
        for clause in self.clauses(code.co_firstlineno):
            if isinstance(clause, ast.FunctionDef) and clause.name == code.co_name:
                return clause
        return None

    def _lambda_of(self, code: CodeType) -> ast.Lambda | None:
        """Several lambdas can share a line, so find the innermost whose body holds all the code's instructions."""
        starts = [(each.lineno, each.col_offset) for each in _body_positions(code) if each.end_col_offset]
        if not starts:
            return None
        candidates = []
        for node in self._lambdas:
            if node.lineno != code.co_firstlineno:
                continue
            body_start = (node.body.lineno, node.body.col_offset)
            body_end = (node.body.end_lineno, node.body.end_col_offset)
            if all(body_start <= start < body_end for start in starts):
                candidates.append(node)
        return max(candidates, key=lambda node: node.col_offset, default=None)

    def rebound_free_variables(self, code: CodeType) -> set[str]:
        """The closure variables of some code that an enclosing function can bind more than once."""
        enclosing = self._outermost_function_around(code.co_firstlineno)
        if enclosing is None:
            return set()
        bound: set[str] = set()
        rebound: set[str] = set()
        for node in ast.walk(enclosing):
            if isinstance(node, _LOOPS):
                rebound.update(bound_names(node))
            elif name := _name_bound_by(node):
                if name in bound:
                    rebound.add(name)
                bound.add(name)
        return rebound.intersection(code.co_freevars)

    def _outermost_function_around(self, line: int) -> ast.AST | None:
        for node in ast.walk(self.tree):
            if isinstance(node, _FUNCTIONS) and line > node.lineno and line in _lines_of(node):
                return node
        return None


def source_of(filename: str) -> SourceFile:
    """A file as `linecache` has it, which also knows the cells of a notebook."""
    return _parse("".join(linecache.getlines(filename)))


_parse = functools.lru_cache(maxsize=64)(SourceFile)


def _lines_of(node: ast.AST) -> range:
    """The lines that a node covers. A node such as an operator has none."""
    first = getattr(node, "lineno", None)
    if not first:
        return range(0)
    last = getattr(node, "end_lineno", first)
    return range(first, last + 1)


def _lines_of_clause(clause: Clause, expressions: Sequence[ast.AST]) -> range:
    """The lines of a simple statement, or the lines of a compound statement's header, including its decorators."""
    first = clause.pattern.lineno if isinstance(clause, ast.match_case) else clause.lineno
    lines = {first}
    for node in expressions:
        lines.update(_lines_of(node))
    is_simple_statement = isinstance(clause, ast.stmt) and not hasattr(clause, "body") and not hasattr(clause, "cases")
    if is_simple_statement:
        lines.update(_lines_of(clause))
    return range(min(lines), max(lines) + 1)


def _calls_as_items(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """The items of lists, tuples and dicts, values of keywords and the arguments of `compile` that are calls."""
    for node in nodes:
        match node:
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(values=items):
                yield from (item for item in items if isinstance(item, ast.Call))
            case ast.Call(func=ast.Attribute(attr="compile"), args=items):
                yield from (item for item in items if isinstance(item, ast.Call))
            case ast.keyword(value=ast.Call() as item) | ast.ListComp(elt=ast.Call() as item):
                yield item


def _attribute_stores(expressions: Sequence[ast.AST]) -> Iterator[AttributeStore]:
    """The attributes that a clause sets, as in `blocks[3].rate = 0`, `block.rates[0] = 0` and `setattr(...)`."""
    called_setattrs: set[ast.AST] = set()
    for node in expressions:
        match node:
            case (
                ast.Attribute(value=owner, attr=name, ctx=ast.Store())
                | ast.Subscript(value=ast.Attribute(value=owner, attr=name), ctx=ast.Store())
            ):
                yield AttributeStore(_plain_name(owner), name)
            case ast.Call(func=ast.Name(id="setattr"), args=[owner, attribute, _]):
                called_setattrs.add(node.func)
                known_name = str(attribute.value) if isinstance(attribute, ast.Constant) else None
                yield AttributeStore(_plain_name(owner), known_name)
            case ast.Name(id="setattr") if node not in called_setattrs:  # as in `map(setattr, ...)`
                yield AttributeStore(None, None)


def _plain_name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else None


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
    return None


def bound_names(node: ast.AST) -> set[str]:
    """The names that are assigned or are parameters, anywhere in a node."""
    names = set()
    for inner in ast.walk(node):
        if name := _name_bound_by(inner):
            names.add(name)
    return names


def names_in(node: ast.AST) -> set[str]:
    """The names that are read, assigned or deleted, anywhere in a node."""
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def own_expressions(node: ast.AST) -> Iterator[ast.AST]:
    """All the nodes in a statement other than the statements nested in it, depth first."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, Clause):
            yield child
            yield from own_expressions(child)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Some code, and the code of all the functions, classes and comprehensions nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def lambda_statement(code: CodeType) -> Statement:
    """The body of a lambda, as one statement."""
    lines = {position.lineno for position in _body_positions(code) if position.lineno}
    if not lines:
        return Statement.at(code.co_firstlineno)
    return Statement(min(lines), frozenset(range(min(lines), max(lines) + 1)))


def _body_positions(code: CodeType) -> list[dis.Positions]:
    """The source positions of a lambda's instructions, but for those that Python adds around the body."""
    positions = []
    for instruction in dis.get_instructions(code):
        if instruction.opname in _BOOKKEEPING_INSTRUCTIONS:
            continue
        if instruction.positions and instruction.positions.lineno:
            positions.append(instruction.positions)
    return positions
