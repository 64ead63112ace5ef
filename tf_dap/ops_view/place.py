"""Finds the running graph, and the ops in it, that a frame stands for."""

from __future__ import annotations

from typing import Any

from tf_dap.frames.graph_frame import GraphFrame
from tf_dap.source_map.snapshots import NotAvailable, Unknown
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.plan import Plan
from tf_dap.walk.scope import Scope


def innermost_scope(frame: GraphFrame) -> Scope:
    assert isinstance(frame.innermost, Scope)
    return frame.innermost


def instructions(plan: Plan) -> list[Node]:
    """The ops that run, in order. Constants are only their operands."""
    key = "instructions", not plan.live
    return plan.function.cached(key, lambda: [node for node in plan.index if node in plan.live and node.op != "Const"])


def stopped_op(frame: GraphFrame) -> Node | None:
    return innermost_scope(frame).plan.nodes.get(frame.op_name or "")


def ops_of_line(frame: GraphFrame) -> list[tuple[Scope, Node]]:
    """The op of a fault or a node breakpoint comes first."""
    scope = frame.execution
    assert isinstance(scope, Scope)
    first = [(innermost_scope(frame), node)] if (node := stopped_op(frame)) else []
    own = [(scope, node) for node, site in scope.plan.sites.items() if site is frame.event and node.op != "Const"]
    return first + [place for place in own if place not in first]


def value_of(scope: Scope, slot: Slot) -> Any:
    try:
        return scope.value(slot)
    except NotAvailable as reason:
        return Unknown(str(reason))


def producer_of(scope: Scope, slot: Slot) -> tuple[Scope, Node] | None:
    """An argument is followed out to the calling graph, unless a loop's earlier pass made it."""
    while not (node := scope.plan.definition.producers[slot]):
        if not (scope.parent and scope.via) or scope.iteration or scope.via.op == "ReduceDataset":
            return None
        slot = scope.via.inputs[slot - scope.plan.definition.argument_count]
        scope = scope.parent
    return scope, node


def consumers_of(scope: Scope, slot: Slot) -> list[Node]:
    return [node for node in scope.plan.index if slot in node.inputs]
