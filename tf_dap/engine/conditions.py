"""Compiles a breakpoint's condition into the graph, so that a pass in which it is false never reaches Python.

Only an expression that gives one truth value, and cannot fail, qualifies. When the graph finds it true, the debugger
still evaluates it as usual.
"""

from __future__ import annotations

import ast
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_dap.engine.checks import Check, CheckInputs
from tf_dap.engine.plan import Line, Plan
from tf_dap.graph.definition import Definition, Slot
from tf_dap.graph.writer import FunctionWriter
from tf_dap.source_map.snapshots import Ref

_log = logging.getLogger(__name__)
_REDUCTIONS = frozenset(f"reduce_{name}" for name in ("all", "any", "max", "mean", "min", "sum")) | {"size"}
_ELEMENTWISE = frozenset({"abs", "square", "is_nan", "is_inf", "is_finite", "logical_not"})
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)


class _NotCompilable(Exception):
    """The message says why."""


@dataclass(frozen=True, eq=False)
class Condition(Check):
    """Halts if the user's expression is true at a position."""

    position: int
    slots: list[Slot]
    test: Definition  # takes those tensors, and gives a boolean

    def inputs(self, plan: Plan, start: int, until: int) -> CheckInputs:
        return CheckInputs([(slot, self.position) for slot in self.slots if start <= self.position < until])

    def write(self, writer: FunctionWriter, tensors: Sequence[tuple[str, int]]) -> str:
        """No op may see where its inputs come from, or the optimizer would turn `not (a < b)` into `a >= b`."""
        test, prefix = self.test, f"tf_dap_test{len(writer.proto.node_def)}/"

        def hidden(slot: Slot) -> str:
            if slot < len(tensors):
                return writer.opaque(*tensors[slot])
            if test.is_constant(slot):  # only a stateful op keeps it from being folded, as in `x * 0`
                return writer.op("GuaranteeConst", [prefix + test.spellings[slot]], T=test.dtypes[slot])
            return writer.opaque(prefix + test.spellings[slot], test.dtypes[slot])

        result = test.through_identities(test.results[0])
        for node in (node for node in test.nodes if node.op != "Identity"):
            writer.copy(node.proto, [hidden(test.through_identities(slot)) for slot in node.inputs], prefix)
        return tensors[result][0] if result < len(tensors) else prefix + test.spellings[result]


def compile_condition(text: str, plan: Plan, position: int, line: Line) -> Condition | None:
    """The check for a condition on a line, or None if Python must evaluate it."""

    def attempt() -> Condition | None:
        try:
            return _compile(text, plan, position, line)
        except Exception as reason:  # if it is wrong, the debugger says so when it evaluates it
            _log.info("%s: Python evaluates %r: %r", plan.function.name, text, reason)
            return None

    return plan.function.cached((plan, position, text), attempt)


def _compile(text: str, plan: Plan, position: int, line: Line) -> Condition:
    if plan.under_xla:
        raise _NotCompilable("XLA's ops treat NaNs and rounding in their own way")
    tree, reader = ast.parse(text.strip(), mode="eval").body, _Reader(line)
    reader.check_truth(tree)
    if not reader.slots:
        raise _NotCompilable("it reads no tensor")

    def test(*tensors: tf.Tensor) -> tf.Tensor:
        return _truth(tree, {"tf": tf, **dict(zip(reader.slots, tensors, strict=True))})

    slots = list(reader.slots.values())
    ranks = [None if (shape := plan.shape_of(slot)) is None else len(shape) for slot in slots]
    dtypes = [tf.as_dtype(plan.definition.dtypes[slot]) for slot in slots]
    test(*(tf.zeros([1] * (rank or 0), dtype) for rank, dtype in zip(ranks, dtypes, strict=True)))  # is there a kernel?
    specs = [tf.TensorSpec(None if r is None else [None] * r, d) for r, d in zip(ranks, dtypes, strict=True)]  # type: ignore[arg-type]
    return Condition(
        position, slots, Definition(tf.function(test, autograph=False).get_concrete_function(*specs).function_def)
    )


def _truth(node: ast.expr, names: dict[str, object]) -> tf.Tensor:
    match node:
        case ast.BoolOp(op=op, values=[first, *rest]):
            truth = _truth(first, names)
            for value in rest:
                truth = (tf.logical_and if isinstance(op, ast.And) else tf.logical_or)(truth, _truth(value, names))
            return truth
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return tf.logical_not(_truth(operand, names))
        case ast.Call(func=ast.Attribute(attr="executing_eagerly")):
            return tf.constant(True)
    return tf.convert_to_tensor(eval(compile(ast.Expression(node), "<condition>", "eval"), names), tf.bool)


class _Reader:
    """Checks that an expression qualifies, and finds the tensors that it names."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self.slots: dict[str, Slot] = {}

    def check_truth(self, node: ast.expr) -> None:
        match node:
            case ast.BoolOp(values=values):
                for value in values:
                    self.check_truth(value)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                self.check_truth(operand)
            case ast.Call(func=function, args=[], keywords=[]) if self._tf_function(function) == "executing_eagerly":
                pass
            case _ if not self._is_scalar(node):
                raise _NotCompilable("it may give several truth values")

    def _is_scalar(self, node: ast.expr) -> bool:
        match node:
            case ast.Constant(value=int() | float()):
                return True
            case ast.Name(id=name):
                return self._take(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._is_scalar(operand)
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                sides = [self._is_scalar(left), self._is_scalar(right)]
                if isinstance(op, _OPERATORS) and any(sides):  # two arrays might not broadcast
                    return all(sides)
            case ast.Call(func=function, args=[argument], keywords=[]):
                called, is_scalar = self._tf_function(function), self._is_scalar(argument)
                if called in _REDUCTIONS or called in _ELEMENTWISE:
                    return is_scalar or called in _REDUCTIONS
        raise _NotCompilable(f"{ast.unparse(node)} is not among the simple expressions")

    def _take(self, name: str) -> bool:
        ref = self._line.event.locals.get(name)
        if type(ref) is not Ref or (slot := self._line.scope.slot_of(ref)) is None:
            raise _NotCompilable(f"{name} is no tensor of this function")
        self.slots[name] = slot
        return ref.is_scalar

    def _tf_function(self, function: ast.expr) -> str | None:
        """The name of a function that is called as `tf.name` or `tf.math.name`."""
        event = self._line.event
        owner, _, name = ast.unparse(function).rpartition(".")
        is_tensorflow = "tf" not in event.locals and event.call.globals.get("tf", tf) is tf
        return name if is_tensorflow and owner in ("tf", "tf.math") else None
