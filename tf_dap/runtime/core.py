"""Installs the hooks, and answers the debugger's questions about TensorFlow."""

from __future__ import annotations

import atexit
import contextlib
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, TracebackType
from typing import Any

from tf_dap.hosts.host import OWN_FOLDER, Host, Verdict
from tf_dap.record.catalog import Catalog
from tf_dap.record.recorder import Recorder
from tf_dap.record.tapes import tape_of
from tf_dap.record.tracers import best_tracer
from tf_dap.runtime.faults import contained
from tf_dap.runtime.mirror import Mirror
from tf_dap.runtime.pilot import Pilot
from tf_dap.runtime.run_notes import RunNotes
from tf_dap.runtime.start import Options
from tf_dap.runtime.trace_time import TraceTime
from tf_dap.runtime.verdicts import Verdicts
from tf_dap.shadow.frames import ShadowFrame
from tf_dap.tape.snapshots import Ref
from tf_dap.tf_internals import execution, generated_code, graphs, hooks
from tf_dap.values import tensors
from tf_dap.walk.functions import Function, Library, Recording
from tf_dap.walk.walker import Walk


class Runtime:
    view_of = staticmethod(tensors.view_of)
    preview = staticmethod(tensors.preview)

    def __init__(self, host: Host, options: Options) -> None:
        self._host = host
        self._options = options
        self._catalog = Catalog(host)
        self._tracer = best_tracer(self._catalog, host.settrace)
        self._mirror = Mirror(self._catalog)
        self._library = Library()
        self._run_notes = RunNotes(host)
        self._verdicts = Verdicts(host, self._catalog, self._library, options.stop_while_tracing)

    def install(self) -> None:
        self._host.hide(generated_code.file_prefix())
        self._host.connect(self)
        hooks.hide_from_tracebacks(OWN_FOLDER)
        hooks.around_graph_building(self._recording)
        hooks.around_converted_calls(self._recording_if_users)
        hooks.on_conversion(self._unheard, self._catalog.add_conversion)
        hooks.on_function_added(self._add_function)
        hooks.on_function_removed(self._library.remove)
        hooks.replace_graph_calls(self._call)
        atexit.register(self._verdicts.review, at_exit=True)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        if self._tracer.listener:
            yield
            return
        onlooker = TraceTime(self._host, self._tracer, self._mirror, self._options.stop_while_tracing)
        recorder = Recorder(self._catalog, onlooker)
        with self._host.muted():
            try:
                with self._tracer.sending_to(recorder):
                    yield
            finally:
                recorder.finish()

    def _recording_if_users(self, code: CodeType) -> contextlib.AbstractContextManager[None]:
        """The debugger cannot see converted code, even when it runs eagerly."""
        return self._recording() if self._catalog.records(code, "tensorflow") else contextlib.nullcontext()

    @contextlib.contextmanager
    def _unheard(self) -> Iterator[None]:
        with self._host.muted(), self._tracer.sending_to(None):
            yield

    def _add_function(self, name: str, graph: Any) -> None:
        with self._unheard(), contained(self._host, "recording a graph, so it runs undebugged"):
            tape, layout = tape_of(graph), graphs.layout(graph)
            captures = {Ref(tape_of(outer.graph).serial, outer.name): inner for outer, inner in layout.captures}
            for event in tape.events:
                event.call.routine.compiled = True
            self._library.add(name, Recording(tape, layout.arguments, layout.nodes, captures))
        with self._unheard(), contained(self._host, "noting a graph for the editor"):
            self._run_notes.add(graph, tape_of(graph))

    def _call(self, name: str, inputs: Sequence[Any], output_count: int) -> Sequence[Any]:
        function, caller = self._library[name], sys._getframe(2)
        recorder = self._tracer.listener
        top = recorder.top if recorder else None
        pilot = Pilot(self._host, lambda: self._mirror.of_stack(caller, top))
        function.recording.tape.calls += not pilot.is_silent
        with self._unheard():
            if walk := self._plan_walk(function, pilot):
                try:
                    return walk.run(inputs)
                finally:
                    pilot.finish()
        return execution.call(name, inputs, output_count)

    def _plan_walk(self, function: Function, pilot: Pilot) -> Walk | None:
        if function.is_broken:
            return None
        with contained(self._host, "planning a graph, so it runs undebugged"):
            if not function.has_run:
                function.has_run = True
                self._verdicts.on_first_run(function)
            walk = Walk(function, pilot)
            if not walk.is_needed():
                return None
            walk.prepare()
            return walk
        function.is_broken = True
        return None

    def verdict(self, path: str, line: int) -> Verdict:
        return self._verdicts.on_new_breakpoint(path, line)

    def on_python_hit(self, path: str, line: int) -> None:
        self._verdicts.on_python_hit(path, line)

    def on_breakpoint_call(self) -> bool:
        recorder = self._tracer.listener
        return bool(recorder and recorder.on_breakpoint_call())

    def frames_of(self, traceback: TracebackType) -> ShadowFrame | None:
        with contained(self._host, "showing an exception"):
            frames = self._mirror.of_traceback(traceback)
            return next((frame for frame in reversed(frames) if self._host.is_users(frame.f_code.co_filename)), None)
        return None
