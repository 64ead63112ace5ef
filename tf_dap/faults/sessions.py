"""Finds faults in a `Session.run`, from the tensors that its probes bring."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_dap.faults import fault as faults
from tf_dap.faults import norms
from tf_dap.faults.fault import Fault, Reporter
from tf_dap.faults.origins import Origins
from tf_dap.faults.phases import sinks_of
from tf_dap.sessions.probes import Probe, Purpose
from tf_dap.sessions.scope import ProbedScope
from tf_dap.source_map.breakpoints import FaultFilters
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.plan import Plan


class SessionWatch:
    def __init__(self, filters: FaultFilters, reporter: Reporter) -> None:
        self._filters = filters
        self._reporter = reporter
        self._origins = Origins(lambda *_: None, reporter.variables_are_damaged)
        self._fresh: dict[ProbedScope, list[Slot]] = {}
        self._has_stopped = False

    def arrived(self, probe: Probe, scope: ProbedScope) -> None:
        if self._filters.nan:
            if probe.purpose is Purpose.ENTRY and isinstance(scope.parent, ProbedScope):
                self.catch_up(scope.parent)
            self._fresh.setdefault(scope, []).extend(probe.taps)
            if probe.purpose is not Purpose.TAP:  # which may bring a tensor before the one that it came from
                self.catch_up(scope)

    def catch_up(self, scope: ProbedScope) -> None:
        plan, slots = scope.plan, self._fresh.pop(scope, [])
        if self._has_stopped or not slots:
            return
        with self._reporter.contained():
            nodes = {node for slot in slots if (node := plan.definition.producers[slot])}
            self._origins.examine(scope, sorted(nodes, key=plan.index.__getitem__))
            sinks = plan.function.cached("sinks", lambda: _sinks(plan, is_root=scope.parent is None))
            divisors = set(norms.divided_by(plan.function))
            for fault in faults.of_bad_values(
                self._origins, scope, sinks.intersection(slots), divisors.intersection(slots)
            ):
                if self._reporter.wants(fault):
                    self._has_stopped = True
                    self._stop_at(fault)
                    return

    def failed(self, error: Any, scopes: list[ProbedScope]) -> None:
        if not self._filters.op_errors or isinstance(error, tf.errors.OutOfRangeError | tf.errors.CancelledError):
            return
        with self._reporter.contained():
            names = faults.failed_node_names(error.message)
            named = [(s, node) for s in reversed(scopes) for node in s.plan.live if faults.is_named(node, names)]
            if not named:
                self._reporter.warn(f"Could not find the op behind this {type(error).__name__}: {error.message}")
                return
            scope, node = max(named, key=lambda place: len(place[1].name))
            if self._reporter.wants(fault := faults.of_error(error, scope, _first_user(scope.plan, node))):
                self._stop_at(fault)

    def _stop_at(self, fault: Fault) -> None:
        source_map = fault.gradient.source_map.serial if fault.gradient else None
        fault.shown_in = next(
            (s for s in fault.scope.chain() if s.plan.function.trace.source_map.serial == source_map), None
        )
        self._reporter.stop_at(fault)


def _sinks(plan: Plan, is_root: bool) -> frozenset[Slot]:
    written = (slot for node in plan.live if not node.bodies for slot in sinks_of(plan, node))
    return frozenset([*written, *(plan.definition.results if is_root else ())])


def _first_user(plan: Plan, node: Node) -> Node:
    """A variable's one read belongs to the line that made it. The line that needs it says more."""
    if node.op != "Identity" or plan.definition.references.isdisjoint(node.inputs):
        return node
    return next((user for user in plan.index if user in plan.live and node.outputs[0] in user.inputs), node)
