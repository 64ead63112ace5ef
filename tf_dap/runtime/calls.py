"""The hook on each call of a graph function.

A call goes one of three ways:

1. The original function is called, if nothing is armed in it (`_on_graph_call`).
2. One graph call does the work together with the checks of conditions and filters, if Python is needed nowhere on the
   way (`_try_single_graph_call`). If a check halts it or an op fails, a walk takes over.
3. A walk takes it from one pause point to the next (`_plan_and_run`).

`function.schedule` remembers the way. The first call under new breakpoints has none, so `_plan_and_run` chooses.
"""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TypeVar

from tf_dap.backends.datasets import instrumented
from tf_dap.backends.datasets.draws import RecordedDraws
from tf_dap.backends.datasets.pipelines import Pipelines
from tf_dap.call_hooks import CallHook, Guards, StartingCall
from tf_dap.debugger import contained
from tf_dap.engine import errors, races
from tf_dap.engine.live_call import LiveCall
from tf_dap.engine.pauses import WalkParticipants
from tf_dap.engine.protocols import Override, Watcher
from tf_dap.engine.room import has_had_shortage
from tf_dap.engine.schedule import Schedule
from tf_dap.engine.segment import Done, Failed
from tf_dap.engine.streams import Streams
from tf_dap.engine.walk import Interrupted, Walk
from tf_dap.graph.functions import Function, Library
from tf_dap.hosts.host import Host
from tf_dap.runtime_api import GraphCall
from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.stops.breakpoint_status import StatusTracker
from tf_dap.stops.debugger import RUNNING
from tf_dap.stops.observer import CallObserver
from tf_dap.stops.python_frames import PythonFrames
from tf_dap.tf_internals import Tensors, callbacks, execution, hooks, variables
from tf_dap.tracing.recorder import Recorder
from tf_dap.tracing.tracers import Tracer
from tf_dap.util import signals
from tf_dap.util.workers import Workers

T = TypeVar("T")
_log = logging.getLogger(__name__)


@dataclass
class _PendingCall:
    """A graph call that the hook has taken and has yet to answer, while its way is being chosen.

    It has the call's arguments, and what has been tried so far. A call of an idle function from Python needs none.
    """

    function: Function
    inputs: Tensors
    output_count: int
    pipeline_streams: Streams | None = None  # those of the iterator, for a call from tf.data
    number: int | None = None  # if the graph has counted the call already
    interrupted: Interrupted | None = None  # if the single graph call was halted or has failed

    def streams(self) -> Streams | None:
        """The random streams that the call must draw from even if nothing is armed."""
        if self.pipeline_streams:
            return self.pipeline_streams
        return Streams.of(self.function) if self.function.is_seeded else None


