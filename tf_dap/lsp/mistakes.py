"""Python in graph code that does not do what it seems to. Silence is better than a false alarm."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tf_dap.lsp.document import Function, own_nodes
from tf_dap.lsp.graph_code import GraphFunction, graph_functions
from tf_dap.lsp.names import Names
from tf_dap.lsp.tensors import Likelihood, Tensors

PRINT, NUMPY, APPEND = "trace-time-print", "graph-numpy", "trace-time-append"
MESSAGES = {
    PRINT: "print runs only while this function is traced, when a tensor has no value. tf.print runs with the graph, "
    "and so does print under the launch option livePrints.",
    NUMPY: "A graph tensor has no .numpy(), so this fails when traced. Use TensorFlow ops, or return the tensor.",
    APPEND: "This outer Python list grows only while the function is traced, not each time the graph runs. "
    "Return the value, or keep it in a tf.Variable or tf.TensorArray.",
}

_ASKS_FOR_MODE = {"executing_eagerly", "inside_function", "is_symbolic_tensor", "EagerTensor", "hasattr"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Mistake:
    code: str
    call: ast.Call
    function: GraphFunction


def find_mistakes(names: Names) -> list[Mistake]:
    found: list[Mistake] = []
    for function in graph_functions(names):
        words = {getattr(node, "attr", None) or getattr(node, "id", None) for node in own_nodes(function.node)}
        if words.isdisjoint(_ASKS_FOR_MODE):  # otherwise its author knows of tracing
            with contextlib.suppress(RecursionError):
                found += _Reader(names, function).read()
    return sorted(found, key=lambda mistake: (mistake.call.lineno, mistake.call.col_offset))


def printed_values(node: ast.expr) -> Iterator[ast.expr]:
    """The values whose text is in an argument of print."""
    match node:
        case (
            ast.JoinedStr(values=parts)
            | ast.Tuple(elts=parts)
            | ast.List(elts=parts)
            | ast.Call(
                func=ast.Name(id="str" | "repr") | ast.Attribute(value=ast.Constant(), attr="format"), args=parts
            )
        ):
            for part in parts:
                yield from printed_values(part)
        case ast.FormattedValue(value=inner):
            yield from printed_values(inner)
        case ast.BinOp(left=ast.Constant(value=str()) as text, right=inner):
            yield text
            yield from printed_values(inner)
        case _:
            yield node


class _Reader:
    def __init__(self, names: Names, function: GraphFunction) -> None:
        self._names = names
        self._function = function
        self._tensors = Tensors(names, function.inputs)
        self._found: list[Mistake] = []

    def read(self) -> list[Mistake]:
        body = self._function.node.body
        if isinstance(body, list):
            self._block(body)
        else:
            self._expression(body)
        return self._found

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        tensors = self._tensors
        match node:
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                self._expression(value)
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    tensors.assign(target, value)
            case ast.AugAssign(target=target, value=value):
                self._expression(value)
                tensors.assign(target, max(tensors.judge(target), tensors.judge(value)))
            case ast.Expr(value=value) | ast.Return(value=ast.expr() as value):
                self._expression(value)
            case ast.If() | ast.While() | ast.For():
                self._branches(node)
            case ast.With(items=items) if not any("init_scope" in ast.unparse(item) for item in items):
                for item in items:
                    self._forget(item)
                self._block(node.body)
            case _:  # a `try` may expect the error, and an inner function may run eagerly
                self._forget(node)

    def _branches(self, node: ast.If | ast.While | ast.For) -> None:
        tensors = self._tensors
        self._expression(node.iter if isinstance(node, ast.For) else node.test)
        before = dict(tensors.known)
        if isinstance(node, ast.For):
            tensors.assign(node.target, node.iter)
        elif "isinstance" in (test := ast.unparse(node.test)) or "is_tensor" in test:
            self._forget(node)
            return
        self._block(node.body)
        after_body, tensors.known = tensors.known, before
        self._block(node.orelse)
        tensors.known = {name: min(was, after_body.get(name, Likelihood.NO)) for name, was in tensors.known.items()}

    def _forget(self, node: ast.AST) -> None:
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                self._tensors.assign(inner, Likelihood.NO)

    def _expression(self, node: ast.AST) -> None:
        if isinstance(node, Function):
            return
        before = self._tensors.known
        if isinstance(node, _COMPREHENSIONS):
            self._tensors.known = dict(before)
            for loop in node.generators:
                self._tensors.assign(loop.target, loop.iter)
        for child in ast.iter_child_nodes(node):
            self._expression(child)
        if isinstance(node, ast.NamedExpr):
            self._tensors.assign(node.target, node.value)
        elif isinstance(node, ast.Call) and (code := self._judge(node)):
            self._found.append(Mistake(code, node, self._function))
        self._tensors.known = before

    def _judge(self, call: ast.Call) -> str | None:
        match call:
            case ast.Call(func=ast.Attribute(value=tensor, attr="numpy"), args=[]) if self._tensors.judge(tensor):
                return NUMPY
            case ast.Call(func=ast.Attribute(value=target, attr="append" | "extend"), args=[item]):
                return APPEND if self._is_outer_list(target) and self._is_meant_for_each_run(call, item) else None
        return PRINT if self._names.qualified(call.func) == "builtins.print" and self._prints_tensor(call) else None

    def _prints_tensor(self, call: ast.Call) -> bool:
        values = [value for argument in call.args for value in printed_values(argument)]
        is_deliberate = any(isinstance(v, ast.Constant) and _speaks_of_tracing(str(v.value)) for v in values)
        may_be_converted = "experimental_autograph_options" in self._function.options
        return not is_deliberate and not may_be_converted and any(map(self._tensors.is_sure, values))

    def _is_outer_list(self, target: ast.expr) -> bool:
        """One that the function only adds to. If it also reads or resets the list, that is scratch space."""
        made, name = self._names.values(target), ast.unparse(target)
        if not made or not all(map(self._is_list, made)) or _speaks_of_tracing(name):
            return False
        uses = (node for node in own_nodes(self._function.node) if isinstance(node, type(target)))
        parents = (self._names.parent[node] for node in uses if ast.unparse(node) == name)
        return all(isinstance(parent, ast.Attribute) and parent.attr in ("append", "extend") for parent in parents)

    def _is_list(self, node: ast.AST) -> bool:
        is_call = isinstance(node, ast.Call) and self._names.qualified(node.func) == "builtins.list"
        return is_call or isinstance(node, ast.List | ast.ListComp)

    def _is_meant_for_each_run(self, call: ast.Call, item: ast.expr) -> bool:
        """An append under a condition often builds something once, as in `if not self.built`."""
        if any(self._tensors.is_sure(value) for value in printed_values(item)):
            return True
        return self._names.parent[self._names.parent[call]] is self._function.node


def _speaks_of_tracing(text: str) -> bool:
    return "trace" in text.lower() or "tracing" in text.lower()
