"""The Functional API of Keras 3 and tf_keras: where a layer is wired into a model, and where that node runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Protocol

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph

from tf_dap.tf_internals import keras_parts
from tf_dap.util import patches


class FunctionalListener(Protocol):
    """Is told about the nodes of Functional models. A tensor goes by the id of the KerasTensor that stands for it."""

    def wired(self, node: object, inputs: Sequence[object], outputs: Sequence[object]) -> None:
        """A layer has been called on KerasTensors, which made this node."""

    def model_running(self) -> AbstractContextManager[dict[int, object]]:
        """A context around one run of a model. The model's outputs are put into the dict that it gives."""

    def node_starting(self, node: object, tensors: Callable[[], Mapping[int, object]]) -> None:
        """A model is about to run this node. `tensors` gives what the model has computed so far."""


def is_keras_tensor_class(kind: type) -> bool:
    return kind.__name__.endswith("KerasTensor") and kind.__module__.startswith(("keras.", "tf_keras."))


def _hook_keras_3(function_module: ModuleType, listener: FunctionalListener) -> None:
    """A node goes by its SymbolicArguments here, since only that object is at work when the node runs."""
    from keras.src.ops import node, symbolic_arguments

    def on_node_made(made: Any, _: object) -> None:
        listener.wired(made.arguments, made.arguments.keras_tensors, made.outputs)

    def on_node_starting(arguments: object, tensors: Mapping[int, object]) -> None:
        listener.node_starting(arguments, lambda: tensors)

    keras_parts.call_after(node.Node, "__init__", on_node_made)
    _call_before(symbolic_arguments.SymbolicArguments, "fill_in", on_node_starting)
    _around_run(function_module.Function, "_run_through_graph", listener)


def _hook_keras_2(functional_module: ModuleType, listener: FunctionalListener) -> None:
    def on_node_made(made: Any, _: object) -> None:
        listener.wired(made, made.keras_inputs, tf.nest.flatten(made.outputs))

    def on_node_starting(node: object, tensor_lists: Mapping[str, list[object]]) -> None:
        # Keras 2 has each id as a string, and lists each tensor once for every use that is still to come.
        def tensors() -> dict[int, object]:
            return {int(key): uses[0] for key, uses in tensor_lists.items() if uses}

        listener.node_starting(node, tensors)

    node_class = functional_module.node_module.Node
    keras_parts.call_after(node_class, "__init__", on_node_made)
    _call_before(node_class, "map_arguments", on_node_starting)
    _around_run(functional_module.Functional, "_run_internal_graph", listener)


HOOKS = {
    "keras.src.ops.function": _hook_keras_3,
    "keras.src.engine.functional": _hook_keras_2,  # TensorFlow 2.15's own Keras
    "tf_keras.src.engine.functional": _hook_keras_2,
}
"""For each module, the function to call with that module and a listener once the program has imported it."""


def _call_before(owner: type, name: str, first: Callable[[Any, Any], None]) -> None:
    """Call `first` with the instance and the model's tensors before each call of a method that takes those tensors."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: object, tensor_dict: object) -> object:
        first(self, tensor_dict)
        return original(self, tensor_dict)

    patches.replace(owner, name, method)


def _around_run(owner: type, name: str, listener: FunctionalListener) -> None:
    """Put the method that runs a model's nodes inside `listener.model_running`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(model: Any, *args: object, **kwargs: object) -> object:
        with listener.model_running() as tensors:
            results = original(model, *args, **kwargs)
            flat_results = tf.nest.flatten(results)
            if len(flat_results) == len(model.outputs):
                for keras_tensor, result in zip(model.outputs, flat_results, strict=True):
                    tensors[id(keras_tensor)] = result
            return results

    # do_not_convert would turn AutoGraph off for the layers too.
    patches.replace(owner, name, autograph.autograph_artifact(method))
