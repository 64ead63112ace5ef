"""These fail when Keras moves its layers, or makes a variable in another method."""

import importlib
import sys

import keras
import pytest
import tensorflow as tf

from tf_dap.tf_internals import keras_layout

pytestmark = pytest.mark.core


@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_only_the_modules_of_layers_that_compute_count(package):
    layers = importlib.import_module(package).layers
    computing = [layers.Dense, layers.Conv2D, layers.LSTM, layers.Dropout, layers.MultiHeadAttention]
    kinds = [*computing, layers.Layer, layers.InputLayer, layers.InputSpec]
    assert [kind for kind in kinds if keras_layout.is_builtin_layer_module(kind.__module__)] == computing


@pytest.mark.skipif(not hasattr(keras, "ops"), reason="only Keras 3 has variables of its own")
def test_the_frame_that_makes_a_keras_variable_is_recognized():
    paths = set()

    def note_path(make, **options):
        frame = sys._getframe()
        while frame:
            if keras_layout.is_initializing_variable(frame):
                paths.add(frame.f_locals["self"].path)
            frame = frame.f_back
        return make(**options)

    with tf.variable_creator_scope(note_path):
        keras.layers.Dense(1, name="head")(tf.ones((1, 1)))
    assert paths == {"head/kernel", "head/bias"}


def test_each_method_that_gives_parts_their_lines_is_there():
    import keras  # noqa: F401
    import tf_keras  # noqa: F401

    from tf_dap.tf_internals import keras_parts

    methods = [*keras_parts._NEW_LAYER, *keras_parts._NEW_SETTING, *keras_parts._COMPILE]
    methods += [method for group, _, _ in keras_parts._CALLS for method in group]
    for package in ("keras.", "tf_keras."):
        found = [
            method
            for method in methods
            if method.module.startswith(package) and any(keras_parts._classes_with([method]))
        ]
        roles = {(method.owner.removeprefix("_"), method.name) for method in found}
        assert {("Layer", "__new__"), ("Layer", "__call__"), ("Loss", "__init__"), ("Loss", "__call__")} <= roles
        assert {("Model", "compile"), ("Model", "compute_loss"), ("Model", "compute_metrics")} <= roles
        assert ("BaseOptimizer", "__init__") in roles
        assert {("BaseOptimizer", "apply"), ("BaseOptimizer", "apply_gradients")} & roles
