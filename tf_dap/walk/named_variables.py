"""Variables on the CPU that Python and a FunctionDef both find by name, so that no function has to capture them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_dap.tf_internals import execution
from tf_dap.walk.drafts import add_node

DEVICE = "/device:CPU:0"


def assign(name: str, value: object, dtype: Any) -> None:
    with execution.eagerly(), tf.device(DEVICE):
        tensor = tf.constant(value, dtype)
        handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=tensor.shape, shared_name=name)
        tf.raw_ops.AssignVariableOp(resource=handle, value=tensor)


def add_handle(function: Any, name: str, dtype: Any, shape: Sequence[int], device: str = "") -> str:
    node = add_node(function, "VarHandleOp", [], dtype=dtype.as_datatype_enum)
    node.device, node.attr["shared_name"].s = device, name.encode()
    node.attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
    return f"{node.name}:resource:0"
