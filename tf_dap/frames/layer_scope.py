"""Puts an expression of the user's inside the layer call and the replica that its line is in."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import FrameType

import tensorflow as tf

from tf_dap.engine import variables
from tf_dap.record.surroundings import frames_between, layers_between
from tf_dap.source_map.events import Replica
from tf_dap.tf_internals import layer_calls, replicas
from tf_dap.tf_internals import variables as handles
from tf_dap.tf_internals.variables import Description


@contextlib.contextmanager
def entered(recorded: Mapping[str, object], replica: Replica | None) -> Iterator[None]:
    """Meanwhile, layers are called as on the line. What a layer or a draw updates, such as a seed, is a copy.

    Or else a watch on `self.dropout(x)` would change the run, and would not give what the line then gives.
    """
    callers, outer = set(frames_between(sys._getframe(1), None)), handles.current_lookup()
    copies: dict[Description, tf.Tensor] = {}

    def lookup(real: tf.Tensor, is_trainable: bool) -> tf.Tensor:
        handle, variable = outer(real, is_trainable) if outer else real, handles.describe(real)
        if variable is None:
            return handle
        # A gradient tape knows weights by their handles, so those are copied only to be written.
        if variable not in copies and (not is_trainable or handles.is_being_written()) and _is_in_a_call(callers):
            copies[variable] = variables.copy(handle)
        return copies.get(variable, handle)

    with replicas.entered(replica), layer_calls.entered(recorded), handles.redirected(lookup):
        yield


def _is_in_a_call(callers: set[FrameType]) -> bool:
    """Whether a layer or a random generator has been called since those frames."""
    innermost = sys._getframe()
    stop = next((frame for frame in frames_between(innermost, None) if frame in callers), None)
    is_drawing = any(map(layer_calls.is_drawing, frames_between(innermost, stop)))
    return is_drawing or any(True for _ in layers_between(innermost, stop))
