"""Runs a function from cut to cut, and enters the branches, loops and calls that have one inside."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from tf_dap.tape.events import Breakpoints, Event
from tf_dap.tape.snapshots import NotAvailable
from tf_dap.walk import ops, xla
from tf_dap.walk.definition import Node
from tf_dap.walk.functions import Function
from tf_dap.walk.plan import Plan
from tf_dap.walk.scope import Scope
from tf_dap.walk.stretch import compile_alone

Tensors = Sequence[Any]
Follows = Callable[[Event], bool]


class Pilot(Protocol):
    """Says where a walk must pause, and is given those places."""

    def breakpoints(self) -> Breakpoints: ...

    def follows(self) -> Follows | None:
        """The events that a step in progress needs to see."""

    def reached(self, event: Event, scope: Scope) -> None: ...

    def came_back(self, site: Event | None, scope: Scope) -> None:
        """A node that was entered has finished."""

    def warn(self, message: str) -> None: ...


@dataclasses.dataclass(frozen=True, slots=True)
class _Route:
    """How the walk got into a function."""

    nodes: tuple[Node, ...] = ()  # TensorFlow inlines calls, so each route has its own random streams
    under_xla: bool = False
    pruned: bool = False


class Walk:
    """One call of `root` from Python."""

    def __init__(self, root: Function, pilot: Pilot) -> None:
        self._root = root
        self._pilot = pilot

    def is_needed(self) -> bool:
        return self._enters(self._root, _Route(), self._pilot.breakpoints(), self._pilot.follows())

    def prepare(self) -> None:
        """Whatever can go wrong in planning should do so while the original can still be called instead."""
        self._root.cached("prepared", lambda: [Plan.of(member) for member in self._root.family])

    def run(self, inputs: Tensors) -> Tensors:
        return self._function(self._root, inputs, None, None, _Route())

    def _enters(self, function: Function, route: _Route, breakpoints: Breakpoints, follows: Follows | None) -> bool:
        if function.is_armed(breakpoints):
            return True
        if not route.pruned and (function.differs_under_xla if route.under_xla else function.is_seeded):
            return True
        return follows is not None and any(follows(e) for member in function.family for e in member.events)

    def _is_cut(
        self, plan: Plan, step: Node | Event, route: _Route, breakpoints: Breakpoints, follows: Follows | None
    ) -> bool:
        if isinstance(step, Event):
            return breakpoints.arm(step) or (follows is not None and follows(step))
        if step.bodies:
            inner = dataclasses.replace(route, pruned=step not in plan.live)
            return any(self._enters(plan.function.library[name], inner, breakpoints, follows) for name in step.bodies)
        return step in plan.live and (xla.differs(step.op) if route.under_xla else ops.is_seeded(step.proto))

    def _next_cut(self, plan: Plan, start: int, route: _Route) -> int:
        breakpoints, follows, steps = self._pilot.breakpoints(), self._pilot.follows(), plan.steps
        if follows:
            ahead = range(start, len(steps))
            return next((at for at in ahead if self._is_cut(plan, steps[at], route, breakpoints, follows)), len(steps))
        known = plan.cuts.get(route.under_xla)
        if known is None or known[0] is not breakpoints:
            cuts = [at for at, step in enumerate(steps) if self._is_cut(plan, step, route, breakpoints, None)]
            known = plan.cuts[route.under_xla] = breakpoints, [*cuts, len(steps)]
        return known[1][bisect.bisect_left(known[1], start)]

    def _function(
        self, function: Function, inputs: Tensors, parent: Scope | None, site: Event | None, route: _Route
    ) -> Tensors:
        if function.outline.jit and not route.under_xla:
            route = dataclasses.replace(route, under_xla=True)
            self._pilot.warn(xla.notice(function.recording.tape.name))
        plan = Plan.of(function, route.pruned)
        scope = Scope(plan, inputs, parent, site)
        while True:
            cut = self._next_cut(plan, scope.position, route)
            # A GradientTape tells tensors apart by identity, so the caller must get fresh ones.
            is_last = cut == len(plan.steps) and parent is None
            if stretch := plan.stretch(scope.position, cut, scope.edited_constants, results=is_last):
                if is_last:
                    return scope.run(stretch)
                scope.values.update(zip(stretch.outputs, scope.run(stretch), strict=True))
                for slot in plan.spent(stretch.inputs, cut):
                    del scope.values[slot]
            scope.position = cut
            if cut == len(plan.steps):
                return [scope.value(slot) for slot in plan.definition.results]
            self._step(plan.steps[cut], scope, route)
            scope.position = cut + 1

    def _step(self, step: Node | Event, scope: Scope, route: _Route) -> None:
        if isinstance(step, Event):
            self._pilot.reached(step, scope)
            return
        if step in scope.plan.live:
            inputs = [scope.value(slot) for slot in step.inputs]
            run = self._control if step.bodies else self._alone
            scope.values.update(zip(step.outputs, run(step, inputs, scope, route), strict=True))
        else:
            self._dead_control(step, scope, dataclasses.replace(route, pruned=True))
        if step.bodies:
            self._pilot.came_back(scope.plan.sites[step], scope)

    def _dead_control(self, node: Node, scope: Scope, route: _Route) -> None:
        """A plain run prunes `if x > 0: print(x)`, but eager code would stop in it."""
        try:
            inputs = [scope.value(slot) for slot in node.inputs]
        except NotAvailable as reason:
            self._pilot.warn(f"Cannot stop inside {node.proto.name}, because of one of its inputs: {reason}.")
            return
        with contextlib.suppress(NotAvailable, tf.errors.OpError):  # nothing depends on the outcome
            scope.values.update(zip(node.outputs, self._control(node, inputs, scope, route), strict=True))

    def _alone(self, node: Node, inputs: Tensors, scope: Scope, route: _Route) -> Tensors:
        function = scope.plan.function
        if not route.under_xla:
            # One kernel for the whole run, wherever the cuts fall, keeps the stream of a plain run.
            key = "seeded", route.nodes, node
            return scope.run(self._root.cached(key, lambda: compile_alone(function.definition, node)), inputs)
        if node.op in xla.IGNORED:
            return inputs[: len(node.outputs)]
        if not xla.needs_xla(node.op):
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                return _run_node(node, inputs, scope)
        return _run_node(node, inputs, scope, with_xla=True)

    def _control(self, node: Node, inputs: Tensors, scope: Scope, route: _Route) -> Tensors:
        route = dataclasses.replace(route, nodes=(*route.nodes, node))
        bodies = [scope.plan.function.library[name] for name in node.bodies]

        def enters(body: Function) -> bool:
            return self._enters(body, route, self._pilot.breakpoints(), self._pilot.follows())

        def call(body: Function, arguments: Tensors, output_count: int = len(node.outputs)) -> Tensors:
            if enters(body) or (route.pruned and body.has_effects):
                return self._function(body, arguments, scope, scope.plan.sites[node], route)
            return scope.call(body.name, arguments, output_count, body.name)

        with tf.device(node.proto.device) if node.proto.device else contextlib.nullcontext():
            if node.op in ops.CALLS:
                return call(bodies[0], inputs)
            if node.op in ops.IFS:
                return call(bodies[0 if _is_true(inputs[0]) else 1], inputs[1:])
            if node.op in ops.CASES:
                index = int(inputs[0])
                return call(bodies[index if 0 <= index < len(bodies) else -1], inputs[1:])
            while route.pruned or any(map(enters, bodies)):
                if not _is_true(call(bodies[0], inputs, 1)[0]):
                    return inputs
                inputs = call(bodies[1], inputs)
        return _run_node(node, inputs, scope)  # disarmed midway: the remaining passes run compiled


def _run_node(node: Node, inputs: Tensors, scope: Scope, with_xla: bool = False) -> Tensors:
    function = scope.plan.function
    key = "alone", node, with_xla
    return scope.run(function.cached(key, lambda: compile_alone(function.definition, node, with_xla)), inputs)


def _is_true(predicate: Any) -> bool:
    """As the If and While ops read it."""
    return bool(predicate.numpy()) if predicate.shape.rank == 0 else predicate.shape.num_elements() > 0
