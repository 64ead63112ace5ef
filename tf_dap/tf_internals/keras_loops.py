"""The locals of Keras' `fit`, `evaluate` and `predict`. Epochs and batches count from 1, as in the progress bar."""

from __future__ import annotations

from collections.abc import Mapping
from types import FrameType

import tensorflow as tf


def is_loop(frame: FrameType) -> bool:
    """Whether a frame is that of one of the three methods, in Keras 3 or tf_keras."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(("keras.", "tf_keras.")) and frame.f_code.co_name in ("fit", "evaluate", "predict")


def name_of_step_limit(method: str) -> str:
    return "steps_per_epoch" if method == "fit" else "steps"


def is_endless(names: Mapping[str, object]) -> bool:
    """Whether a loop reads a dataset that repeats for ever, and has been given no number of steps."""
    data = names.get("x")
    if not isinstance(data, tf.data.Dataset) or names.get("steps_per_epoch") or names.get("steps"):
        return False
    return bool(data.cardinality() == tf.data.INFINITE_CARDINALITY)


def epoch_in(names: Mapping[str, object]) -> str | None:
    epoch = names.get("epoch")
    return str(epoch + 1) if isinstance(epoch, int) else None


def batch_in(names: Mapping[str, object]) -> str | None:
    """The batch, or with `steps_per_execution` a range such as "5 to 8". Older versions have only a `step`."""
    if "begin_step" in names:
        first = names["begin_step"]
        last = names.get("end_step")
    else:
        first = names.get("step")
        last = None
    if not isinstance(first, int):
        return None
    if isinstance(last, int) and last > first:
        return f"{first + 1} to {last + 1}"
    return str(first + 1)
