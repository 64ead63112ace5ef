"""Notes which forward op each op of a backward pass comes from."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import tensorflow as tf

from tf_dap.record.source_maps import source_map_of
from tf_dap.source_map.events import Gradient
from tf_dap.tf_internals import graphs, sessions


@contextlib.contextmanager
def noting(forward: tf.Operation) -> Iterator[None]:
    """Attribute the ops that are made inside this block to the gradient of `forward`."""
    graph = graphs.graph_being_built()
    first = graphs.op_count(graph) if graph else 0
    yield
    if graph and (made := range(first, graphs.op_count(graph))):
        gradient = Gradient(made, source_map_of(forward.graph), sessions.position(forward), forward.name, forward.type)
        source_map_of(graph).gradients.append(gradient)
