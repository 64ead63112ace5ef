"""Compiles a breakpoint's condition into the graph, so that a pass in which it is false never reaches Python.

Only expressions that cannot fail at run time qualify, for an error there would be the program's. When the graph finds
one true, the debugger still evaluates it as usual.
"""

from __future__ import annotations

import ast
import itertools
from typing import Any

import tensorflow as tf

from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.source_map.events import Event
from tf_dap.source_map.snapshots import Ref
from tf_dap.tf_internals import execution
from tf_dap.walk import chain
from tf_dap.walk.chain import Chain, Link
from tf_dap.walk.definition import Slot
from tf_dap.walk.plan import Plan
from tf_dap.walk.stretch import Stretch, compile_nodes

_REDUCTIONS = frozenset(f"reduce_{name}" for name in ("all", "any", "max", "mean", "min", "sum")) | {"size"}
_ELEMENTWISE = frozenset({"abs", "square", "is_nan", "is_inf", "is_finite", "logical_not"})
_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)
_serials = itertools.count()


class _NotCompilable(Exception):
    pass


def chain_for(armed: Breakpoints, plan: Plan, start: int, cut: int, fed: frozenset[Slot]) -> Chain | None:
    """The rest of the function, with a gate at the cut, if a condition there is all that is armed."""
    event = plan.steps[cut]
    if not (isinstance(event, Event) and plan.live and (condition := armed.plain_condition(event))):
        return None

    def join() -> Chain | None:
        results = plan.definition.results
        before = plan.stretch(start, cut, fed) or compile_nodes(plan.definition, [], [])
        plan.function.own(before)
        after = plan.stretch(cut + 1, len(plan.steps), fed, results=True)
        if not (after and len(set(results)) == len(results) and (gate := _gate_for(condition, event, plan))):
            return None
        plan.function.own(gate)
        return chain.join(plan.function, [Link(before, gate), Link(after)], results)

    return chain.cached(plan.function, ("gated", start, cut, fed, condition), join)


def _gate_for(condition: str, event: Event, plan: Plan) -> Stretch | None:
    """Its one output is true if the condition may be."""
    try:
        tree = ast.parse(condition.strip(), mode="eval").body
        reader = _Reader(event, plan)
        reader.check_truth(tree)
        specs = [tf.TensorSpec(None, plan.definition.dtypes[slot]) for slot in reader.slots.values()]

        def test(*tensors: Any) -> Any:
            return _truth(tree, {"tf": tf, **dict(zip(reader.slots, tensors, strict=True))})

        traced = tf.function(test, autograph=False).get_concrete_function(*specs)
        proto = execution.renamed_copy(traced.function_def, f"condition_{next(_serials)}")
    except Exception:  # the debugger reports what is wrong with it
        return None
    execution.register(proto)
    return Stretch(proto.signature.name, list(reader.slots.values()), [])


def _truth(node: ast.expr, names: dict[str, Any]) -> Any:
    match node:
        case ast.BoolOp(op=op, values=values):
            return (tf.reduce_all if isinstance(op, ast.And) else tf.reduce_any)([_truth(v, names) for v in values])
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return tf.logical_not(_truth(operand, names))
        case ast.Call(func=ast.Attribute(attr="executing_eagerly")):
            return tf.constant(True)
    value = eval(compile(ast.Expression(node), "<condition>", "eval"), names)
    return tf.reduce_any(tf.convert_to_tensor(value, tf.bool))


class _Reader:
    def __init__(self, event: Event, plan: Plan) -> None:
        self._event, self._plan = event, plan
        self.slots: dict[str, Slot] = {}

    def check_truth(self, node: ast.expr) -> None:
        match node:
            case ast.BoolOp(values=values):
                for value in values:
                    self.check_truth(value)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                self.check_truth(operand)
            case ast.Call(func=function, args=[], keywords=[]) if self._tensorflows(function) == "executing_eagerly":
                pass
            case _ if not self._is_scalar(node):
                raise _NotCompilable  # of several elements, Python would raise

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
                called, is_scalar = self._tensorflows(function), self._is_scalar(argument)
                if called in _REDUCTIONS or called in _ELEMENTWISE:
                    return is_scalar or called in _REDUCTIONS
        raise _NotCompilable

    def _take(self, name: str) -> bool:
        ref = self._event.locals.get(name)
        if type(ref) is not Ref or (slot := self._plan.slot_of(ref)) is None:
            raise _NotCompilable
        node = self._plan.definition.producers[slot]
        if node and node not in self._plan.live and node.op != "Const":
            raise _NotCompilable
        self.slots[name] = slot
        return bool(ref.is_scalar)

    def _tensorflows(self, function: ast.expr) -> str | None:
        owner, _, name = ast.unparse(function).rpartition(".")
        is_ours = "tf" not in self._event.locals and self._event.call.globals.get("tf", tf) is tf
        return name if is_ours and owner in ("tf", "tf.math") else None
