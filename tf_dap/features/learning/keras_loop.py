"""The running `fit`, `evaluate` or `predict` of each thread, as far as the filter needs to know it."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from tf_dap.stops import progress
from tf_dap.tf_internals import keras_loops
from tf_dap.tracing.surroundings import locals_of

_LAST_CALLS = 8  # of a fit, which are all sampled, so that its result can be judged
_MOST_CLASSES = 4096
LEAST_STEPS = 50
"""A shorter fit only shows that the code runs."""


@dataclass(eq=False)
class Fit:
    """One call of `fit`."""

    model: weakref.ref[Any]
    steps_per_epoch: int | None
    epochs: int
    steps_per_call: int
    classes: frozenset[float] | None  # in the labels, if those are an array of classes
    has_callbacks: bool  # of the user's choice
    steps: int = 0  # so far, counting the one that is running

    @classmethod
    def of(cls, frame: FrameType) -> Fit:
        names = locals_of(frame)
        model = names["self"]
        steps_per_epoch, epochs = keras_loops.planned_steps(names)
        steps_per_call = keras_loops.steps_per_call(model)
        classes = _classes_in(names.get("y"))
        return cls(
            weakref.ref(model), steps_per_epoch, epochs, steps_per_call, classes, keras_loops.has_callbacks(names)
        )

    @property
    def planned_steps(self) -> int | None:
        return self.steps_per_epoch and self.steps_per_epoch * self.epochs

    @property
    def may_yet_raise_rate(self) -> bool:
        """A warm-up by callback keeps one rate for a whole epoch, so two epochs may not show that it rises."""
        is_early = self.steps <= 2 * (self.steps_per_epoch or 0)
        return self.has_callbacks and is_early and not self.is_in_last_step

    def count_call(self) -> None:
        steps = self.steps_per_call
        if self.steps_per_epoch:  # an epoch's last call may take fewer
            steps = min(steps, self.steps_per_epoch - self.steps % self.steps_per_epoch)
        self.steps += steps

    @property
    def is_in_last_calls(self) -> bool:
        planned = self.planned_steps
        if not planned or planned < LEAST_STEPS:
            return False
        return 0 <= planned - self.steps < _LAST_CALLS * self.steps_per_call

    @property
    def is_in_last_step(self) -> bool:
        return self.steps == self.planned_steps


def _classes_in(labels: object) -> frozenset[float] | None:
    """The classes in an array of class numbers or of one-hot rows."""
    if not isinstance(labels, np.ndarray) or labels.dtype.kind not in "biuf" or labels.ndim not in (1, 2):
        return None
    if labels.ndim == 2 and labels.shape[1] > 1:
        return frozenset(map(float, np.flatnonzero(labels.any(0))))
    found = np.unique(labels)
    return frozenset(map(float, found)) if found.size <= _MOST_CLASSES else None


def running_loops() -> list[FrameType]:
    """The frames of this thread's `fit`, `evaluate` and `predict`, innermost first."""
    return progress.loops_under(sys._getframe())


def is_in_fit() -> bool:
    return any(loop.f_code.co_name == "fit" for loop in running_loops())
