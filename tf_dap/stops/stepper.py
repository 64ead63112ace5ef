"""Stops and steps during one call of a graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tf_dap.engine.api import FrameView, Place
from tf_dap.source_map.breakpoints import DataBreakpoint
from tf_dap.source_map.events import Call, Event, Kind
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.stops import op_frames, prints
from tf_dap.stops.debugger import Motion, StepKind, SteppingDebugger, Visit, ends_step_at_line, stop_if_hit
from tf_dap.stops.findings import Culprit
from tf_dap.stops.graph_frame import GraphFrame
from tf_dap.stops.stop import END_OF_STEP, Stop
from tf_dap.tf_internals.pipelines import Stage
from tf_dap.tracing.variable_log import SourceLine


class UserStep(NamedTuple):
    """Tells the engine where the user's step may end."""

    motion: Motion
    depth: int  # of the graph function in which it began
    is_returning: bool
    skips_built_in_layers: bool
    """Whether it passes over the lines of built-in layers, as a step among the user's functions does in eager code."""

    def ends_at(self, event: Event) -> bool:
        motion = self.motion
        if motion.by_op:
            return False
        if event.call.part and self.skips_built_in_layers:
            return False
        if event.kind is not Kind.RETURN:
            return event.kind is Kind.LINE and ends_step_at_line(motion, event.call)
        if motion.step is StepKind.OUT:
            returns_to_caller = bool(event.caller and event.caller.call is motion.caller)
            return returns_to_caller or event.call in (motion.call, motion.caller)
        return motion.step is StepKind.INTO or event.call is motion.call

    def goes_by_op(self, depth: int) -> bool:
        return self.motion.by_op and (self.motion.step is StepKind.INTO or depth <= self.depth)


