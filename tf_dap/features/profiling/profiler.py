"""Chooses the graph calls during which TensorFlow's profiler runs, and reports what it has measured."""

from __future__ import annotations

import collections
import threading
import time
from dataclasses import dataclass, field

import tensorflow as tf

from tf_dap.costs import attribution
from tf_dap.costs.memory_use import MemoryUse, size_text
from tf_dap.debugger import Debugger, contained
from tf_dap.features.editor.run_map import ProfiledTime
from tf_dap.features.editor.run_notes import RunNotes
from tf_dap.features.profiling import peaks
from tf_dap.features.profiling.table import ProfileRow, ProfileTable
from tf_dap.graph.functions import Function, Library
from tf_dap.runtime_api import GraphCall
from tf_dap.tf_internals import Tensors, device_memory, profiler

WARM_UP_CALLS = 5
MAX_STEPS = 20
MIN_STEPS = 2
ENOUGH_SECONDS = 5.0  # a profile that has `MIN_STEPS` ends after this long
MAX_PROFILES = 5
_TIE = 0.95  # of the slowest line's time


@dataclass
class _Window:
    """The span of one profile: from one call of the *step function* to a later call.

    Any other function that is called between two of those calls counts as part of the step.
    """

    step_function: str
    session: profiler.RunningProfiler
    called: dict[str, Function] = field(default_factory=dict)  # the library drops the functions that the program frees
    steps: int = 1
    started: float = field(default_factory=time.perf_counter)
    ended: float = 0.0  # when the latest call that is part of a step returned
    calls_since_step: collections.Counter[str] = field(default_factory=collections.Counter)
    """How often each other function has been called since the latest call of the step function."""

    def has_enough_steps(self) -> bool:
        if self.steps >= MAX_STEPS:
            return True
        return self.steps >= MIN_STEPS and time.perf_counter() - self.started > ENOUGH_SECONDS


class Profiler:
    """Profiles each function that gets past its warm-up, unless the function was part of an earlier profile's step."""

    def __init__(self, debugger: Debugger, library: Library, run_notes: RunNotes) -> None:
        self._debugger = debugger
        self._library = library
        self._run_notes = run_notes
        self._call_counts: collections.Counter[str] = collections.Counter()
        self._covered: set[str] = set()  # the step functions so far, and the other functions in their steps
        self._window: _Window | None = None
        self._profile_count = 0
        self._lock = threading.RLock()

    def around(self, call: GraphCall) -> GraphCall:
        """Wrap the hook through which every graph call passes."""

        def profiled_call(name: str, inputs: Tensors, output_count: int) -> Tensors:
            if self._debugger.is_evaluating():
                return call(name, inputs, output_count)
            self._before_call(name)
            window = self._window
            if not window:
                return call(name, inputs, output_count)
            window.called[name] = self._library[name]
            try:
                with profiler.marked(name):
                    return call(name, inputs, output_count)
            finally:
                if name == window.step_function or name in self._covered:
                    window.ended = time.perf_counter()

        return profiled_call

    def at_exit(self) -> None:
        self._finish()
        if not self._covered:
            self._debugger.alert(
                f"Nothing was profiled, since no graph function was called more than {WARM_UP_CALLS} times."
            )

    def _before_call(self, name: str) -> None:
        with self._lock, contained(self._debugger, "profiling"):
            self._call_counts[name] += 1
            if self._call_counts[name] == 1 and self._profile_count < MAX_PROFILES:
                attribution.load_definitions(self._library[name])  # now, so that this adds to no measured step
            if self._window:
                self._count_call(self._window, name)
            is_warm = self._call_counts[name] > WARM_UP_CALLS
            if not self._window and is_warm and name not in self._covered:
                self._start(name)

    def _count_call(self, window: _Window, name: str) -> None:
        """End the profile if it has enough steps, or if its step function seems to be over, as one for set-up is."""
        if not self._library.get(window.step_function):  # the program has freed it, as between two tuning trials
            self._finish()
            return
        if name != window.step_function:
            window.calls_since_step[name] += 1
            if window.calls_since_step[name] > MAX_STEPS:
                self._finish()
            return
        self._covered.update(window.calls_since_step)
        window.calls_since_step.clear()
        if window.has_enough_steps():
            self._finish()
        else:
            window.steps += 1

    def _start(self, name: str) -> None:
        self._covered.add(name)
        if self._profile_count >= MAX_PROFILES:
            return
        try:
            session = profiler.RunningProfiler(self._finish)
        except tf.errors.OpError as error:
            self._debugger.alert(f"{self._library[name].source_map.name} is not profiled: {error.message}")
        else:
            self._window = _Window(name, session)

    def _finish(self) -> None:
        """End the profile, if one is running, and report it."""
        with self._lock, contained(self._debugger, "profiling"):
            window = self._window
            self._window = None
            if not window:
                return
            self._profile_count += 1
            step_name = window.called[window.step_function].source_map.name
            profile = window.session.stop()
            called = list(window.called.values())
            if self._ends_with_other_work(window):
                profile = profile.until_last_call_of(window.step_function)
                called = [function for function in called if function.name in self._covered]
            peak = peaks.highest_of(called)
            table = ProfileTable(step_name, profile, window.called, window.steps, peak)
            rows = table.text() if table.total else "No op took long enough to be timed."
            self._debugger.say(f"{self._heading(step_name, window)}\n{rows}\n{_peak_text(peak)}")
            if table.total:
                _show_in_editor(table, self._run_notes)

    def _ends_with_other_work(self, window: _Window) -> bool:
        """Whether the calls after the step function's last call are no part of its step."""
        return any(count > MAX_STEPS or name not in self._covered for name, count in window.calls_since_step.items())

    def _heading(self, step_name: str, window: _Window) -> str:
        step_seconds = max(window.ended - window.started, 0.0) / window.steps
        heading = f"Time per step of {step_name}, over {window.steps} steps of {step_seconds * 1e3:,.2f} ms."
        heading += " Ops that run side by side count in full."
        if any(self._debugger.breakpoints().lines.values()):
            heading += " A breakpoint in a graph splits it, which changes its times."
        if tf.config.list_logical_devices("GPU"):
            heading += " These are the CPU's times: a GPU's kernels count only for their launch."
        return heading


def _peak_text(peak: MemoryUse | None) -> str:
    if not peak:
        return "The step's memory could not be estimated."
    text = f"The peak of about {size_text(peak.total)} on {peak.device} is an estimate: {peak.totals_text()}."
    text += f"\n{peak.caveats()}"
    if measured := device_memory.peak(peak.device):
        text += f" The allocator's own peak so far is {size_text(measured)}."
    return text


def _show_in_editor(table: ProfileTable, run_notes: RunNotes) -> None:
    """Put the times and the shares of the peak in the run map, from which the editor makes its hints."""

    def time_of(row: ProfileRow, fused: float = 0.0) -> ProfiledTime:
        share = (row.total + fused) / table.total
        return ProfiledTime(row.forward, row.backward, share, table.step_name, table.share_of_peak(row), fused)

    lines = [(line.event, time_of(line.own, line.fused)) for line in table.lines()]
    # Lines that are fused into one kernel differ only by slivers, which do not tell which of them is to blame.
    slowest_share = _TIE * max((time.share for _, time in lines), default=0.0)
    lines = [(event, time._replace(is_slowest=time.share >= slowest_share)) for event, time in lines]
    functions = [(function, time_of(row)) for function, row in table.functions.items()]
    run_notes.add_times(lines, functions)
