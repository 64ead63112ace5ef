"""Stops and steps in a call's timeline, both ways. Nothing that is shown here is really run."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Iterator

from tf_dap.engine.api import INSIDE, CallEdge, Gap, Line, Place, Plan, Route, Timeline, leads_to, variables
from tf_dap.graph import ops
from tf_dap.source_map.events import Event, Kind
from tf_dap.stops.debugger import NO_EARLIER, RUNNING, Back, Reverse, SteppingDebugger, Visit
from tf_dap.stops.graph_frame import GraphFrame
from tf_dap.stops.showing import ShownPlace, showing
from tf_dap.stops.stepper import Stepper, is_passed_over
from tf_dap.stops.stop import Stop

_OTHER_STATE = (
    "Going back shows this call's tensors and variables as they were. "
    "Its tables and queues, and what its py_functions have changed in Python, show as they are now."
)


_Show = Callable[[Place], object]
"""Tells the stepper of a place, which may make it stop there."""


class Rewinder:
    """Moves one thread through a timeline."""

    def __init__(
        self, debugger: SteppingDebugger, stepper: Stepper, timeline: Timeline, earlier_stops: set[Route]
    ) -> None:
        """A breakpoint with a hit count stops only at `earlier_stops`, since no pass may count twice."""
        self._debugger = debugger
        self._stepper = stepper
        self._timeline = timeline
        self._earlier_stops = earlier_stops
        self.place: Place | None = None
        """Where it last stopped, unless it is still at the present."""
        self.finding: tuple[Stop, _Show] | None = None
        """The stop for a finding at the timeline's `now`, and how to show it on passing there."""

    @property
    def _here(self) -> Route:
        return self.place.route if self.place else self._timeline.now

    def move(self) -> bool:
        """Go where the user has asked to. False if that has led to the timeline's end with no stop."""
        if reverse := self._debugger.take_reverse():
            return self._move_back(reverse)
        return self._stop_among(self._timeline.after(self._here, self._may_stop_inside), is_forward=True)

    def _move_back(self, reverse: Reverse) -> bool:
        if self._timeline.is_live and _changes_other_state(self._timeline.record.plan):
            self._debugger.say_once(_OTHER_STATE)
        places: Iterable[Place | Gap]
        if reverse.how is Back.RESTART:
            places = self._start_of(reverse.frame)
        else:
            steps_by_line = reverse.how is Back.STEP and not reverse.by_op
            places = self._timeline.before(self._here, lambda op: self._may_stop_inside(op, steps_by_line))
        if self._stop_among(places, is_forward=False, ends_at=self._end_of(reverse), by_op=reverse.by_op):
            return True
        first = self._first_line()
        if reverse.how is not Back.RESTART:
            self._debugger.tell(NO_EARLIER)
        if first and first.route < self._here:
            return self._stop_among([first], is_forward=False, ends_at=lambda _: True)
        return self.stay(reverse.by_op)

    def stay(self, by_op: bool = False) -> bool:
        """Stop at the same place again. False if that is the present, which is the caller's to show."""
        self._debugger.step_into()
        self._debugger.step_by_op(by_op)
        frame = self._stepper.stopped_in
        if not (self.place and frame):
            return False
        return self.show(self.place, lambda _: self._stepper.stop_as(frame))

    def show(self, place: Place, show: _Show, finding_stop: Stop | None = None) -> bool:
        """Call `show` with the variables of a place in force. Returns whether that stopped."""
        stepper = self._stepper
        count = stepper.stop_count
        place = self._timeline.for_showing(place)
        is_new_pass = not self._timeline.is_live and self._here < place.route  # for hit counts and logpoints
        if is_new_pass:
            visit = Visit.FIRST
        elif place.route in self._earlier_stops:
            visit = Visit.AGAIN_AFTER_STOP
        else:
            visit = Visit.AGAIN_AFTER_NO_STOP
        shown = ShownPlace(place, finding_stop, self._timeline)
        with showing(self._debugger, shown), stepper.visiting(visit):
            show(place)
        if stepper.stop_count == count:
            return False
        self.place = place
        return True

    def _stop_among(
        self,
        places: Iterable[Place | Gap],
        is_forward: bool,
        ends_at: Callable[[Place], bool] = lambda _: False,
        by_op: bool = False,
    ) -> bool:
        """Show each place until one stops, for a breakpoint or because the step `ends_at` it."""
        for place in places:
            if isinstance(place, Gap):
                self._debugger.say_once(_about(place))
                continue
            if self.finding and place.route == self._timeline.now:
                stop, show = self.finding
                return self.show(place, show, stop)
            if ends_at(place):
                self._debugger.step_into()
                self._debugger.step_by_op(by_op)
                self._stepper.op_has_run = True
            for show in self._reasons_to_show(place, is_forward):
                if self.show(place, show):
                    return True
        return False

    def _reasons_to_show(self, place: Place, is_forward: bool) -> Iterator[_Show]:
        """What a walk would tell its observer at a place."""
        entry = place.entry
        if isinstance(entry, Line):
            if not place.is_after and self._may_stop_at_line(entry.event, is_forward):
                yield self._stepper.at_line
        elif not _is_at_instruction(place):
            return
        elif place.is_after:
            yield from self._reasons_after_op(place, is_forward)
        elif self._debugger.motion().by_op:
            yield self._stepper.before_op

    def _may_stop_at_line(self, event: Event, is_forward: bool) -> bool:
        """No print runs again, and going back passes over returns."""
        if event.kind is Kind.PRINT or not (is_forward or event.kind in (Kind.LINE, Kind.PART_END)):
            return False
        step = self._stepper.step_in_progress()
        return bool(self._debugger.breakpoints().arm(event) or (step and step.ends_at(event)))

    def _reasons_after_op(self, op: Place, is_forward: bool) -> Iterator[_Show]:
        stepper = self._stepper
        node = op.node
        breakpoints = self._debugger.breakpoints()
        if node.bodies and is_forward and stepper.is_returning and op.site:
            yield functools.partial(stepper.land, op.site)
        if names := breakpoints.on_node(node.name, node.op):
            self._debugger.names_that_met_a_node.update(names)
            yield functools.partial(stepper.after_op, names=names, ends_step=False)
        if node.bodies:
            return
        for variable in _written_by(op):
            if point := breakpoints.watches.writes.get(variable):
                yield functools.partial(stepper.at_write, point=point)

    def _may_stop_inside(self, op: Place, steps_back_by_line: bool = False) -> bool:
        """Whether a node must be replayed, because a breakpoint, the step or the finding is inside it."""
        breakpoints = self._debugger.breakpoints()
        if self.finding and leads_to((*op.run.route, op.position, INSIDE), self._timeline.now):
            return True
        if any(variable in breakpoints.watches.writes for variable in _written_by(op)):
            return True
        step = self._stepper.step_in_progress()
        if step and step.goes_by_op(op.depth + 1):
            return True
        motion = self._debugger.motion()
        goes_by_line = steps_back_by_line or (motion is not RUNNING and not motion.by_op)
        bodies = op.plan.enterable(op.node)
        return any(body.holds(breakpoints) or (goes_by_line and body.has_source) for body in bodies)

    def _end_of(self, reverse: Reverse) -> Callable[[Place], bool]:
        frame = self._stepper.stopped_in
        assert frame
        if reverse.how is not Back.STEP:
            return lambda _: reverse.how is Back.RESTART
        if not reverse.by_op:
            return _StepBack(frame).ends_at
        depth = frame.innermost.depth
        return lambda place: not place.is_after and _is_at_instruction(place) and place.depth <= depth

    def _start_of(self, frame: object) -> list[Place]:
        """The first line of a frame, unless the stop is there."""
        top = self._stepper.stopped_in
        assert isinstance(frame, GraphFrame) and top
        if frame.event.is_first and frame is top and not top.is_amid_line:
            return []
        for place in self._timeline.before(self._here, enters=lambda _: False):
            if isinstance(place, Gap):
                continue
            event = _line_at(place)
            if event and event.is_first and event.call is frame.call:
                return [place]
        return []

    def _first_line(self) -> Place | None:
        def has_source(op: Place) -> bool:
            return any(body.has_source for body in op.plan.enterable(op.node))

        for place in self._timeline.after((), has_source):
            if isinstance(place, Place) and _line_at(place):
                return place
        return None


