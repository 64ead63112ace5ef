"""The fault filters as a guard of one call: which checks it makes, and where it stops when one fails."""

from __future__ import annotations

import logging

import tensorflow as tf

from tf_dap.engine.checks import Check
from tf_dap.engine.live_call import LiveCall
from tf_dap.engine.plan import Plan
from tf_dap.engine.protocols import FaultStop
from tf_dap.engine.segment import Failed, Halted
from tf_dap.faults import investigation, norms
from tf_dap.faults.checks import ALL_FINITE, NOTHING_FAILS
from tf_dap.faults.fault import Fault
from tf_dap.faults.stops import FaultStops
from tf_dap.graph import ops
from tf_dap.graph.definition import Node
from tf_dap.source_map.breakpoints import FaultFilters

_log = logging.getLogger(__name__)


class FaultGuard:
    """For one call from Python, with the filters that were on when it began."""

    def __init__(self, filters: FaultFilters, stops: FaultStops) -> None:
        self._filters = filters
        self._stops = stops
        self.checks: tuple[Check, ...] = tuple(
            check for check, is_on in ((ALL_FINITE, filters.nan), (NOTHING_FAILS, filters.op_errors)) if is_on
        )
        self._bad_values: investigation.BadValues | None = None
        self._shown: object = None  # the outcome that the user has just continued from

    def enters(self, node: Node, plan: Plan) -> bool:
        if node in plan.state.effects:
            return True
        return self._filters.nan and node.op in ops.CALLS and bool(norms.divided_by(plan.bodies_of(node)[0]))

    def warn_unchecked(self, call: LiveCall, reason: str) -> None:
        if call.plan.joined:
            reason = "collective ops wait for each other, so the writes between them cannot be held back"
        self._stops.warn(f"A part of {call.plan.function.source_map.name} ran unchecked for faults: {reason}")

    def on_return(self, call: LiveCall) -> None:
        if self._bad_values:
            with self._stops.contained():
                self._bad_values.on_return(call)

    def examine(self, call: LiveCall, outcome: Halted | Failed) -> FaultStop | None:
        situation = call, type(outcome), outcome.until, call.is_edited, sum(map(len, call.sources.edits.values()))
        with self._stops.contained():
            if situation == self._shown:
                if call.parent and isinstance(outcome, Halted):  # its caller must know where the results went bad
                    self._bad_value(call, outcome.until)
                return None
            fault = self._error(call, outcome) if isinstance(outcome, Failed) else self._bad_value(call, outcome.until)
            _log.info("%s: %s, and the fault is %s", call.plan.function.name, outcome, fault and fault.node.name)
            if fault:
                self._shown, self._bad_values = situation, None
                return self._show(fault, call, can_go_back=isinstance(outcome, Halted) or not outcome.has_begun)
        return None

    def _bad_value(self, call: LiveCall, until: int) -> Fault | None:
        self._bad_values = self._bad_values or investigation.BadValues(self._stops.variables_are_damaged)
        return next(filter(self._stops.wants, self._bad_values.before(call, until)), None)

    def _error(self, call: LiveCall, failed: Failed) -> Fault | None:
        if not self._filters.op_errors:
            return None
        fault = None if failed.has_begun else investigation.failing_op(call, failed.until)
        fault = fault or investigation.named_op(call, failed.until, failed.error)
        if failed.has_begun:
            call.abandon(failed.until)
        if isinstance(failed.error, tf.errors.OutOfRangeError) and not (fault and _is_lookup(fault.node)):
            return None
        if not fault:
            self._stops.warn(f"Could not find the op behind this {type(failed.error).__name__}: {failed.error.message}")
        return fault if fault and self._stops.wants(fault) else None

    def _show(self, fault: Fault, call: LiveCall, can_go_back: bool) -> FaultStop | None:
        """Have the walk go to the fault. If that is in a part of the call which is over, show it as it was."""
        if fault.gradient:
            fault.forward = investigation.forward_pass(fault.target, fault.gradient.source_map)
        (activation, _), node = fault.place()
        inside: object = activation
        while isinstance(inside, LiveCall) and not inside.is_real:
            inside = inside.parent
        if not (can_go_back and inside is call):
            self._stops.show_as_it_was(fault)
            return None
        fault.describe()  # while the tensors that were examined are still at hand
        return FaultStop(
            activation, activation.plan.index[node], lambda live: self._stops.show(fault, live.target_at(node))
        )


def _is_lookup(node: Node) -> bool:
    """An OutOfRangeError from anything else is the end of a dataset or a queue."""
    return not (node.stateful or node.bodies or node.op in ("Identity", "NoOp"))
