"""What Keras 3 and tf_keras keep beside a layer's arguments: masks, the `training` flag and the dtype to cast to."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

_MASK = "_keras_mask"
# Keras 3 keeps the running call and its dtype under these names, in a thread-local state.
_KERAS_3_CALL = "current_call_ctx"
_KERAS_3_AUTOCAST = "autocast_scope"
_KERAS_2 = ("tf_keras", "keras")  # the second in TensorFlow 2.15
_LAYER_MODULES = ("keras.src.layers.layer", *(f"{package}.src.engine.base_layer" for package in _KERAS_2))

BOOKKEEPING = frozenset(
    {"_called", "_obj_reference_counts_dict", "_saved_model_inputs_spec", "_saved_model_args_spec", "_parent_path"}
    | {"_tracker", "_call_result"}
)
"""Attributes that building or calling a layer changes, and that no result depends on."""


def mask_of(tensor: object) -> object:
    return vars(tensor).get(_MASK)


def with_mask(tensor: tf.Tensor, mask: object) -> tf.Tensor:
    """An equal tensor with this mask, which may be None. The program may hold the given tensor, so that stays as is."""
    if mask is None and mask_of(tensor) is None:
        return tensor
    copy: tf.Tensor = tf.raw_ops.Identity(input=tensor)
    setattr(copy, _MASK, mask)
    return copy


def layer_classes() -> list[type]:
    """The base class of the layers of each Keras that the program has imported."""
    classes = []
    for name in _LAYER_MODULES:
        if layer_class := getattr(_module(name), "Layer", None):
            classes.append(layer_class)
    return classes


def keras_3_state() -> Any:
    """The module with Keras 3's thread-local settings, or None unless the program has imported Keras 3."""
    return _module("keras.src.backend.common.global_state")


def current() -> dict[str, object]:
    """The calling thread's innermost layer call, as plain values that `entered` takes. Empty outside of any call."""
    recorded = _current_in_keras_3()
    for package in _KERAS_2:
        recorded |= _current_in_keras_2(package)
    return recorded


def _current_in_keras_3() -> dict[str, object]:
    state = keras_3_state()
    if not state:
        return {}
    recorded: dict[str, object] = {}
    if call := state.get_global_attribute(_KERAS_3_CALL):
        recorded["arguments"] = {name: value for name, value in vars(call).items() if name != "entry_layer"}
    if scope := state.get_global_attribute(_KERAS_3_AUTOCAST):
        recorded["scope"] = type(scope)
        recorded["dtype"] = scope.dtype
    return recorded


def _current_in_keras_2(package: str) -> dict[str, object]:
    utilities = _module(f"{package}.src.engine.base_layer_utils")
    if not utilities:
        return {}
    call = utilities.call_context()
    if not call.in_call:
        return {}
    only_training = {"training": call._state.get("training")}  # all that older versions hand down
    arguments = call._state.get("call_context_args", only_training)
    autocast = _module(f"{package}.src.mixed_precision.autocast_variable")._autocast_dtype
    return {
        "tf_keras arguments": dict(arguments),
        "tf_keras dtype": getattr(autocast, "dtype", None),
        "package": package,
    }


def autocast_dtype(recorded: Mapping[str, Any]) -> str | tf.DType | None:
    """The dtype in which the layer call that `current` described reads its weights."""
    return recorded.get("dtype") or recorded.get("tf_keras dtype")


@contextlib.contextmanager
def entered(recorded: Mapping[str, Any]) -> Iterator[None]:
    """In this context, the thread is in the layer call that `current` described, whichever call it is really in."""
    with contextlib.ExitStack() as stack:
        _enter_keras_3_call(recorded, stack)
        _enter_keras_2_call(recorded, stack)
        yield


def _enter_keras_3_call(recorded: Mapping[str, Any], stack: contextlib.ExitStack) -> None:
    """If no call was recorded, the thread is taken out of any call that it is in."""
    state = keras_3_state()
    if not state:
        return
    call = None
    if "arguments" in recorded:
        call = _module("keras.src.layers.layer").CallContext(entry_layer=object())
        vars(call).update({"training": None, **recorded["arguments"]})
    scope = None
    if "dtype" in recorded:
        scope_class = recorded["scope"]
        scope = scope_class(recorded["dtype"])
    for name, value in ((_KERAS_3_CALL, call), (_KERAS_3_AUTOCAST, scope)):
        stack.callback(state.set_global_attribute, name, state.get_global_attribute(name))
        state.set_global_attribute(name, value)


def _enter_keras_2_call(recorded: Mapping[str, Any], stack: contextlib.ExitStack) -> None:
    arguments = recorded.get("tf_keras arguments")
    if arguments is None:
        return
    package = recorded["package"]
    call = _module(f"{package}.src.engine.base_layer_utils").call_context()
    takes_only_training = "training" in inspect.signature(call.enter).parameters
    handed_down = arguments["training"] if takes_only_training else arguments
    stack.enter_context(call.enter(None, None, False, handed_down))  # no layer, no inputs, and no graph to build
    autocast = _module(f"{package}.src.mixed_precision.autocast_variable")
    stack.enter_context(autocast.enable_auto_cast_variables(recorded["tf_keras dtype"]))


def _module(name: str) -> Any:
    """The module with this name, or None unless the program has imported it."""
    return sys.modules.get(name)
