"""A walk that watches for faults. It runs compiled phases, and looks closer only when one goes wrong."""

from __future__ import annotations

import math
from collections.abc import Iterable

import tensorflow as tf

from tf_dap.faults import norms
from tf_dap.faults.fault import Reporter, failed_node_names, is_named
from tf_dap.faults.inquiry import Inquiry
from tf_dap.faults.phases import Phase, chain_of, is_held_back, phases_of
from tf_dap.source_map.breakpoints import Breakpoints, FaultFilters
from tf_dap.tf_internals import Tensors
from tf_dap.walk import ops
from tf_dap.walk.cache import Cache
from tf_dap.walk.chain import Chain, Outcome
from tf_dap.walk.definition import Node
from tf_dap.walk.functions import Function
from tf_dap.walk.pilot import Follows, Pilot
from tf_dap.walk.plan import Plan
from tf_dap.walk.scope import Scope
from tf_dap.walk.shortcut import Shortcut
from tf_dap.walk.stretch import CHECKSUM
from tf_dap.walk.walker import Route, Walk


class GuardedWalk(Walk):
    def __init__(
        self,
        root: Function,
        pilot: Pilot,
        kernels: Cache | None,
        filters: FaultFilters,
        reporter: Reporter,
    ) -> None:
        super().__init__(root, pilot, kernels)
        self._filters = filters
        self._reporter = reporter
        self._inquiry = Inquiry(root, pilot, filters, reporter)

    def _whole_chain(self, plan: Plan, cuts: list[int], armed: Breakpoints) -> Chain | None:
        with self._reporter.contained():
            return chain_of(plan, 0, cuts[0], frozenset(), self._filters) if len(cuts) == 1 else None
        return None

    def take_over(self, shortcut: Shortcut, inputs: Tensors, outcome: Outcome) -> Tensors:
        scope = Scope(Plan.of(self._root), inputs)
        phases = phases_of(scope.plan, 0, shortcut.cut, frozenset(), self._filters)
        self._run_phases(phases, scope, self._settle(shortcut.chain, outcome, phases, scope))
        scope.position = shortcut.cut
        return self._results(scope)

    def _enters_now(self, function: Function, route: Route) -> bool:
        if function.obstacle:
            self._reporter.warn(f"{function.trace.source_map.name} is not checked for faults: {function.obstacle}.")
        return super()._enters_now(function, route) if route.pruned else not function.obstacle

    def _is_cut(self, plan: Plan, at: int, route: Route, breakpoints: Breakpoints, follows: Follows | None) -> bool:
        step = plan.steps[at]
        if isinstance(step, Node) and at not in plan.joined and self._hides_faults(step, plan):
            return True
        return super()._is_cut(plan, at, route, breakpoints, follows)

    def _hides_faults(self, node: Node, plan: Plan) -> bool:
        """Whether it must be entered, because a check of its outputs would come too late or find nothing."""
        function = plan.function
        if not (node.bodies and node in plan.live):
            return False
        if function.is_effect(node):
            return True
        return self._filters.nan and node.op in ops.CALLS and norms.are_among_calls_of(function.library[node.bodies[0]])

    def _advance(self, scope: Scope, cut: int) -> None:
        span = scope.plan, scope.position, cut, scope.edited_constants, self._filters
        phases = chain = None
        if scope.plan.live:
            with self._reporter.contained():
                phases = phases_of(*span)
                chain = chain_of(*span)
        if phases is None:
            super()._advance(scope, cut)
            return
        if scope.plan.joined and len(phases) == 1 and any(is_held_back(scope.plan, node) for node in phases[0].nodes):
            self._reporter.warn(
                f"In {scope.plan.function.trace.source_map.name}, collective ops keep its writes from being held back. "
                "A fault is found only after them, and may not be traced to its cause."
            )
        halted_at = self._settle(chain, chain.attempt_in(scope), phases, scope) if chain else None
        self._run_phases(phases, scope, halted_at)
        scope.position = cut

    def _run_phases(self, phases: list[Phase], scope: Scope, halted_at: int | None) -> None:
        """After a chain, only what it has left undone."""
        for at in range(halted_at or 0, len(phases)):
            is_suspect = at == halted_at or self._run_phase(phases, at, scope)
            if is_suspect and self._inquiry.on_suspicion(
                scope, _nodes_of(phases[: at + 1]), _nodes_of(phases[at + 1 :])
            ):
                break

    def _compiled_condition(self, scope: Scope, cut: int, route: Route) -> None:
        """It would run past the checks."""

    def _settle(self, chain: Chain, outcome: Outcome, phases: list[Phase], scope: Scope) -> int:
        """Gives the phase whose check has failed, or else their count."""
        try:
            passed, _, outputs = chain.settle(outcome, scope)
        except tf.errors.OpError as error:
            with self._reporter.contained():
                names = failed_node_names(error.message)
                blamed = [at for at, phase in enumerate(phases) if any(is_named(node, names) for node in phase.nodes)]
                if blamed == [0]:  # so no effect has begun
                    self._inquiry.on_error(error, scope, phases[0].nodes, _nodes_of(phases[1:]))
                else:
                    scope.overwritten.update(*(phase.written for phase in phases))
                    self._inquiry.on_error(error, scope, _nodes_of(phases), [])
            raise
        for phase in phases[: passed + 1]:
            _before_writes(phase, scope)
        if passed == len(phases):
            scope.values.update(zip(chain.call.outputs, outputs, strict=True))
        return passed

    def _run_phase(self, phases: list[Phase], at: int, scope: Scope) -> bool:
        """True if its check has failed."""
        _before_writes(phase := phases[at], scope)
        try:
            if phase.stretch:
                scope.values.update(zip(phase.stretch.outputs, scope.run(phase.stretch), strict=True))
        except tf.errors.OpError as error:
            with self._reporter.contained():
                self._inquiry.on_error(error, scope, phase.nodes, _nodes_of(phases[at + 1 :]))
            raise
        return bool(phase.checked) and not math.isfinite(scope.values.pop(CHECKSUM))

    def _finish(self, scope: Scope) -> Tensors:
        self._advance(scope, len(scope.plan.steps))
        return self._results(scope)

    def _results(self, scope: Scope) -> Tensors:
        plan, end = scope.plan, len(scope.plan.steps)
        results = plan.definition.results
        outputs = [scope.value(slot) for slot in results]
        self._inquiry.on_return(scope)
        makers = [plan.definition.producers[slot] for slot in results]
        if scope.parent or (len(set(results)) == len(results) and all(node and node.op != "Const" for node in makers)):
            return outputs
        last = plan.stretch(end, end, scope.edited_constants, results=True)
        return scope.run(last) if last else outputs

    def _node(self, node: Node, scope: Scope, route: Route) -> None:
        try:
            super()._node(node, scope, route)
        except tf.errors.OpError as error:
            with self._reporter.contained():
                self._inquiry.explain(error, scope, node)
            raise


def _before_writes(phase: Phase, scope: Scope) -> None:
    for slot in phase.stale_reads:
        scope.values.pop(slot, None)
    scope.overwritten |= phase.written


def _nodes_of(phases: Iterable[Phase]) -> list[Node]:
    return [node for phase in phases for node in phase.nodes]
