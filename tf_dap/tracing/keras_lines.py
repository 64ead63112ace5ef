"""Gives a Keras layer the line that constructed it, if no line of the user's calls the layer.

The same goes for a loss, a metric and an optimizer. Such a line owns the part's ops, and stops once the part has run.
What `compile` has made from a name belongs to the `compile` line, which stops once in each step, with the total loss.

A layer that a library has put inside another, as each layer of a loaded model, shares the outer layer's line and has no
stop of its own. A function breakpoint can stop after any layer, by its name.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tf_dap.source_map.events import Call, Event, KerasPart, Kind, PartRole, UserFunction
from tf_dap.tf_internals import graphs, keras_parts
from tf_dap.tf_internals.keras_parts import FAILED, Callee, EndOfCall
from tf_dap.tracing import layers, part_names
from tf_dap.tracing.code_index import CodeIndex
from tf_dap.tracing.constructions import Construction, ConstructionLog
from tf_dap.tracing.recorder import Recorder
from tf_dap.tracing.surroundings import frames_between, label_of, locals_of

_ROLES = {
    Callee.LAYER: PartRole.LAYER,
    Callee.TOTAL_LOSS: PartRole.LOSS,
    Callee.LOSS: PartRole.LOSS,
    Callee.ALL_METRICS: PartRole.METRIC,
    Callee.METRIC: PartRole.METRIC,
    Callee.OPTIMIZER: PartRole.OPTIMIZER,
}


class _OwnLine(NamedTuple):
    """The line that a part's ops belong to, and whether the line stops once the part has run."""

    made: Construction
    stops: bool


@dataclass(eq=False)
class _PartCall:
    """One running call of a part."""

    callee: Callee
    part: object  # the model, for its total loss and for all its metrics
    arguments: dict[str, object]
    first_op: int
    line: _OwnLine | None = None  # None if its ops stay with the line that was running
    opened: Event | None = None  # with which that line was opened
    users_call: Call | None = None  # the innermost function of the user's or Functional API line, when it began
    is_user_built_model: bool = False  # it is a Sequential or Functional model that the user has put together
    latest_stop: tuple[Construction, Event] | None = None  # after one of the layers that it has called


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[_PartCall] = []  # outermost first