class Stepper:
    """Does what a debugger's trace function does, for the lines and ops that the engine reaches."""

    def __init__(self, debugger: SteppingDebugger, below: Callable[[], Any]) -> None:
        """`below` gives the frame that called the graph."""
        self._debugger = debugger
        self._find_below = below
        self._shown: set[Call] = set()
        self.is_returning = False  # a step has left a function, and ends once the op that ran it is done
        self._depth = 0
        self.op_has_run = True  # since the last stop
        self.pauses_at_op = False  # since the call has no line
        self.stop_count = 0
        self._has_stopped_on_model_line = False  # some stop was on a line that put a Keras model together
        self.stopped_in: GraphFrame | None = None  # at the latest stop
        self._visit = Visit.FIRST

    @contextlib.contextmanager
    def visiting(self, visit: Visit) -> Iterator[None]:
        """Around showing a place that may have been passed before."""
        self._visit = visit
        try:
            yield
        finally:
            self._visit = Visit.FIRST

    @functools.cached_property
    def _below(self) -> Callable[[], Any]:
        return functools.cache(self._find_below)

    def step_in_progress(self) -> UserStep | None:
        motion = self._debugger.motion()
        if motion.step is StepKind.PAUSE and self.pauses_at_op:
            motion = Motion(StepKind.INTO, by_op=True)
        if motion.step is StepKind.NONE:
            return None
        skips_built_in_layers = self._is_among_functions() and motion.step is not StepKind.PAUSE
        return UserStep(motion, self._depth, self.is_returning, skips_built_in_layers)

    def _is_among_functions(self) -> bool:
        """Whether this call has stopped, and only in the user's functions, as in a custom layer or a `train_step`.

        Steps then go where they would in eager code, from one Lambda's function to the next.
        """
        return self.stop_count > 0 and not self._has_stopped_on_model_line

    def at_line(self, place: Place) -> None:
        event = place.site
        assert event
        frame = GraphFrame(event, FrameView(place), self._below)
        self._shown.add(event.call)
        if event.kind is Kind.RETURN:
            self._returned(event, place)
        elif event.kind is Kind.BREAK:
            self._debugger.step_over(frame)
        elif event.kind is Kind.PRINT:
            if place.is_reached():
                with self._debugger.evaluating():
                    prints.write(frame)
        elif not is_passed_over(event, place):
            self._stop_if_hit(frame)

    def _stop_if_hit(self, frame: GraphFrame) -> None:
        event = frame.event
        step = self.step_in_progress()
        ends_step = bool(step and step.ends_at(event))
        name = self._debugger.breakpoints().by_name(event)
        statement = event.statement
        if event.kind is Kind.PART_END:  # where no line's breakpoint stops
            statement = statement.without_breakpoints()
        if stop_if_hit(self._debugger, frame, statement, ends_step, [name] if name else [], self._visit):
            self._note_stop(frame)

    def before_op(self, op: Place) -> None:
        """End a step by instruction, at the first op after the op that the step has run."""
        step = self.step_in_progress()
        if not (step and step.goes_by_op(op.depth)):
            return
        if self.op_has_run and op.is_reached():
            frame = self._frame_at(op, op.site)
            self._stop(frame)
            if not op.line:
                self._step_from_op(frame)
        self.op_has_run = True

    def after_op(self, op: Place, names: list[str], ends_step: bool) -> None:
        """Stop in an op's own frame, if one of the function breakpoints in `names` is hit."""
        if not (names or ends_step):
            return
        frame = op_frames.frame_of(op, op.site, self._below, self._debugger.is_users)
        self._shown.add(frame.event.call)
        statement = frame.event.statement.without_breakpoints()
        if stop_if_hit(self._debugger, frame, statement, ends_step, names, self._visit):
            self._note_stop(frame)
            self.op_has_run = True
            self._step_from_op(frame)

    def _step_from_op(self, frame: GraphFrame) -> None:
        """Carry a step on in the user's frame, or by op if there is none. An op's frame has no next line."""
        motion = self._debugger.motion()
        if motion.step in (StepKind.OVER, StepKind.INTO) and not motion.by_op:
            if not isinstance(frame.f_back, GraphFrame):
                self._debugger.step_by_op(True)
            elif motion.step is StepKind.OVER:
                self._shown.add(frame.f_back.event.call)
                self._debugger.step_over(frame.f_back, is_new=False)

    def at_finding(self, stop: Stop, culprit: Culprit, shown_in: Place) -> None:
        """Stop for the culprit's op, with the values of `shown_in`. For a gradient op, that is in the forward pass."""
        op = culprit.op
        assert op
        frame = self._users_frame(op, culprit.site, shown_in) or self._frame_at(op, culprit.site, culprit.made_at)
        self._stop(frame, stop)
        if shown_in.is_past:
            self._step_from_the_past(op)

    def _step_from_the_past(self, op: Place) -> None:
        """End a step at the next line, if the frame that it waits for has returned, as that of a forward pass has."""
        motion = self._debugger.motion()
        awaited = {StepKind.OVER: motion.call, StepKind.OUT: motion.caller}.get(motion.step)
        is_running = any(event.call is awaited for event, _ in op.stack())
        if awaited and not is_running:
            self._debugger.step_into()

    def at_write(self, op: Place, point: DataBreakpoint) -> None:
        frame = self._frame_at(op, op.site)
        with self._debugger.evaluating():
            if point.visit(frame):
                self._note_stop(frame)

    def _frame_at(self, op: Place, site: Event | None, made_at: SourceLine | Stage | None = None) -> GraphFrame:
        """The user's frame that an op belongs to, or a frame for the op itself if it has none."""
        frame = self._users_frame(op, site, op)
        if not frame:
            frame = op_frames.frame_of(op, site, self._below, self._debugger.is_users, made_at)
            self._shown.add(frame.event.call)
        return frame

    def _users_frame(self, op: Place, site: Event | None, shown_in: Place) -> GraphFrame | None:
        stack = shown_in.stack_from(site)
        if not stack:
            return None
        event, place = stack[0]
        frame = GraphFrame(event, FrameView(place), self._below)
        frame.innermost = FrameView(op)
        frame.op_name = op.node.name
        frame.is_amid_line = True
        self._shown.add(event.call)
        return frame

    def finish(self) -> None:
        """Let a step end in Python, if the graph has ended before the frame that the step waits for went on."""
        self.stopped_in = None  # it holds the call's tensors
        if self._debugger.motion().call in self._shown:
            self._debugger.step_into()

    def stop_as(self, earlier: GraphFrame, stop: Stop = END_OF_STEP) -> None:
        """Stop where an earlier stop was."""
        frame = GraphFrame(earlier.event, earlier.execution, self._below)
        self._shown.add(frame.event.call)
        frame.innermost = earlier.innermost
        frame.op_name = earlier.op_name
        frame.is_amid_line = earlier.is_amid_line
        self._stop(frame, stop)

    def _stop(self, frame: GraphFrame, stop: Stop = END_OF_STEP) -> None:
        """Returns once the user resumes."""
        with self._debugger.evaluating():
            frame.follow_other_threads(self._debugger.say_once)
            self._debugger.show_stop(frame, stop)
        self._note_stop(frame)

    def _note_stop(self, frame: GraphFrame) -> None:
        self.stop_count += 1
        self._has_stopped_on_model_line |= frame.event.call.is_model_line
        self.stopped_in = frame
        self.is_returning = False
        self.op_has_run = False
        self._depth = frame.innermost.depth

    def _returned(self, event: Event, place: Place) -> None:
        motion = self._debugger.motion()
        if motion.by_op:
            return
        if motion.step is StepKind.OVER and motion.call is event.call:
            self._debugger.step_into()
            if event.call.direct and not self._debugger.step_over_ends_on_return:
                return
        elif motion.step is StepKind.OUT and motion.caller is event.call:
            self._debugger.step_into()
        if event.caller is None:
            self.is_returning = True
        elif event.resumes_caller:
            self.land(event.caller, place)

    def land(self, line: Event, place: Place) -> None:
        """Stop on a calling line, if the step in progress ends there."""
        motion = self._debugger.motion()
        ends_here = motion.step is StepKind.INTO or (motion.step is StepKind.OUT and motion.caller is line.call)
        if ends_here and not motion.by_op and place.is_reached():
            self._shown.add(line.call)
            frame = GraphFrame(line, FrameView(place), self._below)
            frame.is_amid_line = True
            self._stop(frame)


def is_passed_over(event: Event, place: Place) -> bool:
    """Whether a line is a loop's header that does not count, because the loop has hit `break` or `return`."""
    try:
        return any(FrameView(place).tensor(flag) for flag in event.unless)
    except NotAvailable:
        return False
