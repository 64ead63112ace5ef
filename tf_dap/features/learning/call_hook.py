"""Gives the calls of a training step their `Sampler`, and follows Keras' `fit`, `evaluate` and `predict`."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Hashable

import numpy as np

from tf_dap.call_hooks import CallHook, StartingCall
from tf_dap.features.learning import NOT_LEARNING, evaluation, keras_loop
from tf_dap.features.learning.evaluation import FirstBatchWatcher
from tf_dap.features.learning.findings import Diagnosis
from tf_dap.features.learning.judge import Judge
from tf_dap.features.learning.keras_loop import Fit
from tf_dap.features.learning.monitor import Monitor, training_key
from tf_dap.features.learning.sampler import Sampler
from tf_dap.stops import python_stops
from tf_dap.stops.debugger import SteppingDebugger
from tf_dap.tf_internals import keras_loops
from tf_dap.tracing.surroundings import locals_of

_NAMES_OF_DATA = {"evaluate": "test", "predict": "new"}


class SamplingHook(CallHook):
    """Counts each call of a function that trains, while the "not learning" filter or the Model view is on."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def follows(self, call: StartingCall) -> bool:
        return not call.is_from_pipeline and self._monitor.follows(call.function, call.armed)

    def watcher_for(self, call: StartingCall) -> Sampler | None:
        return Sampler.of(self._monitor, call.function, call.observer)


class _Awaited(threading.local):
    """The judge whose model a thread is about to evaluate, and what to call the data, such as "validation"."""

    judge: Judge | None = None
    name_of_data = ""


class KerasLoopsHook(CallHook):
    """Tells the monitor of each fit, and compares the first batch of the other loops with the training data."""

    def __init__(self, debugger: SteppingDebugger, monitor: Monitor, report: Callable[[Diagnosis], None]) -> None:
        """`report` stops for a diagnosis between graph calls."""
        self._debugger = debugger
        self._monitor = monitor
        self._report = report
        self._awaited = _Awaited()
        self._loop_counts: collections.Counter[Hashable] = collections.Counter()  # by model and calling line

    def on_loop_begun(self) -> None:
        self._awaited.judge = None
        loops = keras_loop.running_loops() if self._is_on() else []
        if not loops:
            return
        loop = loops[0]
        method = loop.f_code.co_name
        if method == "fit":
            self._monitor.begin_fit(Fit.of(loop))
            return
        names = locals_of(loop)
        judge = self._monitor.judge_of(names["self"])
        model_number = judge.model_number if judge else 0
        caller = python_stops.users_frame(self._debugger, loop)
        key = (model_number, caller.f_code.co_filename, caller.f_lineno)
        self._loop_counts[key] += 1
        if self._loop_counts[key].bit_count() > 1:  # an agent predicts at every move, so look ever more rarely
            return
        if method == "predict" and keras_loops.is_reshuffled(names.get("x")):
            self._report(evaluation.RESHUFFLED._replace(model=model_number))
        is_called_by_fit = len(loops) > 1 and caller is python_stops.users_frame(self._debugger, loops[1])
        self._awaited.judge = judge
        self._awaited.name_of_data = "validation" if is_called_by_fit else _NAMES_OF_DATA[method]

    def on_fit_ending(self) -> None:
        with np.errstate(all="ignore"):  # the program may have asked NumPy to raise
            found = self._monitor.end_fit()
        for diagnosis in found:
            self._report(diagnosis)

    def follows(self, call: StartingCall) -> bool:
        if call.is_from_pipeline or not call.armed.filters.is_on(NOT_LEARNING.name):
            return False
        return training_key(call.function) is None and evaluation.calls_layers(call.function)

    def watcher_for(self, call: StartingCall) -> FirstBatchWatcher | None:
        judge = self._awaited.judge
        self._awaited.judge = None
        if not judge:
            return None
        return FirstBatchWatcher(judge.evidence, judge.model_number, call.observer, self._awaited.name_of_data)

    def _is_on(self) -> bool:
        return self._debugger.breakpoints().filters.is_on(NOT_LEARNING.name)
