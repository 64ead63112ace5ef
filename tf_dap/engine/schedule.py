"""How one function runs under one set of breakpoints: where Python gets control, and what the graph does by itself."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_dap.engine import commits
from tf_dap.engine.checks import Check
from tf_dap.engine.conditions import AsTraced, compile_condition, compile_track
from tf_dap.engine.frame_view import FrameView
from tf_dap.engine.line_checks import LineCheck, TrackCheck
from tf_dap.engine.live_call import LiveCall
from tf_dap.engine.place import Place
from tf_dap.engine.plan import CallEdge, Line
from tf_dap.engine.room import has_real_work_run_out
from tf_dap.engine.segment import Done, Outcome, Segment, with_measurements
from tf_dap.graph.definition import Node, Slot
from tf_dap.source_map.breakpoints import Breakpoints, HitCounter
from tf_dap.source_map.events import Event, Kind
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.tf_internals import Tensors, execution

_log = logging.getLogger(__name__)


class _WholeCall(NamedTuple):
    """The segments that take a call with no pause point from its arguments to its results."""

    checks_first: Segment | None  # with the checks that need a graph call of their own
    work: Segment
    guard_checks: tuple[Check, ...]
    results: Sequence[Slot]
    track_stacks: dict[TrackCheck, list[Event]]
    shapes: dict[Slot, tf.TensorShape]  # of the arguments, if the work is known to fit in memory only for those
    options: object  # TensorFlow's call options, for which the segments were made


@dataclasses.dataclass(frozen=True, eq=False)
class Schedule:
    """Made once for a function and a `Breakpoints` object, and shared between threads.

    A *pause point* is a position at which Python gets control. A schedule is in one of four states:

    - Not planned, from `not_planned`: nothing is known, so the next call is planned for itself.
    - Idle, from `idle`: nothing is armed in the function, so the original is called.
    - One graph call, from `with_whole_call`: `whole_call` does the work and the checks, and no walk is needed.
    - Has pause points, from `of`: each call is walked. The list is empty if the walk is needed for another reason,
      such as work that takes several commits.

    `function.schedule` is the one that the call hook reads to choose a way for the whole call, and can be in any state.
    `PauseFinder.schedule` has a cache of its own, for use during a walk. That has a schedule from `of` for each plan
    that is walked, including those of branches and loops.
    """

    breakpoints: Breakpoints
    is_idle: bool = False
    """Whether nothing is armed in the function, so that the original is called."""
    pause_points: Sequence[int] = ()
    line_checks: tuple[LineCheck, ...] = ()
    """The conditions and tracks that the graph computes."""
    counters: Sequence[tuple[int, HitCounter]] = ()
    """The hit counts, by position. Each is a pause point only in the pass in which it is due."""
    whole_call: _WholeCall | None = None

    @classmethod
    def not_planned(cls, breakpoints: Breakpoints) -> Schedule:
        """Says only that the function has been called under these breakpoints."""
        return cls(breakpoints)

    @classmethod
    def idle(cls, breakpoints: Breakpoints) -> Schedule:
        """Says that none of these breakpoints and filters concerns the function."""
        return cls(breakpoints, is_idle=True)

    @classmethod
    def of(
        cls, call: LiveCall, breakpoints: Breakpoints, needs_python: Callable[[Node], bool], as_traced: AsTraced
    ) -> Schedule:
        """`call` is any run of the plan. Conditions need it, to tell which argument a variable is."""
        return _Builder(call, breakpoints, as_traced).build(needs_python)

    def next_pause_point(self, start: int, end: int) -> int:
        """The first one at or after `start`, counting a hit count that is due. If there is none, it gives `end`."""
        index = bisect.bisect_left(self.pause_points, start)
        pause_point = self.pause_points[index] if index < len(self.pause_points) else end
        passes: collections.Counter[HitCounter] = collections.Counter()
        for position, counter in self.counters:
            if start <= position < pause_point:
                passes[counter] += 1
                if counter.is_due(passes[counter]):
                    return position
        return pause_point

    def line_checks_between(self, start: int, until: int) -> tuple[LineCheck, ...]:
        return tuple(check for check in self.line_checks if start <= check.position < until)

    def count_passes(self, start: int, until: int) -> None:
        """Tell the hit counts of the lines that went by without Python."""
        for position, counter in self.counters:
            if start <= position < until:
                counter.skip(1)

    def with_whole_call(self, call: LiveCall, guard_checks: tuple[Check, ...]) -> Schedule:
        """A copy that has the segments too, if a single commit does all of this call, which has not begun."""
        if self.pause_points or call.run_state.cannot_rerun or has_real_work_run_out(call.plan):
            return self
        try:
            checks_first, work = commits.next_commit(call, call.plan.end, (*self.line_checks, *guard_checks))
            check_segment = call.segment_for(checks_first) if checks_first else None
            if checks_first:
                call.require_room_for(checks_first)
        except NotAvailable:
            return self
        if work.until < call.plan.end:
            return self
        stacks = {check: check.stack_in(call) for check in self.line_checks if isinstance(check, TrackCheck)}
        results = call.plan.definition.results
        shapes = {}
        if commits.may_lose_variables(work) and call.room():
            shapes = {slot: each.shape for slot, each in call.known_tensors().items() if not call.is_handle(slot)}
        whole = _WholeCall(check_segment, work, guard_checks, results, stacks, shapes, execution.call_options())
        return dataclasses.replace(self, whole_call=whole)

    def run_whole(self, arguments: Tensors, as_pipeline: bool) -> Outcome | None:
        """Make the one graph call. None if this call is not one: it has a pause point, or other options or shapes."""
        whole = self.whole_call
        if not whole or whole.options != execution.call_options():
            return None
        if whole.shapes and any(arguments[slot].shape != shape for slot, shape in whole.shapes.items()):
            return None
        if self.counters and self.next_pause_point(0, whole.work.until) < whole.work.until:
            return None
        if not whole.checks_first:
            return whole.work.run_on(arguments, as_pipeline)
        checked = whole.checks_first.run_on(arguments, as_pipeline)
        if not isinstance(checked, Done):
            return checked
        return with_measurements(whole.work.run_on(arguments, as_pipeline), checked)

    def finish_whole(self, done: Done) -> Tensors:
        """Tell the hit counts and the tracks of a call that `run_whole` has done, and give its results."""
        whole = self.whole_call
        assert whole
        if self.counters:
            self.count_passes(0, whole.work.until)
        for check, stack in whole.track_stacks.items():
            check.track.report(stack, done.measurements[check])
        return [done.outputs[slot] for slot in whole.results]


class _Builder:
    """Sorts the armed entries of a plan into those that need Python and those that do not."""

    def __init__(self, call: LiveCall, breakpoints: Breakpoints, as_traced: AsTraced) -> None:
        self._call = call
        self._breakpoints = breakpoints
        self._as_traced = as_traced
        self._line_checks: list[LineCheck] = []
        self._counters: list[tuple[int, HitCounter]] = []

    def build(self, needs_python: Callable[[Node], bool]) -> Schedule:
        plan = self._call.plan
        pause_points = []
        for position, entry in enumerate(plan.entries):
            if position in plan.among_collectives:
                continue
            if isinstance(entry, Line):
                pauses = self._breakpoints.arm(entry.event) and not self._leave_to_graph(position, entry.event)
            elif isinstance(entry, CallEdge):
                pauses = entry.is_end and self._has_breakpoint(entry.call)
            else:
                pauses = needs_python(entry) or (plan.is_instruction(entry) and self._has_breakpoint(entry))
            if pauses:
                pause_points.append(position)
        _log.info(
            "%s: %d pause points, %d conditions and tracks in the graph, %d hit counts",
            plan.function.name,
            len(pause_points),
            len(self._line_checks),
            len(self._counters),
        )
        return Schedule(
            self._breakpoints, pause_points=pause_points, line_checks=tuple(self._line_checks), counters=self._counters
        )

    def _has_breakpoint(self, node: Node) -> bool:
        return bool(self._breakpoints.on_node(node.name, node.op))

    def _leave_to_graph(self, position: int, event: Event) -> bool:
        """Note the condition, hit count and tracks of an armed line. False if the line needs Python anyway."""
        breakpoints = self._breakpoints
        stopping = [line for line in breakpoints.places(event) if line not in breakpoints.only_tracked]
        if event.kind is not Kind.LINE or breakpoints.by_name(event) or len(stopping) > 1:
            return False
        condition = breakpoints.conditions.get(stopping[0]) if stopping else None
        counter = breakpoints.counters.get(stopping[0]) if stopping else None
        if stopping and not (condition or counter):
            return False
        if counter and event.unless:  # a loop's header after a tensor `break`: only Python can tell if the pass counts
            return False
        checks = self._compiled_tracks(position, event)
        if condition:
            checks.append(compile_condition(condition, self._call, position, self._as_traced))
        if not all(checks):
            return False
        self._line_checks += [check for check in checks if check]
        if counter:
            self._counters.append((position, counter))
        return True

    def _compiled_tracks(self, position: int, event: Event) -> list[LineCheck | None]:
        """A check for each track that begins at a line, or None for a track that Python must measure."""
        lines = FrameView(Place.at(self._call, position))
        checks: list[LineCheck | None] = []
        for line in self._breakpoints.places(event):
            for track in self._breakpoints.tracks.get(line, ()):
                if track.begins_at(event, lines):
                    checks.append(compile_track(track, self._call, position, self._as_traced))
        return checks
