"""Decides, for each call of a graph function, whether it is walked."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import FrameType
from typing import Any

from tf_dap.breakpoints.tracker import StatusTracker
from tf_dap.datasets.pipelines import Pipelines
from tf_dap.debugger import contained
from tf_dap.faults.guarded import GuardedWalk
from tf_dap.faults.stops import FaultMemory, FaultStops
from tf_dap.frames.debugger import RUNNING
from tf_dap.frames.python_frames import PythonFrames
from tf_dap.hosts.host import Host
from tf_dap.record.tracers import Tracer
from tf_dap.runtime.pilot import Pilot
from tf_dap.source_map.breakpoints import NO_STOPS, Breakpoints
from tf_dap.tf_internals import Tensors, callbacks, execution, hooks
from tf_dap.walk import streams
from tf_dap.walk.cache import Cache
from tf_dap.walk.functions import Function, Library
from tf_dap.walk.walker import Walk
from tf_dap.workers import Workers


class Calls:
    def __init__(
        self,
        host: Host,
        library: Library,
        statuses: StatusTracker,
        tracer: Tracer,
        python_frames: PythonFrames,
        live_datasets: bool,
    ) -> None:
        self._host = host
        self._library = library
        self._statuses = statuses
        self._tracer = tracer
        self._python_frames = python_frames
        self._workers = Workers()
        self.fault_memory = FaultMemory()
        self._silent_calls: set[Pilot] = set()
        self.pipelines = Pipelines(
            host, library, self._workers, self._call, statuses.on_iterator, self.unheard, live_datasets
        )

    def install(self) -> None:
        hooks.replace_graph_calls(self._call_by_name)
        callbacks.around_user_callbacks(self._call_users_python)
        callbacks.restore_carried_errors()
        execution.count_kernel_epochs()
        self.pipelines.install()

    def unheard(self) -> contextlib.AbstractContextManager[None]:
        """By the debugger, and by the recorder."""
        return self._unheard_while_recording() if self._tracer.listener else self._host.muted()

    @contextlib.contextmanager
    def _unheard_while_recording(self) -> Iterator[None]:
        with self._host.muted(), self._tracer.sending_to(None):
            yield

    def in_background(self, job: Callable[[], Any]) -> Future[Any]:
        return self._workers.start("Session.run", job)

    def pilot(self, caller: FrameType | None, kernels: Cache | None = None) -> Pilot:
        recorder = self._tracer.listener
        top = recorder.top if recorder else None
        return Pilot(self._host, lambda: self._python_frames.of_stack(caller, top), self.pipelines, kernels)

    def fault_stops(self, pilot: Pilot) -> FaultStops:
        return FaultStops(self._host, self.fault_memory, pilot.show_fault)

    def _call_by_name(self, name: str, inputs: Tensors, output_count: int) -> Tensors:
        function, host = self._library[name], self._host
        armed, shortcut = function.without_walk or (NO_STOPS, None)
        has_changed = armed is not host.breakpoints() or (shortcut and not execution.can_switch())
        if has_changed or host.is_evaluating() or host.motion() is not RUNNING:
            return self._call(function, inputs, output_count, None)
        function.trace.source_map.calls += 1
        if not shortcut:
            return _call_whole(function, inputs, output_count)
        outcome = shortcut.attempt(inputs)
        if (results := shortcut.results(outcome)) is not None:
            return results
        pilot = self.pilot(sys._getframe())
        with self.unheard():
            try:
                return self._walk(function, pilot, None, armed).take_over(shortcut, inputs, outcome)
            finally:
                pilot.finish()

    def _call(self, function: Function, inputs: Tensors, output_count: int, kernels: Cache | None) -> Tensors:
        pilot = self.pilot(sys._getframe(1), kernels)
        function.trace.source_map.calls += not pilot.is_silent
        if pilot.is_silent:
            self._silent_calls.add(pilot)
        try:
            with self.unheard():
                inputs = self.pipelines.with_twins(function, inputs)
                if walk := self._plan_walk(function, pilot, kernels):
                    try:
                        return walk.run(inputs)
                    finally:
                        pilot.finish()
            return _call_whole(function, inputs, output_count)
        finally:
            self._silent_calls.discard(pilot)

    def _plan_walk(self, function: Function, pilot: Pilot, kernels: Cache | None) -> Walk | None:
        """None if the function can run whole, or must."""
        if function.is_broken:
            if pilot.breakpoints().faults:
                self._host.say_once(f"{function.trace.source_map.name} is not checked for faults.")
            return None
        with contained(self._host, "planning a graph, so it runs undebugged"):
            if function.is_seeded and function.was_seen_made and not kernels:
                function.cached("adopted", lambda: streams.adopt(function))  # other threads wait for it
            if not function.has_run:
                function.has_run = True
                self._statuses.on_first_run(function)
            if function.is_seeded and not function.was_seen_made:
                if pilot.breakpoints().faults or function.is_armed(pilot.breakpoints()):
                    self._host.say_once(f"{function.name} runs undebugged, or its seeded random stream would restart.")
                return None
            return self._walk_if_needed(function, pilot, kernels)
        function.is_broken = True  # only an error gets here
        return None

    def _walk_if_needed(self, function: Function, pilot: Pilot, kernels: Cache | None) -> Walk | None:
        """Also notes whether later calls can do without one."""
        armed = pilot.breakpoints()
        walk = self._walk(function, pilot, kernels, armed)
        is_ordinary_call = not (kernels or pilot.is_silent or function.takes_datasets)
        if not walk.is_needed():
            if is_ordinary_call:
                function.without_walk = armed, None
            return None
        walk.prepare()
        if is_ordinary_call and not pilot.follows() and (shortcut := walk.shortcut(armed)):
            function.without_walk = armed, shortcut
        return walk

    def _walk(self, function: Function, pilot: Pilot, kernels: Cache | None, armed: Breakpoints) -> Walk:
        if armed.faults:
            return GuardedWalk(function, pilot, kernels, armed.faults, self.fault_stops(pilot))
        return Walk(function, pilot, kernels)

    def _call_users_python(self, call: Callable[[], Any], on_own_thread: bool) -> Any:
        """A stop in one that the console is waiting for could never be resumed."""
        armed = self._host.breakpoints()
        if self._silent_calls or not (armed.lines or armed.names):
            return call()

        def heard() -> Any:
            with self._host.unmuted():
                return call()

        return self._workers.run("py_function", heard) if on_own_thread else heard()


def _call_whole(function: Function, inputs: Tensors, output_count: int) -> Tensors:
    if function.has_portable_streams:
        return streams.of(function).call_whole(inputs, output_count)
    return execution.call(function.name, inputs, output_count)
