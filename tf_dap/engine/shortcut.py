"""The segments that stand for a whole walk, for as long as nothing in it needs Python."""

from __future__ import annotations

from tf_dap.engine.checks import Check
from tf_dap.engine.cuts import Cuts
from tf_dap.engine.line_checks import TrackCheck
from tf_dap.engine.live_call import LiveCall
from tf_dap.engine.segment import Done, Outcome, with_readings
from tf_dap.engine.streams import Streams
from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.tf_internals import Tensors, execution


class Shortcut:
    """The cached segments of a call that needs no Python. It spares a short step the setting up of a walk."""

    def __init__(self, call: LiveCall, cuts: Cuts, checks: tuple[Check, ...], streams: Streams) -> None:
        """From a call that has not begun. Raises NotAvailable if a check cannot be made."""
        self._cuts, self._streams, self._end = cuts, streams, call.end
        self._options = execution.call_options()  # of the calls that it serves
        self._result_slots = call.plan.definition.results
        trial_job, self._segment = call.next_segment(call.end, checks)
        self._trial = trial_job and call.segment_for(trial_job)  # the checks that need a call of their own
        self._stacks = {check: check.stack_in(call) for check in checks if isinstance(check, TrackCheck)}
        self.reaches_end = self._segment.until == call.end

    def serves(self, armed: Breakpoints) -> bool:
        """Whether it holds for the next call: the breakpoints and options are the same, and no hit count is due."""
        cuts = self._cuts
        is_due = cuts.has_counters and cuts.first_from(0) < self._end
        return armed is cuts.armed and self._options == execution.call_options() and not is_due

    def attempt(self, inputs: Tensors, pipeline_streams: Streams | None) -> Outcome:
        """Run the segments. A walk must take over any outcome but Done. tf.data brings its iterator's streams."""
        arguments, as_pipeline = (pipeline_streams or self._streams).arguments(inputs), bool(pipeline_streams)
        if not self._trial:
            return self._segment.run_on(arguments, as_pipeline)
        if not isinstance(tried := self._trial.run_on(arguments, as_pipeline), Done):
            return tried
        return with_readings(self._segment.run_on(arguments, as_pipeline), tried)

    def finish(self, done: Done) -> Tensors:
        """Tell the hit counts and the tracks of the call, and give its results."""
        if self._cuts.has_counters:
            self._cuts.count_passes(0, self._end)
        for check, stack in self._stacks.items():
            check.track.report(stack, done.readings[check])
        return [done.outputs[slot] for slot in self._result_slots]