class KerasLines:
    """Writes the events of the constructions' lines when a trace runs the parts."""

    def __init__(
        self,
        code_index: CodeIndex,
        log: ConstructionLog,
        recorder: Callable[[], Recorder | None],
        contained: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`recorder` gives this thread's recorder, if any. `contained` keeps an error of ours from the program."""
        self._code_index = code_index
        self._log = log
        self._recorder = recorder
        self._contained = contained
        self._thread = _ThreadState()

    def begin_call(self, callee: Callee, part: object, arguments: dict[str, object]) -> EndOfCall:
        """Keras is about to run a part. The function that this gives takes the result."""
        recorder = self._recorder()
        graph = graphs.graph_being_built()
        if recorder is None or graph is None:
            return _ignore
        with self._contained(), contextlib.ExitStack() as cleanup:
            if part_names.is_symbolic(arguments):
                return _ignore
            running = _PartCall(callee, part, arguments, graphs.op_count(graph))
            if not self._thread.calls:
                _note_batch(recorder)
            self._open(recorder, running)
            if running.opened:
                cleanup.callback(recorder.open_lines.close, running.opened)
            self._thread.calls.append(running)
            cleanup.callback(self._thread.calls.remove, running)
            if callee is Callee.ALL_METRICS:
                cleanup.enter_context(keras_parts.reporting_metrics(part, self.begin_call))
            return functools.partial(self._end_call, recorder, running, cleanup.pop_all())
        return _ignore

    # Whose line it is

    def _caller_of(self, running: _PartCall) -> _PartCall | None:
        """The part that has called this one, unless a line of the user's is in between."""
        calls = self._thread.calls
        return calls[-1] if calls and calls[-1].users_call is running.users_call else None

    def _innermost_user_call(self, recorder: Recorder) -> Call | None:
        """The innermost running function of the user's, or Functional API line."""
        top = recorder.top
        while True:
            if wiring := recorder.open_lines.wiring_above(top):
                return wiring
            if top is None or self._code_index.is_users(top.call.function.code):
                return top.call if top else None
            top = top.caller

    def _line_of_layer(self, running: _PartCall, caller: _PartCall | None) -> _OwnLine | None:
        """The line of a layer or a model. With None, its ops stay with the line that is running, if there is one."""
        made = self._log.parts.get(running.part)
        if made is None or running.is_user_built_model:  # each layer in such a model has a line instead
            return None
        if caller is None and running.users_call:  # as in `self.dense(x)`, or on a Functional API line
            return None
        if caller is None:  # the model that `fit` calls. It has a line if it was loaded, or comes from a library.
            return None if self._user_wrote_call_method(running.part) else _OwnLine(made, stops=True)
        if caller.is_user_built_model:  # an item of a Sequential
            return _OwnLine(made, stops=True)
        if made.is_direct and not made.is_on_line_of(
            self._log.parts.get(caller.part)
        ):  # the cell that an RNN was given
            return _OwnLine(made, stops=True)
        return caller.line._replace(stops=False) if caller.line else None  # a layer inside a library's layer

    def _user_wrote_call_method(self, model: object) -> bool:
        code = getattr(getattr(model, "call", None), "__code__", None)
        return code is not None and self._code_index.is_users(code)

    def _line_of_setting(self, running: _PartCall, caller: _PartCall | None) -> _OwnLine | None:
        """The line of a loss, a metric or an optimizer. Only the total loss stops on the `compile` line."""
        compile_line = self._log.compiles.get(running.part)  # a model and an optimizer have their own
        if compile_line is None and caller and caller.line:
            compile_line = caller.line.made
        if running.callee is Callee.TOTAL_LOSS:
            return _OwnLine(compile_line, stops=True) if compile_line else None
        if caller is None and running.users_call:  # as in `loss_fn(y, logits)`
            return None
        made = None if running.callee is Callee.ALL_METRICS else self._log.parts.get(running.part)
        if made:
            return _OwnLine(made, stops=not made.is_on_line_of(compile_line))
        if caller and caller.line:  # `loss="mse"`, which is part of the total loss
            return None
        return _OwnLine(compile_line, stops=False) if compile_line else None  # `optimizer="adam"`

    # Events

    def _open(self, recorder: Recorder, running: _PartCall) -> None:
        running.users_call = self._innermost_user_call(recorder)
        if not _can_stop(recorder):
            return
        constructed = self._log.parts.get(running.part)
        if constructed and constructed.is_direct:
            running.is_user_built_model = keras_parts.is_sequential_or_functional(running.part)
        find_line = self._line_of_layer if running.callee is Callee.LAYER else self._line_of_setting
        running.line = find_line(running, self._caller_of(running))
        if running.line:
            made = running.line.made
            call = _new_call(recorder, running, made.source.function, made.globals)
            names = made.values() | part_names.before(running.callee, running.part, running.arguments)
            running.opened = recorder.write_model_line(Kind.POSITION, call, made.statement, names)

    def _end_call(self, recorder: Recorder, running: _PartCall, cleanup: contextlib.ExitStack, result: object) -> None:
        with self._contained():
            cleanup.close()
            if running.opened:
                self._write_end_of_line(recorder, running, result)
            if result is FAILED:
                return
            if running.callee is not Callee.LAYER:
                layers.note_setting(running.callee, running.part, running.arguments, result)
                return
            layers.note_call(running.part, running.first_op, running.arguments.get("inputs"), result)
            if not running.opened and _can_stop(recorder):
                self._write_end_on_callers_line(recorder, running, result)

    def _write_end_of_line(self, recorder: Recorder, running: _PartCall, result: object) -> None:
        assert running.line and running.opened
        made = running.line.made
        call = running.opened.call
        if result is FAILED:  # which the program may catch
            recorder.write_model_line(Kind.GAP, call, made.statement, {})
            return
        names = made.values() | part_names.after(running.callee, running.part, running.arguments, result)
        if not running.line.stops:
            recorder.write_model_line(Kind.PART_END, call, made.statement, names)
            return
        stop = recorder.write_model_line(Kind.LINE, call, made.statement, names)
        recorder.write_model_line(Kind.GAP, call, made.statement, {})
        caller = self._caller_of(running)
        if stop and caller:
            _keep_only_last_stop(caller, made, stop)

    def _write_end_on_callers_line(self, recorder: Recorder, running: _PartCall, result: object) -> None:
        """For a layer with no line of its own: let a function breakpoint stop on the line that is calling it."""
        if line := recorder.open_lines.innermost(recorder.top):
            calling, statement = line
            call = _new_call(recorder, running, calling.function, calling.globals)
            names = part_names.after(running.callee, running.part, running.arguments, result)
            recorder.write_model_line(Kind.PART_END, call, statement, names)


def _ignore(result: object) -> None:
    pass


def _note_batch(recorder: Recorder) -> None:
    """Give the recorder the data of the step that Keras is tracing, or None outside of such a step."""
    step = next(filter(keras_parts.is_step, frames_between(sys._getframe(), None)), None)
    data = locals_of(step).get("data") if step else None
    recorder.batch = recorder.snapshots_of({"batch": data})["batch"]


def _can_stop(recorder: Recorder) -> bool:
    """False in a layer's `build`, or under `tf.vectorized_map`."""
    top = recorder.top
    return top is None or not (top.is_python_only or top.unsupported_reason)


def _new_call(recorder: Recorder, running: _PartCall, function: UserFunction, module: dict[str, Any]) -> Call:
    part = KerasPart(_ROLES[running.callee], part_names.name_of(running.callee, running.part))
    call = recorder.new_model_call(function, module, part)
    if running.callee is Callee.LAYER:
        call.layer = label_of(running.part)
    return call


def _keep_only_last_stop(model: _PartCall, made: Construction, stop: Event) -> None:
    """Stop once for a run of layers that a library made on one line, as in `Model(base.input, head(base.output))`."""
    if model.latest_stop and not made.is_direct:
        earlier_made, earlier_stop = model.latest_stop
        if made.is_on_line_of(earlier_made) and not earlier_made.is_direct:
            earlier_stop.kind = Kind.PART_END
    model.latest_stop = (made, stop)
