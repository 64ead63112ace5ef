"""Connects one call of a graph to the debugger."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tf_dap.debugger import contained
from tf_dap.engine.api import Destination, Edits, Line, Place, Rewind, StepInProgress, Timeline, leads_to
from tf_dap.source_map.breakpoints import NO_STOPS, Breakpoints, DataBreakpoint
from tf_dap.source_map.events import Event, Kind
from tf_dap.source_map.snapshots import Snapshot, Unknown
from tf_dap.stops import forward_pass, python_stops
from tf_dap.stops.debugger import RUNNING, SteppingDebugger, Visit
from tf_dap.stops.findings import Culprit, Finding
from tf_dap.stops.restore import Restorer
from tf_dap.stops.rewinder import Rewinder
from tf_dap.stops.showing import ShownPlace, showing
from tf_dap.stops.stepper import Stepper
from tf_dap.stops.tensor_filters import TensorFilters, first_passed
from tf_dap.tracing.variable_log import SourceLine


class CallObserver:
    """Shows the engine's places as frames. A call made from the console or a condition never stops."""

    def __init__(self, debugger: SteppingDebugger, below: Callable[[], Any], is_console_call: bool) -> None:
        """`below` gives the frame that called the graph."""
        self._debugger = debugger
        self._below = below
        self._stepper = Stepper(debugger, below)
        self.is_console_call = is_console_call
        self.tensor_filters: TensorFilters = {}

    def breakpoints(self) -> Breakpoints:
        return NO_STOPS if self.is_console_call else self._debugger.breakpoints()

    def user_step(self) -> StepInProgress | None:
        return None if self.is_console_call else self._stepper.step_in_progress()

    def aim_pause_at_first_op(self) -> None:
        """For a call with no line of the user's to stop at: let a pause land on an op."""
        self._stepper.pauses_at_op = True

    def step_by_line(self) -> None:
        if self._debugger.motion().by_op:
            self._debugger.say_once("In a Session.run, steps go by line. Set a function breakpoint to stop at an op.")
            self._debugger.step_by_op(False)

    def at_line(self, place: Place) -> None:
        self._visit_place(ShownPlace(place), lambda: self._stepper.at_line(place))

    def before_op(self, place: Place) -> None:
        step = self.user_step()
        if step and step.goes_by_op(0):
            self._visit_place(ShownPlace(place), lambda: self._stepper.before_op(place))

    def after_op(self, place: Place) -> None:
        debugger = self._debugger
        names = self.breakpoints().on_node(place.node.name, place.node.op)
        debugger.names_that_met_a_node.update(names)

        def show() -> None:
            with debugger.evaluating():
                passed = first_passed(self.tensor_filters, place)
            if passed:
                debugger.say(passed)
                debugger.step_into()
            self._stepper.after_op(place, names, ends_step=bool(passed))

        self._visit_place(ShownPlace(place), show)

    def as_traced(self, snapshot: Snapshot, event: Event) -> object:
        return Restorer(lambda _: Unknown("it is a tensor"), event.moment).restore(snapshot, "")

    def came_back(self, place: Place) -> None:
        site = place.site
        if site and self._stepper.is_returning:
            self._visit_place(ShownPlace(place), lambda: self._stepper.land(site, place))

    def report(self, finding: Finding) -> bool:
        """Stop for a finding, unless its filter is off, it is excluded, or it is no longer new. True if it stopped."""
        is_unreported = self.claim(finding)
        if is_unreported:
            self.show_finding(finding)
        return is_unreported

    def claim(self, finding: Finding) -> bool:
        """The first half of `report`, for a stop that comes later. After True, the finding counts as reported."""
        name = finding.filter_name
        filters = self.breakpoints().filters
        if not filters.is_on(name):
            return False
        culprit = self._culprit_of(finding)
        key = culprit.identity() if finding.key is None else finding.key
        reported = self._debugger.reported
        if reported.has(name, key) or culprit.is_excluded(filters.exclusions(name)):
            return False
        reported.add(name, key)
        return True

    def show_finding(self, finding: Finding, place: Place | None = None) -> None:
        """The second half of `report`, which stops in any case. `place` is where the call is, if not at the op."""
        stop = finding.as_stop()
        culprit = self._culprit_of(finding)
        present = place or culprit.op

        def show() -> None:
            if present and culprit.op:
                self._stepper.at_finding(stop, culprit, _forward_place_of(culprit) or present)
            else:
                python_stops.show(self._debugger, self._below(), stop, culprit.made_at, culprit.names)

        if present:
            self._visit_place(ShownPlace(present, stop), show)
        else:
            with self.contained("showing a stop"):
                show()

    def _culprit_of(self, finding: Finding) -> Culprit:
        where = finding.where
        if isinstance(where, Culprit):
            return where
        if isinstance(where, Place):
            return Culprit.of_op(where)
        if isinstance(where, SourceLine):
            return Culprit.of_line(where)
        frame = python_stops.users_frame(self._debugger, self._below())
        return Culprit(frame.f_code.co_filename, frozenset([frame.f_lineno]))

    def show_write(self, place: Place, point: DataBreakpoint) -> None:
        self._visit_place(ShownPlace(place), lambda: self._stepper.at_write(place, point))

    def warn(self, message: str) -> None:
        self._debugger.alert(message)

    def is_interruption(self, error: Exception) -> bool:
        return isinstance(error, self._debugger.interruptions)

    def contained(self, while_doing: str) -> AbstractContextManager[None]:
        return contained(self._debugger, while_doing)

    def finish(self) -> None:
        if not self.is_console_call:
            self._stepper.finish()

    def _visit_place(self, shown: ShownPlace, show: Callable[[], None]) -> None:
        """Call `show` with the place's variables in force. It may stop there, or find that no stop is due."""
        count = self._stepper.stop_count
        with showing(self._debugger, shown):
            show()
        run = shown.place.run
        if self._stepper.stop_count > count and not run.no_way_back():
            run.stops.add(shown.place.route)
            self._go_back_if_asked(shown, show)

    def _go_back_if_asked(self, present: ShownPlace, show: Callable[[], None]) -> None:
        """Returns once the user has come back to the present, and has gone on from there."""
        while self._debugger.is_reversing():
            with self.contained("going back"):
                self._visit_the_past(present.place)
            self._debugger.take_reverse()  # after an error of ours
            if present.finding_stop and self._debugger.motion() is RUNNING:
                return  # the user knows of the finding, and has said to continue
            with showing(self._debugger, present), self._stepper.visiting(Visit.AGAIN_AFTER_STOP):
                show()

    def _visit_the_past(self, present: Place) -> None:
        """Stop in the call's timeline until the user is back at the present. An edit there raises Rewind."""
        timeline = Timeline.up_to(present)
        rewinder = Rewinder(self._debugger, self._stepper, timeline, present.run.stops)
        while rewinder.move():
            edits = timeline.take_edits(rewinder.place)
            if edits and rewinder.place:
                raise self._rewind(present, rewinder.place, edits)

    def _rewind(self, present: Place, past: Place, edits: Edits) -> Rewind:
        """Make the place of an edit the present.

        The walk unwinds to the run in progress that holds that place, and goes there without stopping. It is then given
        the edits. The user has resumed already, so the walk passes that line, or else goes further back.
        """
        holder = next(run for run in present.run.with_parents() if leads_to(run.route, past.run.route))
        is_at_line = isinstance(past.entry, Line) and past.entry.event.kind is Kind.LINE

        def arrive(live: Place) -> None:
            for place in live.with_parents():
                for edit in edits.get(place.run.route, ()):
                    place.edit(edit.slot, edit.value)

            def show() -> None:
                if is_at_line:
                    self._stepper.at_line(live)

            self._stepper.op_has_run = False
            here = live.moved_to(past.entry_index).after() if past.is_after else live
            self._go_back_if_asked(ShownPlace(here), show)

        return Rewind(holder, Destination(past, arrive, passes_line=is_at_line))


def _forward_place_of(culprit: Culprit) -> Place | None:
    """Where the forward op of a blamed gradient op has run, if that can be found."""
    if not (culprit.op and culprit.forward_op):
        return None
    forward = forward_pass.before_forward_op(culprit.op, culprit.forward_op)
    return forward.looking_back() if forward else None
