"""Pauses a call to sample its training step, and to stop at a finding."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tf_dap.engine.api import NoRoom, Place, Plan, dry_runs
from tf_dap.features.learning import NOT_LEARNING, passes
from tf_dap.features.learning.findings import Diagnosis
from tf_dap.features.learning.monitor import Monitor, Pending
from tf_dap.features.learning.network import end_of_effects_before
from tf_dap.features.learning.places import address_of
from tf_dap.features.learning.step import training_passes
from tf_dap.graph.definition import Node
from tf_dap.graph.functions import Function
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.stops.observer import CallObserver

_NO_ROOM_FOR_UPDATES = (
    "The device has too little free memory to try out the updates of {}. The Model view leaves update / weight empty, "
    'and the "not learning" filter judges updates by how far the weights move between samples.'
)
_NO_ROOM = (
    "The device has too little free memory to sample the steps of {}. The Model view gets no samples, and the "
    '"not learning" filter finds only the mistakes that need no values, such as a cut gradient. Try a smaller batch.'
)


class Sampler:
    """The `Watcher` of one call: it samples the step, and stops at the findings that are pending."""

    def __init__(self, monitor: Monitor, observer: CallObserver, number: int | None) -> None:
        """`number` is that of the step, if it is to be sampled."""
        self._monitor = monitor
        self._observer = observer
        self._number = number
        self._sampled: set[str] = set()  # the names of functions, so that a loop's body is sampled only once

    @classmethod
    def of(cls, monitor: Monitor, function: Function, observer: CallObserver) -> Sampler | None:
        """For a call of a function that the monitor follows. None if there is nothing to do in it."""
        number, is_awaited = monitor.count_call(function)
        return cls(monitor, observer, number) if number or is_awaited else None

    def positions(self, place: Place) -> list[int]:
        plan = place.plan
        positions = [plan.index[node] for _, node in self._pending_in(place)]
        if self._is_to_sample(plan.function):
            positions.append(max(place.position, _end_of_needed_effects(place)))
        return positions

    def enters(self, op: Place) -> bool:
        for body in op.plan.enterable(op.node):
            is_awaited = any(pending.is_in(body) for pending in self._monitor.pending)
            if is_awaited or any(map(self._is_to_sample, body.family)):
                return True
        return False

    def pause(self, place: Place) -> None:
        if self._is_to_sample(place.plan.function) and place.position >= _end_of_needed_effects(place):
            self._sampled.update(scope.function.name for scope in place.plan.root.with_callees())
            with self._observer.contained("sampling a training step"):
                self._sample(place)
        for pending, node in self._pending_in(place):
            if place.plan.index[node] == place.position and pending in self._monitor.pending:
                self._stop_for(pending, place.before(node))

    def _stop_for(self, pending: Pending, op: Place) -> None:
        self._monitor.pending.remove(pending)
        if self._observer.breakpoints().filters.is_on(NOT_LEARNING.name):
            diagnosis = Diagnosis(pending.kind, pending.text, op, pending.line)
            self._observer.show_finding(diagnosis.as_finding())

    def _sample(self, place: Place) -> None:
        """Sample the step. A diagnosis with an op waits for a call to get there, and any other stops now."""
        if not (self._number and training_passes(place)):
            return
        found: list[Diagnosis] = []
        name = place.plan.function.source_map.name
        try:
            with np.errstate(all="ignore"):  # the program may have asked NumPy to raise
                step = self._monitor.sample(place, self._number, found)
            if step.lacks_room_for_updates:
                self._observer.warn(_NO_ROOM_FOR_UPDATES.format(name))
        except NoRoom:
            self._observer.warn(_NO_ROOM.format(name))
        except NotAvailable as reason:
            if not dry_runs.will_fail(place):  # or else the program is about to get the error itself
                self._observer.warn(f"Steps of {name} cannot be sampled: {reason}.")
        unreported = [diagnosis for diagnosis in found if self._observer.claim(diagnosis.as_finding())]
        for diagnosis in unreported:
            if diagnosis.op:
                pending = Pending(diagnosis.kind, diagnosis.text, address_of(diagnosis.op), diagnosis.place())
                self._monitor.pending.append(pending)
            else:
                self._observer.show_finding(diagnosis.as_finding())

    def _is_to_sample(self, function: Function) -> bool:
        if not self._number or function.name in self._sampled:
            return False
        return any(passes.asked_in(scope.function) for scope in Plan.of(function).root.with_callees())

    def _pending_in(self, place: Place) -> Iterator[tuple[Pending, Node]]:
        """Yield each pending diagnosis whose op is in this run of a function, with that op."""
        for pending in list(self._monitor.pending):
            serial, name = pending.route[0]
            for scope in place.plan.root.with_callees():
                if scope.function.source_map.serial != serial or name not in scope.nodes:
                    continue
                node = scope.nodes[name]
                address = address_of(place.before(node))
                if address[: len(pending.route)] == pending.route:
                    yield pending, node


def _end_of_needed_effects(place: Place) -> int:
    """The first position from which a call's gradients can be computed in a dry run."""
    plan = place.plan

    def find() -> int:
        up_to_gradients = []
        for backward in passes.of_run(place):
            for node in backward.owner.scope.nodes.values():
                if plan.op_numbers[node] < backward.traced.op_numbers.stop and node not in plan.state.effects:
                    up_to_gradients.append(node)
        return end_of_effects_before(plan, up_to_gradients)

    return plan.function.cached((plan, "effects before gradients"), find)
