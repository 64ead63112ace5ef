"""Runs a node that has no effects a second time, to see inside its branches, loops and calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_dap.tf_internals import Tensors
from tf_dap.walk.definition import Node
from tf_dap.walk.functions import Function
from tf_dap.walk.pilot import Pilot
from tf_dap.walk.plan import Plan
from tf_dap.walk.scope import Scope
from tf_dap.walk.single_ops import run_node
from tf_dap.walk.stretch import Stretch, compile_nodes
from tf_dap.walk.walker import Route, Walk


class Replay(Walk):
    """It makes no stops, and keeps every tensor."""

    def __init__(
        self,
        root: Function,
        pilot: Pilot,
        ran: Callable[[Scope, list[Node]], None] = lambda *_: None,
        finished: Callable[[Scope], None] = lambda _: None,
    ) -> None:
        super().__init__(root, pilot)
        self._ran = ran
        self._finished = finished
        self.failed_at: tuple[Scope, Node] | None = None

    def node(self, node: Node, scope: Scope) -> Tensors:
        return self._control(
            node, [scope.value(slot) for slot in node.operands], scope, Route(under_xla=scope.under_xla)
        )

    def _enters_now(self, function: Function, route: Route) -> bool:
        return not function.obstacle

    def _function(self, scope: Scope, route: Route) -> Tensors:
        plan, straight = scope.plan, list[Node]()
        for step in plan.steps:
            if not (isinstance(step, Node) and step in plan.live and step.op != "Const"):
                continue
            if step.bodies or (route.under_xla and step.proto.name in plan.function.outline.differing_under_xla):
                self._run_together(scope, straight)
                self._run_apart(scope, step, lambda: self._node(step, scope, route))  # noqa: B023
            else:
                straight.append(step)
        self._run_together(scope, straight)
        scope.position = len(plan.steps)
        results = [scope.value(slot) for slot in plan.definition.results]
        self._finished(scope)
        return results

    def _run_together(self, scope: Scope, nodes: list[Node]) -> None:
        try:
            if nodes:
                stretch = _with_all_outputs(scope.plan, nodes)
                scope.values.update(zip(stretch.outputs, scope.run(stretch), strict=True))
        except tf.errors.OpError:
            for node in nodes:
                self._run_apart(scope, node, lambda: _run_alone(node, scope))  # noqa: B023
            raise
        self._ran(scope, nodes)
        nodes.clear()

    def _run_apart(self, scope: Scope, node: Node, run: Callable[[], Any]) -> None:
        scope.position = scope.plan.index[node]
        try:
            run()
        except tf.errors.OpError:
            self.failed_at = self.failed_at or (scope, node)
            raise
        self._ran(scope, [node])


def _run_alone(node: Node, scope: Scope) -> None:
    scope.values.update(
        zip(node.outputs, run_node(node, [scope.value(slot) for slot in node.inputs], scope), strict=True)
    )


def _with_all_outputs(plan: Plan, nodes: list[Node]) -> Stretch:
    outputs = [slot for node in nodes for slot in node.outputs]
    return plan.function.cached(("replay", nodes[0]), lambda: compile_nodes(plan.definition, nodes, outputs, nodes))
