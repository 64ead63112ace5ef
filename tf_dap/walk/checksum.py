"""Nodes that tell, in one number and one pass over the data, whether some tensors are all finite."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_dap.walk.drafts import add_constant, add_node

DTYPE: int = tf.float32.as_datatype_enum


def applies_to(dtype: int) -> bool:
    kind = tf.as_dtype(dtype)
    return bool(kind.is_complex or (kind.is_floating and kind.size > 1))


def add_nodes(function: Any, tensors: Sequence[tuple[str, int]]) -> str:
    """A sum can also overflow, so a result that is not finite calls only for a closer look."""

    def add(op: str, inputs: Sequence[str], output: str, **types: int) -> str:
        return f"{add_node(function, op, inputs, **types).name}:{output}:0"

    index = tf.int32.as_datatype_enum
    flat, axis, sums = add_constant(function, [-1], index), add_constant(function, 0, index), []
    for tensor, dtype in tensors:
        if tf.as_dtype(dtype).is_complex:
            real = tf.as_dtype(dtype).real_dtype.as_datatype_enum
            tensor, dtype = add("ComplexAbs", [tensor], "y", T=dtype, Tout=real), real
        if dtype != DTYPE:
            tensor = add("Cast", [tensor], "y", SrcT=dtype, DstT=DTYPE)
        tensor = add("Reshape", [tensor, flat], "output", T=DTYPE, Tshape=index)
        sums.append(add("Sum", [tensor, axis], "output", T=DTYPE, Tidx=index))
    total = add("AddN", sums, "sum", T=DTYPE)
    function.node_def[-1].attr["N"].i = len(sums)
    return total