class Calls:
    """Sees every graph call of the process, on whichever thread makes it."""

    def __init__(
        self,
        host: Host,
        library: Library,
        statuses: StatusTracker,
        tracer: Tracer,
        python_frames: PythonFrames,
        call_hooks: Sequence[CallHook],
        guards: Guards,
        live_datasets: bool,
    ) -> None:
        self._host = host
        self._library = library
        self._statuses = statuses
        self._tracer = tracer
        self._python_frames = python_frames
        self._hooks = call_hooks
        self.guards = guards
        self._console_calls: set[FrameType] = set()
        self.workers = Workers()
        self.pipelines = Pipelines(
            host,
            library,
            self.workers,
            call=self._call_for_pipeline,
            nan_check=guards.pipeline_check,
            on_start=self._on_iterator,
            muted=self.muted,
            instruments_all=live_datasets,
        )

    def install(self, is_users: Callable[[str], bool], wrappers: Iterable[Callable[[GraphCall], GraphCall]]) -> None:
        call: GraphCall = self._on_graph_call
        for wrap in wrappers:
            call = wrap(call)
        hooks.replace_graph_calls(call)
        callbacks.around_user_callbacks(self._call_users_python)
        callbacks.restore_carried_errors()
        execution.count_kernel_epochs()
        self.pipelines.install(is_users)

    def _on_iterator(self, function: Function, is_instrumented: bool) -> None:
        self._statuses.on_iterator(function, is_instrumented)
        self._warn_of_unchecked_parts(function, self._host.breakpoints())
        if is_instrumented and self._host.breakpoints().filters.checks_every_call:
            self.guards.on_checked()

    def muted(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile, neither the debugger nor the recorder follows this thread."""
        return self._muted_while_recording() if self._tracer.listener else self._host.muted()

    @contextlib.contextmanager
    def _muted_while_recording(self) -> Iterator[None]:
        with self._host.muted(), self._tracer.sending_to(None):
            yield

    def observer(self, caller: FrameType, recorder: Recorder | None, is_console_call: bool) -> CallObserver:
        """For a call made from `caller`, perhaps in the middle of a trace that `recorder` follows."""
        top = recorder.top if recorder else None
        return CallObserver(self._host, lambda: self._python_frames.of_stack(caller, top), is_console_call)

    def session_observer(self, caller: FrameType) -> CallObserver:
        return self.observer(caller, self._tracer.listener, is_console_call=False)

    def _on_graph_call(self, name: str, inputs: Tensors, output_count: int) -> Tensors:
        """The hook on calls from Python."""
        function = self._library[name]
        schedule = self._schedule_in_force(function)
        if not (schedule and schedule.is_idle):
            return self._try_single_graph_call(schedule, _PendingCall(function, inputs, output_count))
        next(function.source_map.calls)
        if function.is_seeded:
            return Streams.of(function).call_whole(inputs, output_count)
        return execution.call(name, inputs, output_count)

    def _call_for_pipeline(
        self, function: Function, inputs: Tensors, output_count: int, streams: Streams, *, number: int | None = None
    ) -> Tensors:
        """The hook on calls from tf.data. A replay cannot use the schedule's segments, which would draw again."""
        schedule = None if isinstance(streams, RecordedDraws) else self._schedule_in_force(function)
        return self._try_single_graph_call(schedule, _PendingCall(function, inputs, output_count, streams, number))

    def _schedule_in_force(self, function: Function) -> Schedule | None:
        """The schedule from an earlier call under the same breakpoints. A step or a console call has none."""
        host = self._host
        schedule: Schedule | None = function.schedule
        if schedule is None or schedule.breakpoints is not host.breakpoints():
            return None
        return schedule if not host.is_evaluating() and host.motion() is RUNNING else None

    def _try_single_graph_call(self, schedule: Schedule | None, pending: _PendingCall) -> Tensors:
        """Do the call as one graph call. If the schedule has none, or that halts or fails, plan the call instead."""
        if not (schedule and schedule.whole_call):
            return self._plan_and_run(pending)
        function = pending.function
        streams = pending.pipeline_streams or Streams.of(function)
        outcome = schedule.run_whole(streams.arguments(pending.inputs), as_pipeline=bool(pending.pipeline_streams))
        if not isinstance(outcome, Done):
            pending.interrupted = Interrupted(schedule, outcome) if outcome else None
            return self._plan_and_run(pending)
        number = next(function.source_map.calls)
        results = schedule.finish_whole(outcome)
        if schedule.breakpoints.filters.checks_every_call:
            self.guards.on_results(function, number, results)
        return results

    def _plan_and_run(self, pending: _PendingCall) -> Tensors:
        """Plan a call, and walk it if it needs a walk. Otherwise call the original.

        The debugger is muted for the planning and the walk. The original is called after that, so that the debugger
        sees its errors and its Python callbacks as it would without tf-dap.
        """
        function = pending.function
        caller = sys._getframe(1)
        is_console_call = self._host.is_evaluating()
        number = 0 if is_console_call else (pending.number or next(function.source_map.calls))
        recorder = self._tracer.listener
        if is_console_call:
            self._console_calls.add(caller)
        try:
            with signals.deferred(self._host.is_evaluating), self.muted(), contextlib.ExitStack() as progress:
                armed = self._host.breakpoints()
                if self._is_first_call_under(armed, function):
                    function.schedule = Schedule.not_planned(armed)  # so that no later call counts as the first
                    progress.enter_context(self._announcing_first_call(function))
                observer = self.observer(caller, recorder, is_console_call)
                pending.inputs = self.pipelines.instrumented_inputs(function, pending.inputs)
                if is_console_call:
                    pending.inputs = [variables.redirect(tensor) for tensor in pending.inputs]
                if begun := self._try_to_begin_walk(pending, observer):
                    return self._walk(*begun, pending, number, observer)
            return _call_undebugged(pending)
        finally:
            self._console_calls.discard(caller)

    def _is_first_call_under(self, armed: Breakpoints, function: Function) -> bool:
        """A call from the console, or in the middle of a trace, does not count."""
        if function.schedule and function.schedule.breakpoints is armed:
            return False
        return not (self._host.is_evaluating() or self._tracer.listener)

    def _announcing_first_call(self, function: Function) -> contextlib.AbstractContextManager[None]:
        """Shows a progress message if the call is slow: it plans the function, and TensorFlow compiles the segments."""
        return self._host.working(
            f"Making the first call of {function.source_map.name} with these breakpoints and filters"
        )

    def _walk(self, walk: Walk, call: LiveCall, pending: _PendingCall, number: int, observer: CallObserver) -> Tensors:
        call.call_number = number
        call.as_pipeline = bool(pending.pipeline_streams)
        try:
            results = walk.results(call, pending.interrupted)
        finally:
            observer.finish()
            if has_had_shortage(call.plan):  # so that no later call tries the same single graph call again
                pending.function.schedule = Schedule.not_planned(observer.breakpoints())
        if observer.breakpoints().filters.checks_every_call:
            self.guards.on_results(pending.function, number, results)
        return results

    def _try_to_begin_walk(self, pending: _PendingCall, observer: CallObserver) -> tuple[Walk, LiveCall] | None:
        """None if the function can run whole, or must because it cannot be planned."""
        function = pending.function
        armed = observer.breakpoints()
        self._warn_of_unchecked_parts(function, armed)
        if function.is_broken:
            return None
        with contained(self._host, "planning a graph, so it runs undebugged"):
            return self._begin_walk(pending, observer, armed)
        function.is_broken = True  # only an error gets here
        self._warn_of_unchecked_parts(function, armed)
        return None

    def _begin_walk(
        self, pending: _PendingCall, observer: CallObserver, armed: Breakpoints
    ) -> tuple[Walk, LiveCall] | None:
        """Begin a walk if the call needs one, and leave the function a schedule for its later calls."""
        function = pending.function
        if not function.has_run:
            function.has_run = True
            self._statuses.on_first_run(function)
        if not (pending.pipeline_streams or function.has_lines):
            observer.aim_pause_at_first_op()
        starting = StartingCall(function, pending.inputs, observer, armed, bool(pending.pipeline_streams))
        watchers = {hook: hook.watcher_for(starting) for hook in self._hooks if hook.follows(starting)}
        is_like_later_calls = not (watchers or observer.is_console_call or function.takes_datasets)
        overrides = self._overrides_for(pending, observer)
        streams = pending.streams()

        is_wanted = armed.filters.checks_every_call or any(watchers.values()) or bool(pending.interrupted)
        if not Walk.is_needed(function, streams, observer, is_wanted, overrides):
            _log.debug("%s: nothing is armed", function.name)
            if is_like_later_calls and not pending.pipeline_streams:
                function.schedule = Schedule.idle(armed)
            return None

        if armed.filters.checks_every_call:
            self.guards.on_checked()
        walk = self._new_walk(starting, streams or Streams.of(function), overrides, watchers)
        call = walk.begin(pending.inputs)
        if function.schedule and function.schedule.is_idle:
            # A seeded op may now run apart from the original, so later calls must be walked too.
            function.schedule = Schedule.not_planned(function.schedule.breakpoints)
        if is_like_later_calls and not isinstance(streams, RecordedDraws):
            schedule = walk.schedule_for_later_calls(call)
            if schedule.breakpoints is armed:  # or else they have changed since all the above was decided
                function.schedule = schedule
        return walk, call

    def _overrides_for(self, pending: _PendingCall, observer: CallObserver) -> list[Override]:
        """A function that makes a dataset has its iterators started by us, so that the dataset's functions can stop."""
        if pending.function.pipelines and not observer.is_console_call:
            return [self.pipelines.override_for(pending.function, pending.pipeline_streams)]
        return []

    def _new_walk(
        self,
        starting: StartingCall,
        streams: Streams,
        overrides: list[Override],
        wanted_watchers: Mapping[CallHook, Watcher | None],
    ) -> Walk:
        guard = self.guards.for_call(starting, instrumented.ignores_errors(streams))
        watchers = []
        for hook in self._hooks:
            watcher = wanted_watchers.get(hook) or hook.standby_watcher_for(starting)
            if watcher:
                watchers.append(watcher)
        return Walk(WalkParticipants(streams, starting.observer, guard, overrides, watchers))

    def _warn_of_unchecked_parts(self, function: Function, armed: Breakpoints) -> None:
        if armed.filters.names:
            self.guards.on_start(function)

    def _call_users_python(self, function: Callable[[], T], token: str, on_own_thread: bool) -> T:
        """Let the debugger follow a py_function, unless the console is waiting for it and could never resume a stop."""

        def call() -> T:
            with races.noting_variables(token):
                return function()

        armed = self._host.breakpoints()
        if self._console_calls or not (armed.lines or armed.names):
            return call()

        def traced() -> T:
            with self._host.unmuted():
                return call()

        return self.workers.run("py_function", traced) if on_own_thread else traced()


def _call_undebugged(pending: _PendingCall) -> Tensors:
    """Call the function whole. Its draws go on from its counters if it has any, also if it could not be planned."""
    outcome = pending.interrupted.outcome if pending.interrupted else None
    if isinstance(outcome, Failed) and outcome.has_begun:  # its effects must not happen twice
        raise errors.without_our_names(outcome.error)
    as_pipeline = bool(pending.pipeline_streams)
    streams = None
    with contextlib.suppress(Exception):
        streams = pending.streams()
    if streams:
        return streams.call_whole(pending.inputs, pending.output_count, as_pipeline)
    return execution.call(pending.function.name, pending.inputs, pending.output_count, as_pipeline)
