"""The fault filters as a guard of one call: which checks it makes, and where it stops when one fails."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import tensorflow as tf

from tf_dap.engine.checks import Check
from tf_dap.engine.live_call import LiveCall
from tf_dap.engine.plan import Plan
from tf_dap.engine.protocols import Destination
from tf_dap.engine.segment import Failed, Halted
from tf_dap.engine.target import Activation
from tf_dap.faults import indices, investigation, norms, stages
from tf_dap.faults.bad_values import BadValues
from tf_dap.faults.checks import ALL_FINITE, NOTHING_FAILS
from tf_dap.faults.fault import Fault
from tf_dap.faults.stops import FaultStops
from tf_dap.graph import ops
from tf_dap.graph.definition import Node
from tf_dap.source_map.breakpoints import FaultFilters

_log = logging.getLogger(__name__)


class FaultGuard:
    """Checks one call from Python for faults, with the filters that were on when it began."""

    def __init__(self, filters: FaultFilters, stops: FaultStops) -> None:
        self._filters = filters
        self._stops = stops
        self._bad_values = BadValues(stops.memory.damaged)
        self._edit_counts: dict[LiveCall, int] = {}

    def checks(self, plan: Plan) -> tuple[Check, ...]:
        nan = (ALL_FINITE,) if self._filters.nan else ()
        return (*nan, NOTHING_FAILS, *indices.checks_of(plan)) if self._filters.op_errors else nan

    def enters(self, node: Node, plan: Plan) -> bool:
        if node in plan.state.effects or (self._filters.op_errors and _runs_indexing_xla(node, plan)):
            return True
        return self._filters.nan and node.op in ops.CALLS and bool(norms.divided_by(plan.bodies_of(node)[0]))

    def warn_unchecked(self, call: LiveCall, reason: str) -> None:
        if call.plan.joined:
            reason = "collective ops wait for each other, so the writes between them cannot be held back"
        self._stops.warn(f"A part of {call.plan.function.source_map.name} ran unchecked for faults: {reason}")

    def on_return(self, call: LiveCall) -> None:
        with self._stops.contained():
            self._count_edits(call)
            self._bad_values.on_return(call)

    def examine(self, call: LiveCall, outcome: Halted | Failed) -> Destination | None:
        with self._stops.contained():
            self._count_edits(call)
            with self._stops.searching():
                found = self._errors(call, outcome) if isinstance(outcome, Failed) else self._halting(call, outcome)
            _log.info("%s: %s, and the faults are %s", call.plan.function.name, outcome, [f.node.name for f in found])
            for fault in self._stops.news_among(found):
                if stop := self._show(fault, call, can_go_back=isinstance(outcome, Halted) or not outcome.has_begun):
                    self._bad_values.start_over()
                    return stop
        return None

    def _count_edits(self, call: LiveCall | None) -> None:
        while call:
            if call.user_edits:
                self._edit_counts[call] = call.user_edits
            call = call.parent
        self._stops.edit_count = sum(self._edit_counts.values())

    def _halting(self, call: LiveCall, halted: Halted) -> list[Fault]:
        bad_values = self._bad_values.before(call, halted.until) if ALL_FINITE in halted.checks else []
        return [*indices.out_of_range(call, halted), *bad_values]

    def _errors(self, call: LiveCall, failed: Failed) -> Sequence[Fault]:
        function = _root(call).plan.function
        if not self._filters.op_errors or (call.as_pipeline and (function.original or function).errors_are_ignored):
            return ()
        fault = None if failed.has_begun else investigation.failing_op(call, failed.until)
        fault = fault or investigation.named_op(call, failed.until, failed.error)
        if failed.has_begun:
            call.abandon(failed.until)
        if isinstance(failed.error, tf.errors.OutOfRangeError) and not (fault and _is_lookup(fault.node)):
            return ()
        if not fault:
            self._stops.warn_untraced(failed.error)
            return ()
        if "Iterator" in fault.node.op or ops.is_pipeline(fault.node.op):
            found = stages.raising(failed.error, map(call.peek, range(call.plan.definition.argument_count)))
            fault.stage = stages.sole(found)
            fault.describe = lambda: stages.describe(failed.error, found)
        return [fault]

    def _show(self, fault: Fault, call: LiveCall, can_go_back: bool) -> Destination | None:
        """Have the walk go to the fault. If that is in a part of the call which is over, show it as it was."""
        if fault.gradient:
            fault.forward = investigation.forward_pass(fault.target, fault.gradient.source_map)
        (activation, _), node = fault.place()
        inside: object = activation
        while isinstance(inside, LiveCall) and not inside.gives_results:
            inside = inside.parent
        if fault.stage or not (can_go_back and inside is call):
            self._stops.show_as_it_was(fault)
            return None
        fault.describe()  # while the tensors that were examined are still at hand
        position = _start_of_line(activation, node)
        return Destination(activation, position, lambda live: self._stops.show(fault, live.target_at(node)))


def _start_of_line(activation: Activation, node: Node) -> int:
    """How far a stop for an op can go back on its line, so that a repair reaches all that the line computes."""
    assert isinstance(activation, LiveCall)
    plan, sources, position = activation.plan, activation.sources, activation.plan.index[node]
    while plan.sites[node] and position > sources.committed:
        step = plan.steps[position - 1]
        if not isinstance(step, Node) or plan.sites.get(step) is not plan.sites[node] or step in sources.cannot_rerun:
            break
        position -= 1
    return position


def _root(call: LiveCall) -> LiveCall:
    return _root(call.parent) if call.parent else call


def _runs_indexing_xla(node: Node, plan: Plan) -> bool:
    """Whether there is an XLA call with indices to check at this node, or in a branch or loop of it."""

    def search() -> bool:
        bodies = plan.bodies_of(node) if plan.enterable(node) else []
        inner = ((each, body) for body in bodies if not body.under_xla for each in body.live if each.bodies)
        return indices.are_inside(plan, node) or any(_runs_indexing_xla(*pair) for pair in inner)

    return plan.function.cached((plan, node, "indexing"), search)


def _is_lookup(node: Node) -> bool:
    """An OutOfRangeError from anything else is the end of a dataset or a queue."""
    return not (node.stateful or node.bodies or node.op in ("Identity", "NoOp"))
