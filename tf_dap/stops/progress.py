"""Tells how far Keras has got in its `fit`, `evaluate` or `predict`."""

from __future__ import annotations

import sys
from types import FrameType

from tf_dap.stops.shadow import ShadowFrame, frames_from
from tf_dap.tf_internals import keras_loops
from tf_dap.tracing.surroundings import locals_of

_PHASES = {"fit": "training", "evaluate": "evaluating", "predict": "predicting"}


def of_this_thread() -> dict[str, str]:
    """The epoch and the batch, in that order. It is empty outside of Keras' loops."""
    return _epoch_and_batch(loops_under(sys._getframe()))


def graph_rows(frame: ShadowFrame) -> dict[str, str]:
    """The phase, the epoch and the batch for the Graph scope, and a warning if the loop will never end."""
    loops = loops_under(frame.python_caller())
    if not loops:
        return {}
    innermost, *outer = (loop.f_code.co_name for loop in loops)
    is_validating = innermost == "evaluate" and "fit" in outer
    rows = {"phase": "validating" if is_validating else _PHASES[innermost], **_epoch_and_batch(loops)}
    if keras_loops.is_endless(locals_of(loops[0])):
        limit = "validation_steps" if is_validating else keras_loops.name_of_step_limit(innermost)
        rows["dataset"] = f"has no end, so this never ends. Give {limit}, or take out repeat()"
    return rows


def loops_under(innermost: FrameType | ShadowFrame | None) -> list[FrameType]:
    """The frames of Keras' running loops, innermost first."""
    return [frame for frame in frames_from(innermost) if isinstance(frame, FrameType) and keras_loops.is_loop(frame)]


def _epoch_and_batch(loops: list[FrameType]) -> dict[str, str]:
    """While `fit` validates, the batch is that of the inner `evaluate`."""
    epoch = None
    batch = None
    for loop in loops:
        names = locals_of(loop)
        epoch = epoch or keras_loops.epoch_in(names)
        batch = batch or keras_loops.batch_in(names)
    progress = {}
    if epoch:
        progress["epoch"] = epoch
    if batch:
        progress["batch"] = batch
    return progress
