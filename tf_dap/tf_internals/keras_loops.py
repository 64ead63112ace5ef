"""The start, the end and the locals of Keras' `fit`, `evaluate` and `predict`.

Epochs and batches count from 1, as in the progress bar.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any

import tensorflow as tf

from tf_dap.tf_internals import keras_parts

CALLBACK_MODULES = ("keras.src.callbacks.callback_list", "keras.src.callbacks", "tf_keras.src.callbacks")


def hook(module: ModuleType, loop_begun: Callable[[], None], fit_ending: Callable[[], None]) -> None:
    """Hook one of the `CALLBACK_MODULES`. Both functions are called from within the loop's own frame."""
    callbacks = vars(module).get("CallbackList")
    if callbacks is None or callbacks.__module__ != module.__name__:
        return
    for name in ("on_train_begin", "on_test_begin", "on_predict_begin"):
        keras_parts.call_after(callbacks, name, lambda *_: loop_begun())
    keras_parts.call_after(callbacks, "on_train_end", lambda *_: fit_ending())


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


def planned_steps(names: Mapping[str, Any]) -> tuple[int | None, int]:
    """For `fit`: the steps of an epoch, unless the data does not tell, and the number of epochs."""
    params = getattr(names.get("callbacks"), "params", None) or {}
    return params.get("steps"), (params.get("epochs") or 1) - (names.get("initial_epoch") or 0)


def has_callbacks(names: Mapping[str, Any]) -> bool:
    """Whether a loop has a callback beside the two that Keras adds."""
    callbacks = getattr(names.get("callbacks"), "callbacks", ())
    return any(type(each).__name__ not in ("History", "ProgbarLogger") for each in callbacks)


def steps_per_call(model: Any) -> int:
    return int(getattr(model, "steps_per_execution", None) or 1)


def is_reshuffled(data: Any) -> bool:
    """Whether a dataset, or one of Keras' own iterators, gives all its examples in a new order in each pass."""
    if not isinstance(data, tf.data.Dataset):
        return getattr(data, "shuffle", None) is True
    kind = type(data).__name__
    if "Cache" in kind or "Take" in kind:  # the first fixes the order, and the second asks for any few
        return False
    if "Shuffle" in kind:
        return getattr(data, "_reshuffle_each_iteration", None) is not False
    return any(map(is_reshuffled, data._inputs()))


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
