"""A walk that watches for faults. It runs compiled phases, and looks closer only when one goes wrong."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tf_dap.faults import fault as faults
from tf_dap.faults.fault import Fault, Reporter
from tf_dap.faults.origins import Origins
from tf_dap.faults.phases import Phase, chain_of, is_held_back, phases_of, sinks_of
from tf_dap.faults.replay import Replay
from tf_dap.tape.events import Breakpoints, FaultFilters
from tf_dap.tape.snapshots import NotAvailable
from tf_dap.walk.cache import Cache
from tf_dap.walk.chain import Chain
from tf_dap.walk.definition import Node
from tf_dap.walk.functions import Function
from tf_dap.walk.pilot import Follows, Pilot
from tf_dap.walk.plan import Plan
from tf_dap.walk.scope import Scope
from tf_dap.walk.stretch import CHECKSUM
from tf_dap.walk.walker import Route, Tensors, Walk, run_node


class GuardedWalk(Walk):
    def __init__(
        self,
        root: Function,
        pilot: Pilot,
        streams: Cache | None,
        filters: FaultFilters,
        reporter: Reporter,
        contained: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        super().__init__(root, pilot, streams)
        self._filters = filters
        self._reporter = reporter
        self._contained = contained
        self._origins: Origins | None = None
        self._examined: dict[Scope, set[Node]] = {}
        self._explained: object = None  # the error that is on its way out

    def _enters_now(self, function: Function, route: Route) -> bool:
        if function.obstacle:
            self._reporter.warn(f"{function.recording.tape.name} is not checked for faults: {function.obstacle}.")
        return super()._enters_now(function, route) if route.pruned else not function.obstacle

    def _is_cut(self, plan: Plan, at: int, route: Route, breakpoints: Breakpoints, follows: Follows | None) -> bool:
        step = plan.steps[at]
        hides_effects = isinstance(step, Node) and step.bodies and step in plan.live and plan.function.is_effect(step)
        return bool(hides_effects and at not in plan.joined) or super()._is_cut(plan, at, route, breakpoints, follows)

    def _advance(self, scope: Scope, cut: int) -> None:
        if not scope.plan.live:
            super()._advance(scope, cut)
            return
        span = scope.plan, scope.position, cut, scope.edited_constants, self._filters
        phases, chain = phases_of(*span), chain_of(*span)
        if scope.plan.joined and len(phases) == 1 and any(is_held_back(scope.plan, node) for node in phases[0].nodes):
            self._reporter.warn(
                f"In {scope.plan.function.recording.tape.name}, collective ops keep its writes from being held back. "
                "A fault is found only after them, and may not be traced to its cause."
            )
        at, is_suspect = self._run_chain(chain, phases, scope) if chain else (0, False)
        while at < len(phases):
            is_suspect = is_suspect or self._run_phase(phases, at, scope)
            at += 1
            if is_suspect and self._on_suspicion(scope, _nodes_of(phases[:at]), _nodes_of(phases[at:])):
                break
            is_suspect = False
        scope.position = cut

    def _advance_unless_false(self, scope: Scope, cut: int, route: Route) -> None:
        self._advance(scope, cut)

    def _run_chain(self, chain: Chain, phases: list[Phase], scope: Scope) -> tuple[int, bool]:
        """Gives the phase whose check has failed, or else their count."""
        try:
            passed, outputs = chain.run(scope)
        except tf.errors.OpError as error:
            with self._contained():
                if error.failed_in_first_link:
                    self._on_error(error, scope, phases[0].nodes, _nodes_of(phases[1:]))
                else:
                    scope.overwritten.update(*(phase.written for phase in phases))
                    self._on_error(error, scope, _nodes_of(phases), [])
            raise
        for phase in phases[: passed + 1]:
            _before_writes(phase, scope)
        if passed == len(phases):
            scope.values.update(zip(chain.call.outputs, outputs, strict=True))
        return passed, passed < len(phases)

    def _run_phase(self, phases: list[Phase], at: int, scope: Scope) -> bool:
        """True if its check has failed."""
        _before_writes(phase := phases[at], scope)
        try:
            if phase.stretch:
                scope.values.update(zip(phase.stretch.outputs, scope.run(phase.stretch), strict=True))
        except tf.errors.OpError as error:
            with self._contained():
                self._on_error(error, scope, phase.nodes, _nodes_of(phases[at + 1 :]))
            raise
        return bool(phase.checked) and not math.isfinite(scope.values.pop(CHECKSUM))

    def _finish(self, scope: Scope) -> Tensors:
        plan, end = scope.plan, len(scope.plan.steps)
        self._advance(scope, end)
        results = plan.definition.results
        outputs = [scope.value(slot) for slot in results]
        if scope in self._examined and self._origins:  # so that whoever gets them knows where they went bad
            with self._contained():
                self._examine(scope, [])
                self._origins.forget(scope)
            del self._examined[scope]
        is_fresh = len(set(map(id, outputs))) == len(outputs) and all(
            map(plan.definition.producers.__getitem__, results)
        )
        if scope.parent or (is_fresh and not any(map(plan.definition.is_constant, results))):
            return outputs
        last = plan.stretch(end, end, scope.edited_constants, results=True)
        return scope.run(last) if last else outputs

    def _node(self, node: Node, scope: Scope, route: Route) -> None:
        try:
            super()._node(node, scope, route)
        except tf.errors.OpError as error:
            with self._contained():
                self._explain(error, scope, node)
            raise

    def _on_error(self, error: Any, scope: Scope, nodes: list[Node], pending: list[Node]) -> None:
        """Effects in the phase may or may not have happened, so none of them runs again."""
        if isinstance(error, tf.errors.OutOfRangeError) and not any(map(is_lookup, nodes)):
            return
        names, is_effect = faults.failed_node_names(error.message), scope.plan.function.is_effect
        for node in nodes:
            if is_effect(node):
                if faults.is_named(node, names):
                    break
                continue
            try:
                if not scope.overwritten.isdisjoint(node.inputs) and not any(
                    map(is_effect, scope.plan.definition.predecessors(node))
                ):
                    raise NotAvailable
                _run(node, scope)
            except NotAvailable:
                if faults.is_named(node, names):
                    break
            except tf.errors.OpError as again:
                if type(again) is type(error):
                    break
        else:
            if self._filters.op_errors and not isinstance(error, tf.errors.OutOfRangeError):
                self._reporter.warn(f"Could not find the op behind this {type(error).__name__}: {error.message}")
            return
        self._catch_up(scope, pending, node)
        if node.bodies and not is_effect(node) and self._filters.op_errors:
            replay = Replay(self._root, self._pilot)
            with contextlib.suppress(tf.errors.OpError, NotAvailable):
                replay.node(node, scope)
            scope, node = replay.failed_at or (scope, node)
        self._explain(error, scope, node)

    def _explain(self, error: Any, scope: Scope, node: Node) -> None:
        is_end_of_data = isinstance(error, tf.errors.OutOfRangeError) and not is_lookup(node)
        if self._filters.op_errors and error is not self._explained and not is_end_of_data:
            self._explained = error
            if self._reporter.wants(fault := faults.of_error(error, scope, node)):
                self._stop_at(fault)

    def _on_suspicion(self, scope: Scope, done: list[Node], pending: list[Node]) -> bool:
        """True if it has stopped, and has then run the pending nodes."""
        plan, fault = scope.plan, None
        with self._contained():
            origins = self._examine(scope, done)
            following = [step for step in plan.steps[scope.position :] if isinstance(step, Node) and step in plan.live]
            sinks = [slot for node in following if not node.bodies for slot in sinks_of(plan, node)]
            sinks += [] if scope.parent else [_through_identities(plan, slot) for slot in plan.definition.results]
            fault = next(
                filter(self._reporter.wants, filter(None, map(faults.of_origin, origins.at(scope, sinks)))), None
            )
        if not fault:
            return False
        before = next((inner.via for inner in fault.scope.chain() if inner.parent is scope), None)
        before = fault.node if fault.scope is scope else before
        if before:
            self._catch_up(scope, pending, before)
        edits = dict(scope.edits)
        with self._contained():
            self._stop_at(fault)
        again = [
            node
            for node in done
            if scope.edits != edits and before and plan.index[node] >= plan.index[before] and not node.stateful
        ]
        for node in sorted([*again, *pending], key=plan.index.__getitem__):
            _run(node, scope)
        return True

    def _catch_up(self, scope: Scope, pending: list[Node], fault: Node) -> None:
        """Run what was held back but comes before the fault in the source, as a plain run would have."""
        index = scope.plan.index
        for node in sorted((node for node in pending if index[node] < index[fault]), key=index.__getitem__):
            try:
                _run(node, scope)
            except (NotAvailable, tf.errors.OpError):
                return
            pending.remove(node)

    def _examine(self, scope: Scope, done: Iterable[Node]) -> Origins:
        if self._origins is None:
            self._origins = Origins(self._look_inside, self._reporter.variables_are_damaged)
        if scope.parent:
            self._examine(scope.parent, [])
        plan, examined = scope.plan, self._examined.setdefault(scope, set())
        passed = (step for step in plan.steps[: scope.position] if isinstance(step, Node) and step in plan.live)
        nodes = sorted({*passed, *done} - examined, key=plan.index.__getitem__)
        examined.update(nodes)
        try:
            scope.recover(nodes)
        except NotAvailable as reason:
            self._reporter.warn(f"Could not trace a non-finite value in {plan.function.recording.tape.name}: {reason}.")
        self._origins.examine(scope, nodes)
        return self._origins

    def _look_inside(self, node: Node, scope: Scope) -> Tensors | None:
        origins = self._origins
        if not (origins and scope.can_repeat(node)):
            return None

        def examine(inner: Scope, nodes: list[Node]) -> None:
            origins.examine(inner, nodes)

        with contextlib.suppress(NotAvailable, tf.errors.OpError):
            return Replay(self._root, self._pilot, examine, origins.forget).node(node, scope)
        return None

    def _stop_at(self, fault: Fault) -> None:
        if fault.gradient:
            fault.shown_in = self._forward_scope(fault.scope, fault.gradient.tape.serial)
        self._reporter.stop_at(fault)

    def _forward_scope(self, backward: Scope, tape: int) -> Scope | None:
        """The running graph that has that tape, or else a replay of the call or loop pass that had it."""
        loops = [scope for scope in backward.chain() if scope.via and scope.via.op.endswith("While")]
        for scope in backward.chain():
            if scope.plan.function.recording.tape.serial == tape:
                return scope
            if not (scope.parent and scope.via) or len(loops) > 1:
                continue
            parent = scope.parent
            for node in dict.fromkeys(parent.plan.definition.predecessors(scope.via)):
                family = (m for name in node.bodies for m in parent.plan.function.library[name].family)
                if any(m.recording.tape.serial == tape for m in family) and parent.can_repeat(node):
                    passes: collections.deque[Scope] = collections.deque(maxlen=loops[0].iteration + 1 if loops else 1)

                    def keep(inner: Scope, passes: collections.deque[Scope] = passes) -> None:
                        passes.extend([inner] * (inner.plan.function.recording.tape.serial == tape))

                    with contextlib.suppress(NotAvailable, tf.errors.OpError):
                        Replay(self._root, self._pilot, finished=keep).node(node, parent)
                        return passes[0] if len(passes) == passes.maxlen else None
        return None


def is_lookup(node: Node) -> bool:
    """An OutOfRangeError from anything else is the end of a dataset or a queue."""
    return not (node.stateful or node.bodies or node.op in ("Identity", "NoOp"))


def _before_writes(phase: Phase, scope: Scope) -> None:
    for slot in phase.stale_reads:
        scope.values.pop(slot, None)
    scope.overwritten |= phase.written


def _run(node: Node, scope: Scope) -> None:
    if is_held_back(scope.plan, node):
        scope.overwritten.update(slot for slot in node.inputs if scope.plan.definition.dtypes[slot] == tf.resource)
    outputs = run_node(node, [scope.value(slot) for slot in node.inputs], scope)
    scope.values.update(zip(node.outputs, outputs, strict=True))


def _nodes_of(phases: Iterable[Phase]) -> list[Node]:
    return [node for phase in phases for node in phase.nodes]


def _through_identities(plan: Plan, slot: int) -> int:
    while (node := plan.definition.producers[slot]) and node.op == "Identity":
        slot = node.inputs[0]
    return slot
