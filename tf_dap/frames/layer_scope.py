"""Puts an expression of the user's inside the layer call and the replica that its line is in."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tf_dap.engine import variables
from tf_dap.record.surroundings import layers_between
from tf_dap.source_map.events import Replica
from tf_dap.tf_internals import layer_calls, replicas
from tf_dap.tf_internals import variables as handles
from tf_dap.tf_internals.variables import Description


@contextlib.contextmanager
def entered(recorded: Mapping[str, object], replica: Replica | None) -> Iterator[None]:
    """Meanwhile, layers are called as on the line. What they update, such as a seed or a moving mean, is a copy.

    Or else a watch on `self.dropout(x)` would change the run, and would not give what the line then gives.
    """
    below, outer = len(list(layers_between(sys._getframe(), None))), handles.current_lookup()
    copies: dict[Description, tf.Tensor] = {}

    def lookup(real: tf.Tensor, is_trainable: bool) -> tf.Tensor:
        handle = outer(real, is_trainable) if outer else real
        if is_trainable or (variable := handles.describe(real)) is None:  # a gradient tape knows weights by handle
            return handle
        if variable not in copies and len(list(layers_between(sys._getframe(), None))) > below:
            copies[variable] = variables.copy(handle)
        return copies.get(variable, handle)

    with replicas.entered(replica), layer_calls.entered(recorded), handles.redirected(lookup):
        yield
