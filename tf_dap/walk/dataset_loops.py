"""Runs `for x in dataset` and `dataset.reduce` on the calling thread, so that each is a loop like any other."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_dap.tf_internals import Tensors
from tf_dap.walk.functions import Function

Call = Callable[[Function, Tensors, int], Tensors]


def reduce(dataset: Any, state: Tensors, captured: Tensors, body: Function, call: Call) -> Tensors:
    """AutoGraph's loop body gives its state twice and then whether it ran. A reducer gives only the state."""
    definition, size = body.definition, len(state)
    for element in _elements(dataset, definition.dtypes[size : definition.argument_count - len(captured)]):
        results = call(body, [*state, *element, *captured], len(definition.results))
        if len(results) > size and not results[-1]:
            break
        state = results[:size]
    return list(state)


def _elements(dataset: Any, types: Sequence[int]) -> Iterator[Tensors]:
    structure = {"output_types": list(types), "output_shapes": [tf.TensorShape(None)] * len(types)}
    with tf.device(dataset.device):
        iterator = tf.raw_ops.AnonymousIteratorV3(**structure)
        tf.raw_ops.MakeIterator(dataset=dataset, iterator=iterator)
    while True:
        found = tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **structure)
        if not tf.raw_ops.OptionalHasValue(optional=found):
            return
        yield tf.raw_ops.OptionalGetValue(optional=found, **structure)
