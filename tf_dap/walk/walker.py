"""Runs a function from cut to cut, and enters the branches, loops and calls that have one inside."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
from typing import Any

import tensorflow as tf

from tf_dap.source_map.breakpoints import Breakpoints, FaultFilters
from tf_dap.source_map.events import Event
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.tf_internals import Tensors
from tf_dap.walk import conditions, dataset_loops, loop_tests, ops, single_ops, streams, xla
from tf_dap.walk.cache import Cache
from tf_dap.walk.chain import Chain, Outcome
from tf_dap.walk.definition import Node
from tf_dap.walk.functions import Function
from tf_dap.walk.pilot import Follows, Pilot
from tf_dap.walk.plan import Plan
from tf_dap.walk.scope import Scope
from tf_dap.walk.shortcut import Shortcut
from tf_dap.walk.stretch import compile_alone


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    """How the walk got into a function."""

    nodes: tuple[Node, ...] = ()  # TensorFlow inlines calls, so each route has its own random streams
    under_xla: bool = False
    pruned: bool = False

    def through(self, node: Node, pruned: bool = False) -> Route:
        return Route((*self.nodes, node), self.under_xla, self.pruned or pruned)


class Walk:
    """One call of `root` from Python."""

    _filters = FaultFilters()
    """Those that it began with. The user may have changed them at a stop since."""

    def __init__(self, root: Function, pilot: Pilot, kernels: Cache | None = None) -> None:
        """For tf.data, `kernels` keeps those of seeded random ops, for as long as it would keep the originals."""
        self._root = root
        self._pilot = pilot
        self._kernels = kernels or root
        self._has_portable_streams = root.has_portable_streams and not kernels

    def is_needed(self) -> bool:
        return self._enters_now(self._root, Route())

    def prepare(self) -> None:
        """Whatever can go wrong in planning should do so while the original can still be called instead."""
        self._root.cached("prepared", lambda: [Plan.of(member) for member in self._root.family])

    def run(self, inputs: Tensors) -> Tensors:
        return self._function(Scope(Plan.of(self._root), inputs), Route())

    def shortcut(self, armed: Breakpoints) -> Shortcut | None:
        """If the whole walk would be one chain."""
        if self._root.outline.jit:
            return None
        plan = Plan.of(self._root)
        cuts = self._cuts(plan, Route(), armed)
        return Shortcut.through(self._whole_chain(plan, cuts, armed), cuts[0], plan.definition)

    def _whole_chain(self, plan: Plan, cuts: list[int], armed: Breakpoints) -> Chain | None:
        return conditions.chain_for(armed, plan, 0, cuts[0], frozenset()) if len(cuts) == 2 else None

    def take_over(self, shortcut: Shortcut, inputs: Tensors, outcome: Outcome) -> Tensors:
        """Go on from where the shortcut has halted or failed."""
        scope = Scope(Plan.of(self._root), inputs)
        shortcut.chain.settle(outcome, scope)
        self._pass(shortcut.cut, scope, Route())
        return self._function(scope, Route())

    def _enters_now(self, function: Function, route: Route) -> bool:
        return self._enters(function, route, self._pilot.breakpoints(), self._pilot.follows())

    def _enters(self, function: Function, route: Route, breakpoints: Breakpoints, follows: Follows | None) -> bool:
        if function.obstacle:
            return False
        if function.is_armed(breakpoints) or any(map(self._pilot.wants_twin, function.pipelines)):
            return True
        splits_at_draws = function.is_seeded and not (self._has_portable_streams and function is self._root)
        if not route.pruned and (function.differs_under_xla if route.under_xla else splits_at_draws):
            return True
        if follows is None:
            return False
        return follows.ops_at(len(route.nodes)) or any(follows.event(e) for f in function.family for e in f.events)

    def _is_cut(self, plan: Plan, at: int, route: Route, breakpoints: Breakpoints, follows: Follows | None) -> bool:
        step = plan.steps[at]
        if at in plan.joined:
            return False
        if isinstance(step, Event):
            return breakpoints.arm(step) or (follows is not None and follows.event(step))
        library, is_live = plan.function.library, step in plan.live
        if step.bodies:
            inner = route.through(step, pruned=not is_live)
            if any(self._enters(library[name], inner, breakpoints, follows) for name in step.bodies):
                return True
        if not is_live or step.op == "Const":
            return False
        if breakpoints.on_node(step.name, step.op) or (follows and follows.ops_at(len(route.nodes))):
            return True
        if self._twinned(step, plan):
            return True
        if route.under_xla:
            return step.proto.name in plan.function.outline.differing_under_xla
        return ops.is_seeded(step.proto)

    def _twinned(self, node: Node, plan: Plan) -> list[Function]:
        if not ops.is_pipeline(node.op) or node.bodies or ops.is_dataset_loop(node.proto):
            return []
        handed = (plan.function.library[function.name] for function in ops.function_attributes(node.proto))
        return [function for function in handed if self._pilot.wants_twin(function)]

    def _next_cut(self, plan: Plan, start: int, route: Route) -> int:
        breakpoints, follows, end = self._pilot.breakpoints(), self._pilot.follows(), len(plan.steps)
        if follows:
            return next((at for at in range(start, end) if self._is_cut(plan, at, route, breakpoints, follows)), end)
        cuts = self._cuts(plan, route, breakpoints)
        return cuts[bisect.bisect_left(cuts, start)]

    def _cuts(self, plan: Plan, route: Route, breakpoints: Breakpoints) -> list[int]:
        """Those that do not depend on a step in progress, and last the end."""
        key, end = (self._filters, route.under_xla), len(plan.steps)
        known = plan.cuts.get(key)
        if known is None or known[0] is not breakpoints:
            cuts = [at for at in range(end) if self._is_cut(plan, at, route, breakpoints, None)]
            known = plan.cuts[key] = breakpoints, [*cuts, end]
        return known[1]

    def _function(self, scope: Scope, route: Route) -> Tensors:
        plan = scope.plan
        if scope.under_xla and not route.under_xla:
            route = dataclasses.replace(route, under_xla=True)
            self._pilot.warn(xla.notice(plan.function.trace.source_map.name))
        while (cut := self._next_cut(plan, scope.position, route)) < len(plan.steps):
            if gated := self._compiled_condition(scope, cut, route):
                if (progress := gated.settle(gated.attempt_in(scope), scope)).passed:
                    return progress.outputs
            else:
                self._advance(scope, cut)
            self._pass(cut, scope, route)
        return self._finish(scope)

    def _pass(self, cut: int, scope: Scope, route: Route) -> None:
        scope.position = cut
        self._step(scope.plan.steps[cut], scope, route)
        scope.position = cut + 1

    def _compiled_condition(self, scope: Scope, cut: int, route: Route) -> Chain | None:
        """If the last cut is at a condition that the graph can test, one call that halts there only if it may hold."""
        plan, armed = scope.plan, self._pilot.breakpoints()
        if not armed.conditions or self._pilot.follows() or self._next_cut(plan, cut + 1, route) < len(plan.steps):
            return None
        return conditions.chain_for(armed, plan, scope.position, cut, scope.edited_constants)

    def _advance(self, scope: Scope, cut: int) -> None:
        if stretch := scope.plan.stretch(scope.position, cut, scope.edited_constants):
            scope.values.update(zip(stretch.outputs, scope.run(stretch), strict=True))
            for slot in scope.plan.spent(stretch.inputs, cut):
                scope.values.pop(slot, None)
        scope.position = cut

    def _finish(self, scope: Scope) -> Tensors:
        plan, end = scope.plan, len(scope.plan.steps)
        # A variable is updated in place only if nothing holds on to what was read from it.
        for slot in plan.spent(plan.irreplaceable, scope.position, for_good=True):
            scope.values.pop(slot, None)
        if scope.next_test:
            return loop_tests.finish_and_test(scope, scope.next_test)
        # A GradientTape tells tensors apart by identity, so the caller must get fresh ones.
        if scope.parent is None and (last := plan.stretch(scope.position, end, scope.edited_constants, results=True)):
            return scope.run(last)
        self._advance(scope, end)
        return [scope.value(slot) for slot in plan.definition.results]

    def _step(self, step: Node | Event, scope: Scope, route: Route) -> None:
        if isinstance(step, Event):
            self._pilot.reached(step, scope)
            return
        if step in scope.plan.live:
            self._pilot.before(step, scope)
            self._node(step, scope, route)
            if self._pilot.breakpoints().on_node(step.name, step.op):
                scope.position += 1
                self._pilot.ran(step, scope)
        else:
            self._dead_control(step, scope, dataclasses.replace(route, pruned=True))
        if step.bodies:
            self._pilot.came_back(scope.plan.sites[step], scope)

    def _node(self, node: Node, scope: Scope, route: Route) -> None:
        inputs = [scope.value(slot) for slot in node.operands]
        run = self._control if node.bodies else self._alone
        scope.values.update(zip(node.outputs, run(node, inputs, scope, route), strict=True))

    def _dead_control(self, node: Node, scope: Scope, route: Route) -> None:
        """A plain run prunes `if x > 0: print(x)`, but eager code would stop in it."""
        try:
            inputs = [scope.value(slot) for slot in node.operands]
        except NotAvailable as reason:
            self._pilot.warn(f"Cannot stop inside {node.name}, because of one of its inputs: {reason}.")
            return
        with contextlib.suppress(NotAvailable, tf.errors.OpError):  # nothing depends on the outcome
            scope.values.update(zip(node.outputs, self._control(node, inputs, scope, route), strict=True))

    def _alone(self, node: Node, inputs: Tensors, scope: Scope, route: Route) -> Tensors:
        function = scope.plan.function
        if twins := {twinned.name: self._pilot.twin(twinned) for twinned in self._twinned(node, scope.plan)}:
            return single_ops.run_with_twins(node, inputs, scope, twins)
        if route.under_xla:
            return single_ops.run_as_xla_would(node, inputs, scope)
        if not ops.is_seeded(node.proto):
            return single_ops.run_node(node, inputs, scope)
        path = (*route.nodes, node)
        if self._has_portable_streams:
            return scope.run(streams.of(self._root).alone(path, function), inputs)
        # One kernel for the whole run, wherever the cuts fall, keeps the stream of a plain run.
        return scope.run(self._kernels.cached(path, lambda: compile_alone(function.definition, node)), inputs)

    def _control(self, node: Node, inputs: Tensors, scope: Scope, route: Route) -> Tensors:
        route = route.through(node)
        bodies = [scope.plan.function.library[name] for name in node.bodies]
        passes = itertools.count()

        def call(body: Function, arguments: Tensors, output_count: int = len(node.outputs)) -> Tensors:
            inner = self._enter(body, arguments, scope, route, next(passes))
            return self._function(inner, route) if inner else scope.call(body.name, arguments, output_count, body.name)

        with tf.device(node.proto.device) if node.proto.device else contextlib.nullcontext():
            if node.op in ops.CALLS:
                return call(bodies[0], inputs)
            if node.op in ops.IFS:
                return call(bodies[0 if _is_true(inputs[0]) else 1], inputs[1:])
            if node.op in ops.CASES:
                index = int(inputs[0])
                return call(bodies[index if 0 <= index < len(bodies) else -1], inputs[1:])
            if node.op == "ReduceDataset":
                dataset, *rest = inputs[len(node.inputs) :] if node.scan else inputs
                size = len(node.outputs)
                return dataset_loops.reduce(dataset, rest[:size], rest[size:], bodies[0], call)
            return self._while(node, inputs, scope, route)

    def _while(self, node: Node, inputs: Tensors, scope: Scope, route: Route) -> Tensors:
        test, body = (scope.plan.function.library[name] for name in node.bodies)
        verdict: Tensors = ()  # the last pass may have brought it along
        for iteration in itertools.count():
            if testing := self._enter(test, inputs, scope, route):
                verdict = self._function(testing, route)
            elif not (route.pruned or self._enters_now(body, route)):
                break
            if not _is_true((verdict or scope.call(test.name, inputs, 1, test.name))[0]):
                return inputs
            if inner := self._enter(body, inputs, scope, route, iteration):
                inner.next_test = test if not (testing or route.pruned) and loop_tests.can_join(test) else None
            outputs = self._function(inner, route) if inner else scope.call(body.name, inputs, len(inputs), body.name)
            inputs, verdict = outputs[: len(inputs)], outputs[len(inputs) :]
        return single_ops.run_node(node, inputs, scope)  # disarmed midway: the remaining passes run compiled

    def _enter(self, body: Function, inputs: Tensors, outer: Scope, route: Route, iteration: int = 0) -> Scope | None:
        """None if it can run whole."""
        if not (self._enters_now(body, route) or (route.pruned and body.has_effects)):
            return None
        inner = Scope(Plan.of(body, route.pruned), inputs, outer, route.nodes[-1])
        inner.iteration = iteration
        return inner


def _is_true(predicate: Any) -> bool:
    """As the If and While ops read it."""
    value = predicate.numpy()
    return bool(value.size if getattr(value, "ndim", 0) else value)
