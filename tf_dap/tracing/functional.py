"""Lets a line of Keras' Functional API, such as `h = Dense(8)(x)`, stop when its layer runs.

Python runs such a line once, with KerasTensors, to *wire* the layer into a model. The layer's ops are made later, each
time that the model is traced. So the line is remembered as a `Wiring`, and its events are written during those traces.
The line stops after its layer has run, so that the name it assigns has a value.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType

import tensorflow as tf

from tf_dap.source_map.events import Call, Event, Kind
from tf_dap.tracing.code_index import COMPREHENSIONS, CodeIndex, FunctionSource
from tf_dap.tracing.recorder import Recorder
from tf_dap.tracing.surroundings import frames_between, locals_of
from tf_dap.tracing.wiring import Wiring, reads_keras_tensors


@dataclass
class _ModelCall:
    """One running call of a Functional model."""

    tensors: dict[int, object] = field(default_factory=dict)  # computed so far, by the id of their KerasTensor
    calls: dict[tuple[FunctionSource, int], Call] = field(default_factory=dict)  # for each frame that wired layers
    pending: Wiring | None = None  # of the layer that is being traced
    opened: Event | None = None  # with which that layer's line was opened


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.model_calls: list[_ModelCall] = []  # outermost first


class FunctionalLines:
    """Remembers the line that wired each layer, and writes the line's events when a model runs that layer.

    This is the `keras_graphs.Listener` of the process. A *node* is Keras' object for one use of a layer in a model.
    """

    def __init__(
        self,
        code_index: CodeIndex,
        recorder: Callable[[], Recorder | None],
        contained: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`recorder` gives this thread's recorder, if any. `contained` keeps an error of ours from the program."""
        self._code_index = code_index
        self._recorder = recorder
        self._contained = contained
        self._wirings: weakref.WeakKeyDictionary[object, Wiring] = weakref.WeakKeyDictionary()  # by node
        self._latest_node: weakref.ref[object] | None = None
        self._latest_callers: list[Wiring] = []  # the lines that led to the wiring of that node
        self._thread = _ThreadState()

    # While the model is built

    def wired(self, node: object, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        """A layer has been called with KerasTensors."""
        with self._contained():
            frame = self._frame_that_wired(inputs)
            if frame is None:
                return
            wiring = Wiring.at(frame, self._code_index.function_source(frame.f_code), outputs)
            self._mark_previous_layer_of_line(wiring)
            callers = list(self._calling_lines(frame))
            new_callers = [caller for caller in reversed(callers) if not self._led_to_latest_node(caller)]
            self._wirings[node] = dataclasses.replace(wiring, callers=tuple(new_callers))
            self._latest_node = weakref.ref(node)
            self._latest_callers = callers

    def _frame_that_wired(self, inputs: Sequence[object]) -> FrameType | None:
        """The user's frame that passed these inputs. None if Keras wired them itself, as Sequential does."""
        callee = None
        for frame in frames_between(sys._getframe(), None):
            if self._code_index.is_users(frame.f_code):
                if callee is None or self._code_index.is_generated(frame.f_code):
                    return None
                return frame if _was_given_any(callee, inputs) else None
            if frame.f_code.co_name == "__init__":  # a library's constructor is wiring layers
                return None
            callee = frame
        return None

    def _mark_previous_layer_of_line(self, wiring: Wiring) -> None:
        """If the same line wired the previous layer too, as in `Dense(8)(Flatten()(x))`, do not stop after that one."""
        if self._latest_node is None:
            return
        node = self._latest_node()
        if node is None:
            return
        previous = self._wirings.get(node)
        if previous and wiring.continues(previous):
            self._wirings[node] = dataclasses.replace(previous, is_last=False)

    def _calling_lines(self, helper: FrameType) -> Iterator[Wiring]:
        """The user's lines that have handed KerasTensors down to a helper function, innermost first."""
        for frame in frames_between(helper.f_back, None):
            code = frame.f_code
            if not self._code_index.is_users(code) or self._code_index.is_generated(code):
                continue
            if code.co_name in COMPREHENSIONS:
                continue
            source = self._code_index.function_source(code)
            if not reads_keras_tensors(frame, source):
                return
            yield Wiring.at(frame, source)

    def _led_to_latest_node(self, caller: Wiring) -> bool:
        return any(caller.is_same_helper_call(earlier) for earlier in self._latest_callers)

    # While the model is traced

    @contextlib.contextmanager
    def model_running(self) -> Iterator[dict[int, object]]:
        """Surround a call of a model. The caller adds the model's outputs to the dict that this yields."""
        model_call = _ModelCall()
        self._thread.model_calls.append(model_call)
        try:
            yield model_call.tensors
            self._end_pending_layer(model_call)
        finally:
            self._close_line(model_call)
            self._thread.model_calls.pop()

    def node_starting(self, node: object, tensors: Callable[[], Mapping[int, object]]) -> None:
        """A model is about to run a layer, so the previous layer has ended. `tensors` gives the results so far."""
        if not self._thread.model_calls or not self._recorder():
            return
        model_call = self._thread.model_calls[-1]
        model_call.tensors.update(tensors())
        self._end_pending_layer(model_call)
        wiring = self._wirings.get(node)
        model_call.pending = wiring
        if wiring:
            for caller in wiring.callers:
                self._write_event(Kind.LINE, model_call, caller)
            model_call.opened = self._write_event(Kind.POSITION, model_call, wiring)

    def _end_pending_layer(self, model_call: _ModelCall) -> None:
        wiring = model_call.pending
        if wiring is None:
            return
        model_call.pending = None
        self._close_line(model_call)
        if wiring.is_last:
            self._write_event(Kind.LINE, model_call, wiring)
        self._write_event(Kind.GAP, model_call, wiring)

    def _close_line(self, model_call: _ModelCall) -> None:
        recorder = self._recorder()
        if recorder and model_call.opened:
            recorder.open_lines.close(model_call.opened)
        model_call.opened = None

    def _write_event(self, kind: Kind, model_call: _ModelCall, wiring: Wiring) -> Event | None:
        recorder = self._recorder()
        if recorder is None:
            return None
        with self._contained():
            key = (wiring.source, wiring.frame_id)
            if key not in model_call.calls:
                model_call.calls[key] = recorder.new_model_call(wiring.source.function, wiring.globals)
            values = {} if kind is Kind.GAP else wiring.values(model_call.tensors)
            return recorder.write_model_line(kind, model_call.calls[key], wiring.statement, values)
        return None


def _was_given_any(frame: FrameType, inputs: Sequence[object]) -> bool:
    """Whether a frame's parameters hold one of these inputs. Those of `MobileNet()`, which makes its own, do not."""
    parameters = inspect.getargs(frame.f_code)
    bound = locals_of(frame)
    values = [bound.get(name) for name in (*parameters.args, parameters.varargs, parameters.varkw) if name]
    held_ids = {id(value) for value in tf.nest.flatten(values)}
    return any(id(each) in held_ids for each in inputs)
