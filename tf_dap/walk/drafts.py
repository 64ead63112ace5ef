"""Writes FunctionDefs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_dap.tf_internals import execution
from tf_dap.walk.definition import Definition, Slot

_serials = itertools.count()


class Draft:
    """A new function that takes some tensors of `source`."""

    def __init__(self, source: Definition, kind: str) -> None:
        self._source = source
        self.inputs: list[Slot] = []
        self.proto = execution.FunctionDef()
        self.proto.signature.name = f"{source.name}_{kind}_{next(_serials)}"
        execution.copy_context(source.proto, self.proto)

    def add_argument(self, slot: Slot, shaped: bool = True) -> str:
        name = f"tf_dap_input_{len(self.inputs)}"
        self.proto.signature.input_arg.add(name=name, type=self._source.dtypes[slot])
        if shaped and slot < self._source.argument_count:
            execution.copy_argument_shape(self._source.proto, slot, self.proto, len(self.inputs))
        self.inputs.append(slot)
        return name

    def require(self, node: Any) -> None:
        """It runs even if no result needs it."""
        name = f"tf_dap_effect_{len(self.proto.control_ret)}"
        self.proto.signature.control_output.append(name)
        self.proto.control_ret[name] = node.name


def add_result(function: Any, tensor: str, dtype: int) -> None:
    name = f"tf_dap_output_{len(function.ret)}"
    function.signature.output_arg.add(name=name, type=dtype)
    function.ret[name] = tensor


def add_node(function: Any, op: str, inputs: Iterable[str], **types: int | list[int]) -> Any:
    node = function.node_def.add(name=f"tf_dap_{len(function.node_def)}", op=op, input=inputs)
    for name, given in types.items():
        if isinstance(given, list):
            node.attr[name].list.SetInParent()
            node.attr[name].list.type.extend(given)
        else:
            node.attr[name].type = given
    return node


def add_constant(function: Any, value: object, dtype: int, after: Iterable[str] = ()) -> str:
    node = add_node(function, "Const", after, dtype=dtype)
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    return f"{node.name}:output:0"
