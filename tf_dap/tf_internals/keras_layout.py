"""Where Keras keeps its code. `tests/tf_internals/test_keras_layout.py` fails when that changes."""

from __future__ import annotations

from types import FrameType


def is_builtin_layer_module(name: object) -> bool:
    """Whether a module defines a Keras layer that computes something, as `keras.src.layers.core.dense` does."""
    if not isinstance(name, str) or not name.startswith(("keras.src.layers.", "tf_keras.src.layers.")):
        return False
    is_in_subpackage = name.count(".") > 3  # the base class and its helpers are a level up
    return is_in_subpackage and not name.endswith(".input_layer")


def is_initializing_variable(frame: FrameType) -> bool:
    """Whether a frame is the method in which a Keras 3 variable, the frame's `self`, makes its tf.Variable."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("keras.") and frame.f_code.co_name == "_initialize"


def is_in_optimizer(frame: FrameType) -> bool:
    """Whether a frame is an optimizer's own code: of Keras 3, of Keras 2, or of TensorFlow 1."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(("keras.", "tf_keras.", "tensorflow.")) and "optimizer" in module


def is_in_variable_constructor(frame: FrameType) -> bool:
    """Whether a frame can lie between `tf.Variable(...)` and the new variable. Keras' and a loader's cannot."""
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(("tensorflow.", "tf_dap.")) and "saved_model" not in module
