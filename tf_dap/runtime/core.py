"""Installs the hooks in TensorFlow, lets the features plug in, and answers the debugger's questions."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, TypeVar, cast

import tensorflow as tf

from tf_dap.app import App
from tf_dap.call_hooks import CallHook, Guards
from tf_dap.debugger import contained
from tf_dap.graph.functions import Library, Trace
from tf_dap.hosts import isolating
from tf_dap.hosts.frames import OWN_FOLDER, Frame
from tf_dap.hosts.host import Host
from tf_dap.isolation import layer_scope
from tf_dap.isolation.expressions import ExpressionIsolation
from tf_dap.runtime.calls import Calls
from tf_dap.runtime.imports import when_imported
from tf_dap.runtime.options import LIVE_DATASETS, LIVE_PRINTS, STOP_WHILE_TRACING
from tf_dap.runtime.sessions import Sessions
from tf_dap.runtime_api import GraphCall, RuntimeEvents
from tf_dap.source_map.filters import FilterChange
from tf_dap.source_map.status import BreakpointStatus
from tf_dap.stops import fit_frame, progress
from tf_dap.stops.breakpoint_status import StatusTracker
from tf_dap.stops.frame_additions import FrameAdditions, FrameScope
from tf_dap.stops.graph_frame import GraphFrame
from tf_dap.stops.python_frames import PythonFrames
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.stops.stop import Stop
from tf_dap.stops.trace_time import TraceTime
from tf_dap.tf_internals import (
    backprop,
    eager_tapes,
    generated_code,
    graphs,
    hooks,
    keras_graphs,
    keras_loops,
    keras_parts,
    replicas,
    scalars,
    tapes,
)
from tf_dap.tracing import prints
from tf_dap.tracing.code_index import CodeIndex
from tf_dap.tracing.constructions import ConstructionLog
from tf_dap.tracing.functional import FunctionalLines
from tf_dap.tracing.gradients import GradientRecorder
from tf_dap.tracing.keras_lines import KerasLines
from tf_dap.tracing.recorder import Recorder
from tf_dap.tracing.source_maps import has_source_map, ref_of, source_map_of
from tf_dap.tracing.traced_call import TracedCall
from tf_dap.tracing.tracers import best_tracer
from tf_dap.tracing.variable_log import VariableLog
from tf_dap.util import patches
from tf_dap.values import tensors
from tf_dap.values.views import View

T = TypeVar("T")


class Runtime:
    """Joins the recorder, the engine and the features to one debugger.

    To a feature this object is the `RuntimeApi`, and to a host it is the `Services`. Those protocols describe the
    methods that have no docstring here.
    """

    def __init__(self, host: Host, app: App) -> None:
        self.host = host
        self._stops_while_tracing = STOP_WHILE_TRACING.name in host.options
        self.code_index = CodeIndex(host)
        self.library = Library()
        self.statuses = StatusTracker(host, self.code_index, self.library, self._stops_while_tracing)
        self.variables = VariableLog(self.code_index.user_line)
        self.events = RuntimeEvents()
        self.frames = FrameAdditions()
        self.frames.add_graph_rows(progress.graph_rows)
        self._tracer = best_tracer(self.code_index, host.settrace)
        self._python_frames = PythonFrames(self.code_index)
        self.constructions = ConstructionLog(self.code_index, host, self._noting_a_layer)
        keras_lines = KerasLines(self.code_index, self.constructions, self._recorder, self._noting_a_layer)
        self._part_calls = keras_parts.CallReporter(keras_lines.begin_call)
        self._prints = prints.PrintDiversion(self._take_print)
        self._graph_call_wrappers: list[Callable[[GraphCall], GraphCall]] = []
        self._call_hooks: list[CallHook] = []
        self._guards: list[Guards] = []
        self._shared: dict[type, object] = {}

        # The features come before our own hooks. Where both wrap a tape's gradient, the tape must call the recorder's.
        for plug_in in app.tensorflow_callbacks:
            plug_in(self)

        [guards] = self._guards
        live_datasets = LIVE_DATASETS.name in host.options
        self._calls = Calls(
            host,
            self.library,
            self.statuses,
            self._tracer,
            self._python_frames,
            self._call_hooks,
            guards,
            live_datasets,
        )
        self.sessions = Sessions(host, self.code_index, self.library, self.statuses, self._calls)

    # Starting and ending

    def install(self) -> None:
        host = self.host
        host.hide(generated_code.file_prefix())
        host.connect(self)
        hooks.hide_from_tracebacks(OWN_FOLDER)
        self._hook_tracing()
        self._equip_stops()
        self._calls.install(self.code_index.is_users_file, self._graph_call_wrappers)
        self.on_filters_changed(FilterChange(host.filters, host.filters))
        self.on_watches_changed()
        self.sessions.install()
        self._hook_keras_when_imported()
        host.at_exit(self._at_exit)

    def _hook_tracing(self) -> None:
        hooks.around_graph_building(self._recording)
        hooks.around_converted_calls(self._recording_if_users)
        hooks.on_conversion(self._calls.muted, self.code_index.add_conversion)
        recording_a_gradient = functools.partial(contained, self.host, "recording a gradient")
        backprop.install(GradientRecorder(recording_a_gradient, self.events.backward_pass_traced.notify))
        hooks.on_variable_made(self._on_variable_made)
        hooks.on_function_added(self._add_function)
        hooks.on_function_removed(self.library.remove)
        replicas.hand_down(self._call_being_traced)

    def _equip_stops(self) -> None:
        """Give frames and expressions the parts that need TensorFlow. Hosts import their modules before that."""
        GraphFrame.console_helpers = self.frames.console_helpers
        GraphFrame.console_tape = self.frames.console_tape
        GraphFrame.with_batch = fit_frame.with_batch
        GraphFrame.enter_layer_call = layer_scope.entered
        eager_tapes.install()
        isolating.use(ExpressionIsolation(self.host, self.host.evaluating))

    def _hook_keras_when_imported(self) -> None:
        lines = FunctionalLines(self.code_index, self._recorder, self._noting_a_layer)
        for module_name, hook in keras_graphs.HOOKS.items():
            when_imported(module_name, self.host, functools.partial(self._hook_keras, hook, lines))
        for module_name in keras_parts.CONSTRUCTING_MODULES:
            when_imported(module_name, self.host, self._hook_constructions)
        for module_name in keras_loops.CALLBACK_MODULES:
            when_imported(module_name, self.host, self._hook_keras_loops)

    def _hook_keras_loops(self, module: ModuleType) -> None:
        with contained(self.host, "hooking Keras' fit"):
            keras_loops.hook(module, self.events.keras_loop_begun.notify, self.events.fit_ending.notify)

    def _hook_constructions(self, module: ModuleType) -> None:
        with contained(self.host, "hooking Keras, so built-in layers have no lines"):
            keras_parts.hook_constructions(module, self.constructions)

    def _hook_keras(self, hook: Callable[[ModuleType, Any], None], lines: FunctionalLines, module: ModuleType) -> None:
        try:
            hook(module, lines)
        except (AttributeError, ImportError) as error:
            self.host.say(f"With this Keras, Functional API lines stop only while the model is built: {error}")

    def suspend(self) -> None:
        """Lift the hooks, but for those that keep a seeded stream going or a session on its copy of the graph."""
        kept_groups = []
        if any(function.was_seen_made and function.is_seeded for function in self.library):
            kept_groups.append("calls")
        if self.sessions.has_any():
            kept_groups.append("sessions")
        patches.lift(but_for=kept_groups)

    def name_unrecorded_functions(self) -> None:
        """Tell the user which functions were traced while the hooks were not in place."""
        names = {name for name, traces in graphs.traced_functions() if not all(map(has_source_map, traces))}
        if names:
            self.host.say_once(
                f"These were traced before tf-dap was enabled, so their lines cannot stop: {', '.join(sorted(names))}. "
                "Enable it earlier, or define them again."
            )

    def _at_exit(self) -> None:
        with contained(self.host, "explaining breakpoints that never fired"):
            self.statuses.review(at_exit=True)
        self.events.exiting.notify()

    # While TensorFlow traces

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Around the building of a graph. The outermost one on a thread mutes the debugger and starts a recorder."""
        if self._tracer.listener:
            yield
            return
        observer = TraceTime(self.host, self._tracer, self._python_frames, self._stops_while_tracing)
        recorder = Recorder(self.code_index, observer, replicas.inherited())
        with self.host.muted(), self._diverting_prints():
            self.code_index.last_failure = None
            try:
                working = self.host.working("Tracing a graph, and recording its lines")
                with working, self._part_calls.applied(), self._tracer.sending_to(recorder):
                    yield
            except Exception as error:
                with contained(self.host, "explaining a trace that failed"):
                    self._explain_failed_trace(recorder, error)
                raise
            finally:
                recorder.finish()
                self.events.trace_ended.notify()

    def _recording_if_users(self, code: CodeType) -> contextlib.AbstractContextManager[None]:
        """Follow converted code even when it runs eagerly, for the debugger cannot see it."""
        return self._recording() if self.code_index.records(code, "tensorflow") else contextlib.nullcontext()

    def _explain_failed_trace(self, recorder: Recorder, error: Exception) -> None:
        recorder.on_failure(error)
        self.statuses.review()
        is_console_call = self.host.is_evaluating()
        observer = self._calls.observer(sys._getframe(), None, is_console_call)
        self.events.trace_failed.notify(error, observer)

    def _recorder(self) -> Recorder | None:
        """This thread's, if it is tracing."""
        return self._tracer.listener

    def _call_being_traced(self) -> TracedCall | None:
        """The innermost call of a function of the user's that this thread's recorder is following."""
        recorder = self._tracer.listener
        return recorder.top if recorder else None

    def _diverting_prints(self) -> contextlib.AbstractContextManager[None]:
        return self._prints.active() if LIVE_PRINTS.name in self.host.options else contextlib.nullcontext()

    def _take_print(self, caller: FrameType, values: Sequence[object], options: dict[str, object]) -> bool:
        """Offer the recorder a call of `print`, and return whether it will run with the graph and not now."""
        recorder = self._tracer.listener
        if not recorder or self.host.is_evaluating():
            return False
        return recorder.on_print(caller, values, options)

    def _on_variable_made(self, variable: tf.Variable) -> None:
        self.variables.add(variable)
        self.events.variable_made.notify(variable)

    @contextlib.contextmanager
    def _noting_a_layer(self) -> Iterator[None]:
        with self.muted(), contained(self.host, "recording a Keras layer's line"):
            yield

    def _add_function(self, name: str, graph: Any) -> None:
        with self.muted():
            with contained(self.host, "recording a graph, so it runs undebugged"):
                for event in source_map_of(graph).events:
                    event.call.function.compiled = True
                self.library.add(name, _trace_of(name, graph, graph.inputs))
            self.events.function_added.notify(graph)

    # For features

    def add_call_hook(self, hook: CallHook) -> None:
        self._call_hooks.append(hook)

    def set_guards(self, guards: Guards) -> None:
        self._guards.append(guards)

    def wrap_graph_calls(self, wrap: Callable[[GraphCall], GraphCall]) -> None:
        self._graph_call_wrappers.append(wrap)

    def share(self, part: object) -> None:
        self._shared[type(part)] = part

    def shared(self, kind: type[T]) -> T:
        return cast(T, self._shared[kind])

    def muted(self) -> contextlib.AbstractContextManager[None]:
        return self._calls.muted()

    @contextlib.contextmanager
    def muted_for_a_stop(self) -> Iterator[Frame]:
        traced_call = self._call_being_traced()  # first, since muting takes the recorder away
        with self.muted():
            yield self._python_frames.of_stack(sys._getframe(2), traced_call)  # from the frame of the `with`

    def unfinished_trace(self, graph: tf.Graph) -> Trace:
        return _trace_of(graph.name, graph, graphs.placeholders(graph))

    # For the host

    view_of = staticmethod(tensors.view_of)
    preview = staticmethod(tensors.preview)

    def scopes_of(self, frame: GraphFrame) -> Sequence[tuple[FrameScope, View]]:
        return self.frames.scopes_of(frame)

    def frames_of(self, traceback: TracebackType) -> ShadowFrame | None:
        with contained(self.host, "showing an exception"):
            for frame in reversed(self._python_frames.of_traceback(traceback)):
                if self.host.is_users(frame.f_code.co_filename):
                    return frame
        return None

    def status(self, path: str, line: int) -> BreakpointStatus:
        return self.statuses.on_new_breakpoint(path, line)

    def write_report(self, folder: Path, frame: Frame, stop: Stop) -> None:
        self.events.report_wanted.notify(folder, frame, stop)

    def on_python_hit(self, path: str, line: int) -> None:
        self.statuses.on_python_hit(path, line)

    def on_breakpoints_changed(self) -> None:
        with contained(self.host, "arming a dataset"):
            self._calls.pipelines.on_breakpoints_changed()

    def on_filters_changed(self, change: FilterChange) -> None:
        self.events.filters_changed.notify(change)
        self.on_breakpoints_changed()

    def on_watches_changed(self) -> None:
        self.events.watches_changed.notify()

    def on_breakpoint_call(self) -> bool:
        recorder = self._tracer.listener
        return bool(recorder and recorder.on_breakpoint_call())


def _trace_of(name: str, graph: tf.Graph, arguments: Sequence[tf.Tensor]) -> Trace:
    """Copy out of a graph what the engine needs of it, so that the library does not keep the graph alive."""
    layout = graphs.layout(graph, arguments)
    captures = {ref_of(outer): inner for outer, inner in layout.captures}
    results = tapes.results_of(name, graph)
    return Trace(
        source_map_of(graph),
        layout.arguments,
        layout.nodes,
        captures,
        layout.constants,
        layout.shapes,
        results,
        scalars.scalar_results(graph),
    )
