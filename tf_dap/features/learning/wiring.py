"""Plugs the "not learning" filter and the Model view into the runtime, with the Gradients scope and `tfd.grad`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf

from tf_dap.debugger import contained
from tf_dap.features.learning import MODEL_SAMPLE, NOT_LEARNING
from tf_dap.features.learning.call_hook import KerasLoopsHook, SamplingHook
from tf_dap.features.learning.console import ConsoleTape, GradientsScope, StopGradients
from tf_dap.features.learning.failed_trace import FailedTraces
from tf_dap.features.learning.findings import TITLE, Diagnosis
from tf_dap.features.learning.monitor import Monitor
from tf_dap.hosts.host import Host
from tf_dap.runtime_api import RuntimeApi
from tf_dap.source_map.backward import BackwardPass
from tf_dap.source_map.filters import FilterChange
from tf_dap.stops.frame_additions import FrameScope, Text
from tf_dap.stops.graph_frame import GraphFrame
from tf_dap.stops.observer import CallObserver
from tf_dap.stops.stop import Stop
from tf_dap.tf_internals import backprop
from tf_dap.tracing.source_maps import source_map_of
from tf_dap.tracing.variable_log import VariableLog
from tf_dap.util.json_types import Json
from tf_dap.values.views import View

_EAGER_TRAINING = 'A gradient is being computed eagerly. The "not learning" filter checks only graphs that train.'
_NOTHING_CHECKED = 'The "not learning" filter checked nothing: it found no graph that trains a variable.'


def plug_in(runtime: RuntimeApi) -> None:
    monitor = _monitor_training(runtime)
    _follow_keras_loops(runtime, monitor)
    _explain_failed_traces(runtime, monitor)
    _show_gradients(runtime)


def _monitor_training(runtime: RuntimeApi) -> Monitor:
    host = runtime.host
    monitor = Monitor(runtime.variables, runtime.constructions, host.reported, functools.partial(_send_sample, host))

    def on_filters_changed(change: FilterChange) -> None:
        monitor.switch(change.now.is_on(NOT_LEARNING.name))

    def on_backward_pass(graph: tf.Graph, backward: BackwardPass) -> None:
        monitor.on_pass(source_map_of(graph), backward)

    def on_eager_gradient() -> None:
        if host.breakpoints().filters.is_on(NOT_LEARNING.name) and not host.is_evaluating():
            host.alert(_EAGER_TRAINING)

    def at_exit() -> None:
        if not host.filters.is_on(NOT_LEARNING.name):
            return
        if not monitor.has_checked_anything():
            host.alert(_NOTHING_CHECKED)
        while monitor.pending:
            pending = monitor.pending.pop(0)
            place = (pending.line.path, pending.line.line) if pending.line else ("", 0)
            host.tell_of_missed_stop(Stop.for_finding(TITLE, pending.text, {}), *place)

    runtime.add_call_hook(SamplingHook(monitor))
    runtime.events.filters_changed.add(on_filters_changed)
    runtime.events.watches_changed.add(monitor.sample_soon)
    runtime.events.backward_pass_traced.add(on_backward_pass)
    runtime.events.exiting.add(at_exit)
    backprop.before_eager_gradients(on_eager_gradient)
    return monitor


def _follow_keras_loops(runtime: RuntimeApi, monitor: Monitor) -> None:
    host = runtime.host

    def report(diagnosis: Diagnosis) -> None:
        with runtime.muted_for_a_stop() as innermost:
            CallObserver(host, lambda: innermost, host.is_evaluating()).report(diagnosis.as_finding())

    def contained_call(handler: Callable[[], None]) -> None:
        with contained(host, "following a loop of Keras'"):
            handler()

    hook = KerasLoopsHook(host, monitor, report)
    runtime.add_call_hook(hook)
    runtime.events.keras_loop_begun.add(functools.partial(contained_call, hook.on_loop_begun))
    runtime.events.fit_ending.add(functools.partial(contained_call, hook.on_fit_ending))


def _send_sample(host: Host, sample: Json) -> None:
    client = host.dap_client
    if client and client.is_attached():
        client.send_event(MODEL_SAMPLE, sample)


def _explain_failed_traces(runtime: RuntimeApi, monitor: Monitor) -> None:
    failed_traces = FailedTraces(monitor, runtime.library, runtime.unfinished_trace)
    runtime.events.backward_pass_traced.add(failed_traces.on_pass)
    runtime.events.trace_failed.add(failed_traces.on_failure)
    runtime.events.trace_ended.add(failed_traces.end_trace)


def _show_gradients(runtime: RuntimeApi) -> None:
    frames = runtime.frames
    scope_of = functools.partial(_gradients_scope, runtime.variables)
    frames.add_scope(FrameScope("Gradients", scope_of, rank=10, is_expensive=True, expression="tf_dap.tfd"))
    helpers_for = functools.partial(_GradientHelpers, runtime.variables)
    frames.add_console_helper("grad", helpers_for, rank=20)
    frames.add_console_helper("health", helpers_for, rank=20)
    frames.console_tape = functools.partial(ConsoleTape, runtime.variables)


def _gradients_scope(variables: VariableLog, frame: GraphFrame) -> View | None:
    gradients = StopGradients(frame, variables)
    return GradientsScope(gradients) if gradients.passes else None


class _GradientHelpers:
    """This feature's part of `tfd`."""

    def __init__(self, variables: VariableLog, frame: GraphFrame) -> None:
        self._variables = variables
        self._frame = frame

    def grad(self, value: object, of: object = None) -> object:
        """The gradient that this step gives a tensor or a variable. `of` is a loss, or the name that one will have."""
        return StopGradients(self._frame, self._variables).grad(value, of)

    def health(self) -> Text:
        """A row for each layer of this training step."""
        return Text(StopGradients(self._frame, self._variables).health())
