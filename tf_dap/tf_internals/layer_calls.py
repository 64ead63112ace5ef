"""What Keras 3 and tf_keras keep beside a layer's arguments: masks, the `training` flag and the dtype to cast to."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import tensorflow as tf

_MASK = "_keras_mask"
_KERAS_CALL, _KERAS_CAST = "current_call_ctx", "autocast_scope"
_GENERATORS = ("keras.src.random.seed_generator", "tensorflow.python.ops.stateful_random_ops")

BOOKKEEPING = frozenset(
    {"_called", "_obj_reference_counts_dict", "_saved_model_inputs_spec", "_saved_model_args_spec", "_parent_path"}
)
"""Attributes that calling a layer sets, and that no result depends on."""


def mask_of(tensor: object) -> object:
    return vars(tensor).get(_MASK)


def with_mask(tensor: tf.Tensor, mask: object) -> tf.Tensor:
    """The tensor with this mask, or with none. The program may hold the one that is given, so that stays as it is."""
    if mask is None and mask_of(tensor) is None:
        return tensor
    copy: tf.Tensor = tf.raw_ops.Identity(input=tensor)
    setattr(copy, _MASK, mask)
    return copy


def is_drawing(frame: FrameType) -> bool:
    """Whether a frame is advancing a Keras seed or a `tf.random.Generator`."""
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    return module in _GENERATORS and not function.startswith(("reset", "from_", "__init__", "_create"))


def current() -> dict[str, object]:
    """The calling thread's innermost layer call, as plain values that `entered` takes. Empty outside of any."""
    found: dict[str, object] = {}
    if keras := _module("keras.src.backend.common.global_state"):
        if call := keras.get_global_attribute(_KERAS_CALL):
            found["arguments"] = {name: value for name, value in vars(call).items() if name != "entry_layer"}
        if scope := keras.get_global_attribute(_KERAS_CAST):
            found |= {"scope": type(scope), "dtype": scope.dtype}
    if (utilities := _module("tf_keras.src.engine.base_layer_utils")) and (call := utilities.call_context()).in_call:
        arguments = call._state.get("call_context_args", {"training": call._state.get("training")})
        casting = _module("tf_keras.src.mixed_precision.autocast_variable")._autocast_dtype
        found |= {"tf_keras arguments": dict(arguments), "tf_keras dtype": getattr(casting, "dtype", None)}
    return found


@contextlib.contextmanager
def entered(recorded: Mapping[str, Any]) -> Iterator[None]:
    """Meanwhile, the thread is in the layer call that `current` described, whichever it is really in."""
    with contextlib.ExitStack() as stack:
        if keras := _module("keras.src.backend.common.global_state"):
            call = scope = None
            if "arguments" in recorded:
                call = _module("keras.src.layers.layer").CallContext(entry_layer=object())
                vars(call).update({"training": None, **recorded["arguments"]})
            if "dtype" in recorded:
                scope = recorded["scope"](recorded["dtype"])
            for name, value in ((_KERAS_CALL, call), (_KERAS_CAST, scope)):
                stack.callback(keras.set_global_attribute, name, keras.get_global_attribute(name))
                keras.set_global_attribute(name, value)
        if (arguments := recorded.get("tf_keras arguments")) is not None:
            call = _module("tf_keras.src.engine.base_layer_utils").call_context()
            has_only_training = "training" in inspect.signature(call.enter).parameters
            stack.enter_context(
                call.enter(None, None, False, arguments["training"] if has_only_training else arguments)
            )
            casting = _module("tf_keras.src.mixed_precision.autocast_variable")
            stack.enter_context(casting.enable_auto_cast_variables(recorded["tf_keras dtype"]))
        yield


def _module(name: str) -> Any:
    """None unless the program has imported it."""
    return sys.modules.get(name)
