"""Writes FunctionDefs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from tf_dap.graph.definition import Definition, Node, Slot
from tf_dap.tf_internals import execution
from tf_dap.tf_internals.execution import FunctionDef, NodeDef

BOOL, INT32, INT64, FLOAT32, RESOURCE, VARIANT = (
    int(dtype.as_datatype_enum) for dtype in (tf.bool, tf.int32, tf.int64, tf.float32, tf.resource, tf.variant)
)
OPAQUE = "DebugGradientIdentity"
"""An identity that the optimizer does not know as one."""
Typed: TypeAlias = tuple[str, int]
"""A tensor as a FunctionDef spells it, and its dtype."""
_serials = itertools.count()


def fresh_name(original: str) -> str:
    """A name for a function made from another. An error message is cleared of it by the suffix `_tf_dap_N`."""
    return f"{original}_tf_dap_{next(_serials)}"


class FunctionWriter:
    """Adds to a FunctionDef. Tensors are given as it spells them, and a control input starts with `^`."""

    def __init__(self, proto: FunctionDef) -> None:
        self.xla_shapes: dict[str, tuple[int, ...]] = {}
        """Of the variables that a check reads under XLA."""
        self.proto = proto
        self._prefix = "tf_dap_added_" if proto.node_def else "tf_dap_"  # a part of this function may follow

    @classmethod
    def part_of(cls, source: Definition) -> FunctionWriter:
        """Start an empty function that is to hold some nodes of `source`."""
        writer = cls(FunctionDef())
        writer.proto.signature.name = fresh_name(source.name)
        execution.copy_context(source.proto, writer.proto)
        return writer

    def argument(self, dtype: int, stands_for: str = "") -> str:
        """Its name sorts as that of the node it stands for, because the optimizer orders the terms of a sum by name."""
        name = f"{stands_for}{'-' * bool(stands_for)}tf_dap_input_{len(self.proto.signature.input_arg)}"
        self.proto.signature.input_arg.add(name=name, type=dtype)
        return name

    def result(self, tensor: str, dtype: int) -> None:
        name = f"tf_dap_output_{len(self.proto.ret)}"
        self.proto.signature.output_arg.add(name=name, type=dtype)
        self.proto.ret[name] = tensor

    def require(self, node: NodeDef) -> None:
        """Make a node run even if no result needs it."""
        name = f"tf_dap_effect_{len(self.proto.control_ret)}"
        self.proto.signature.control_output.append(name)
        self.proto.control_ret[name] = node.name
        self.proto.signature.is_stateful = True

    def copy(self, node: NodeDef, inputs: Iterable[str], prefix: str = "") -> NodeDef:
        copy = self.proto.node_def.add()
        copy.CopyFrom(node)
        copy.name, copy.input[:] = prefix + node.name, inputs
        return copy

    def node(self, op: str, inputs: Iterable[str], **attributes: Any) -> NodeDef:
        """Add a node. An attribute is a dtype, a list of them, a number, a string, a shape or a function's name."""
        node = self.proto.node_def.add(name=f"{self._prefix}{len(self.proto.node_def)}", op=op, input=inputs)
        for declared in execution.signature_of(op).attr:
            if declared.name not in attributes:
                continue
            value, given = node.attr[declared.name], attributes[declared.name]
            if declared.type == "list(type)":
                value.list.SetInParent()
                value.list.type.extend(given)
            elif declared.type == "shape":
                value.shape.CopyFrom(tf.TensorShape(given).as_proto())
            elif declared.type == "func":
                value.func.name = given
            elif declared.type == "string":
                value.s = given.encode()
            else:
                setattr(value, {"int": "i", "type": "type"}[declared.type], given)
        return node

    def op(self, op: str, inputs: Iterable[str], **attributes: Any) -> str:
        """Add a node, and give its first output."""
        return f"{self.node(op, inputs, **attributes).name}:{execution.signature_of(op).output_arg[0].name}:0"

    def constant(self, value: object, dtype: int, after: Iterable[str] = ()) -> str:
        node = self.node("Const", after, dtype=dtype)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
        return f"{node.name}:output:0"

    def any_of(self, flags: Iterable[str]) -> str:
        return functools.reduce(lambda first, second: self.op("LogicalOr", [first, second]), flags)

    def inline(self, function: Definition, arguments: Sequence[str], prefix: str | None = None) -> list[str]:
        """Add the nodes of a function that has no state, and give its results. By default their names get a prefix."""
        prefix = f"{self._prefix}{len(self.proto.node_def)}_inlined/" if prefix is None else prefix
        spellings = [*arguments, *(prefix + each for each in function.spellings[len(arguments) :])]
        for node in function.nodes:
            after = (f"^{prefix}{each.proto.name}" for each in node.after)
            self.copy(node.proto, [*(spellings[slot] for slot in node.inputs), *after], prefix)
        return [spellings[slot] for slot in function.results]

    def place_beside_inputs(self, first: int) -> None:
        """Put our own nodes, from that index on, on the device that their inputs have. None then leaves its device."""
        devices = {node.name: node.device for node in self.proto.node_def if node.device}
        for node in self.proto.node_def[first:] if devices else ():
            sources = [source.partition(":") for source in node.input if not source.startswith("^")]
            found = {devices[name] for name, _, _ in sources if name in devices}
            takes_argument = not all(output for _, _, output in sources)  # a variable decides the place itself
            if not (node.device or takes_argument) and len(found) == 1:
                node.device = devices[node.name] = found.pop()

    def opaque(self, tensor: str, dtype: int) -> str:
        """The same tensor, through an op that keeps the optimizer from rewriting or merging across it."""
        return self.op(OPAQUE, [tensor], T=dtype)

    def after(self, tensor: str, dtype: int) -> str:
        """A control input that waits for a tensor. One on its producer could keep that from being fused."""
        return f"^{self.node('Identity', [tensor], T=dtype).name}"


def one_op(source: Definition, node: Node) -> FunctionDef:
    """A function with one node, which takes each of the node's inputs and gives each of its outputs."""
    writer = FunctionWriter.part_of(source)
    writer.require(writer.copy(node.proto, [writer.argument(source.dtypes[slot]) for slot in node.inputs]))
    for slot in node.outputs:
        writer.result(source.spellings[slot], source.dtypes[slot])
    return writer.proto


def some_ops(source: Definition, nodes: Sequence[Node], inputs: Sequence[Slot], outputs: Sequence[Slot]) -> FunctionDef:
    """A function with some nodes that have no state."""
    writer = FunctionWriter.part_of(source)
    arguments = {slot: writer.argument(source.dtypes[slot]) for slot in inputs}
    for node in nodes:
        writer.copy(node.proto, [arguments.get(slot) or source.spellings[slot] for slot in node.inputs])
    for slot in outputs:
        writer.result(source.spellings[slot], source.dtypes[slot])
    return writer.proto