class _StepBack:
    """The mirror of Step Over: it ends at the frame's previous line, and before its first line in the caller."""

    def __init__(self, frame: GraphFrame) -> None:
        stack = [each.event for each in frame.stack() if each.event.call.function.is_source]
        self._own = stack[0] if stack else None
        self._calls = {event.call for event in stack}
        """Those in which the step may end."""
        self._depth = len(stack)
        self._is_amid_line = frame.is_amid_line
        if self._own and self._own.is_first and not frame.is_amid_line:
            self._calls.remove(self._own.call)

    def ends_at(self, place: Place) -> bool:
        event = _line_at(place)
        own = self._own
        if not (event and own):
            return bool(event)
        if self._is_amid_line and event.call is own.call and own.call in self._calls:
            self._is_amid_line = False  # this is only the start of the line that the step began on
            if event.is_first:
                self._calls.remove(own.call)
            return False
        # A library may have called other functions of the user's just before, as Keras calls one layer after another.
        is_sibling = own.call not in self._calls and not own.call.direct and len(place.stack()) <= self._depth
        if event.call.part or own.call.part:
            return own.call.is_peer_of(event.call)
        return (event.call in self._calls or is_sibling) and not is_passed_over(event, place)


def _changes_other_state(plan: Plan) -> bool:
    op_types = (op for function in plan.function.descendants() for op in function.outline.op_types)
    return any(
        op in ops.PYTHON_CALLS or (op.startswith(("LookupTable", "Queue")) and op not in ops.READS) for op in op_types
    )


def _line_at(place: Place) -> Event | None:
    """The statement that is about to run at a place, if one is."""
    entry = place.entry
    if isinstance(entry, Line) and entry.event.kind is Kind.LINE and not place.is_after:
        return entry.event
    return None


def _is_at_instruction(place: Place) -> bool:
    """Whether a place is just before or just after an op that runs. An inlined call has other entries in between."""
    entry = place.entry
    if isinstance(entry, CallEdge) and entry.is_end != place.is_after:
        return False
    return place.op is not None and place.plan.is_instruction(place.op)


def _written_by(op: Place) -> list[object]:
    handles = map(op.run.handle_of, op.plan.state.writes.get(op.node, ()))
    return [variables.describe(handle) for handle in handles if variables.is_variable(handle)]


def _about(gap: Gap) -> str:
    line = gap.op.line
    where = f"at {os.path.basename(line.call.function.path)}:{line.statement.line}" if line else gap.op.node.name
    return (
        f"Some or all of the branch or loop {where} is passed over, since what its effects or tables gave was not "
        "kept. The latest passes with effects are kept while it holds a breakpoint, or a fault filter is on."
    )
