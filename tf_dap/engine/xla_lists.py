"""Tensor lists under XLA, where they can neither enter nor leave a compiled function.

Such a list is handed on as the call that makes it. That call is then compiled into each function that takes the list.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_dap.engine import variables
from tf_dap.graph import ops
from tf_dap.graph.definition import Definition, Node
from tf_dap.graph.functions import Function
from tf_dap.graph.writer import BOOL, INT32, VARIANT, FunctionWriter, fresh_name, one_op
from tf_dap.source_map.snapshots import NotAvailable, Unknown
from tf_dap.tf_internals import execution


class DeferredList(NamedTuple):
    """One output of a call that has not been made."""

    function: str
    inputs: Sequence[Operand]  # its variables are copies, which nothing writes
    dtypes: tuple[int, ...]  # of all its outputs
    output: int


Operand: TypeAlias = "tf.Tensor | DeferredList | Unknown"
_Key: TypeAlias = tuple[str, int]  # a call's function, and the id of its inputs


def with_copies(values: Sequence[Operand]) -> list[Operand]:
    """The values as they are now, whatever is later written to the variables among them."""
    return [variables.copy(value) if variables.is_variable(value) else value for value in values]


def call(owner: Function, name: str, inputs: Sequence[Operand], dtypes: tuple[int, ...]) -> Sequence[tf.Tensor]:
    """Call a function under XLA, together with the calls that make its lists."""
    tensors: list[tf.Tensor] = []
    calls: dict[_Key, _Call] = {}
    _add_call((name, id(inputs)), inputs, dtypes, tensors, calls)

    def compose() -> str:
        writer, nodes = FunctionWriter.part_of(owner.definition), list[str]()
        arguments = iter([writer.argument(tensor.dtype.as_datatype_enum) for tensor in tensors])
        for function, sources, gives in calls.values():
            given = [
                next(arguments) if isinstance(each, int) else f"{nodes[each[0]]}:output:{each[1]}" for each in sources
            ]
            taken = [each if isinstance(each, int) else VARIANT for each in sources]
            copy = _unshared(owner, function)
            nodes.append(writer.node("StatefulPartitionedCall", given, Tin=taken, Tout=gives, f=copy).name)
        for index, dtype in enumerate(dtypes):
            writer.result(f"{nodes[-1]}:output:{index}", dtype)
        writer.require(writer.proto.node_def[-1])
        execution.compile_with_xla(writer.proto)
        return owner.register(writer.proto)

    return execution.call(owner.cached(("with lists", *calls.values()), compose), tensors, len(dtypes))


def after_passes(
    owner: Function, source: Definition, loop: Node, inputs: Sequence[Operand], passes: int
) -> list[Operand]:
    """A loop's values once its counter has got from that in `inputs` to `passes`. Only the lists are to be used."""
    dtypes = tuple(source.dtypes[slot] for slot in loop.inputs)

    def cut_short() -> str:
        # A loop's second value is its limit on passes, which only its own test reads.
        test, proto = FunctionWriter.part_of(source), one_op(source, loop)
        counter, limit, *_ = [test.argument(dtype) for dtype in dtypes]
        test.result(test.op("Less", [counter, limit], T=dtypes[0]), BOOL)
        proto.node_def[0].attr["cond"].func.name = owner.register(test.proto)
        return owner.register(proto)

    name = owner.cached(("cut short", loop), cut_short)
    given = [inputs[0], tf.constant(passes, tf.as_dtype(dtypes[1])), *inputs[2:]]
    return [DeferredList(name, given, dtypes, at) for at in range(len(dtypes))]


def shown(owner: Function, deferred: DeferredList, element_dtype: int) -> tf.Tensor:
    """The list as one that eager ops can read."""

    def stack() -> str:
        writer = FunctionWriter.part_of(owner.definition)
        inputs = [writer.argument(VARIANT), writer.constant(-1, INT32)]
        writer.result(writer.op("TensorListStack", inputs, element_dtype=element_dtype), element_dtype)
        return owner.register(writer.proto)

    (stacked,) = call(owner, owner.cached(("stack", element_dtype), stack), [deferred], (element_dtype,))
    made: tf.Tensor = tf.raw_ops.TensorListFromTensor(tensor=stacked, element_shape=tf.shape(stacked)[1:])
    return made


class _Call(NamedTuple):
    """A call without its tensors."""

    function: str
    inputs: tuple[int | tuple[int, int], ...]  # a tensor's dtype, or the number of an earlier call and of its output
    dtypes: tuple[int, ...]


def _add_call(
    key: _Key, inputs: Sequence[Operand], dtypes: tuple[int, ...], tensors: list[tf.Tensor], calls: dict[_Key, _Call]
) -> None:
    """Add a call after those that make its lists, each once. Its tensors go to the end of `tensors`."""
    sources: list[int | tuple[int, int]] = []
    for value in inputs:
        if isinstance(value, Unknown):
            raise NotAvailable(value.reason)
        if isinstance(value, DeferredList):
            if (maker := (value.function, id(value.inputs))) not in calls:
                # Fresh copies: the call may write them, and XLA takes no variable twice.
                _add_call(maker, with_copies(value.inputs), value.dtypes, tensors, calls)
            sources.append((list(calls).index(maker), value.output))
        else:
            sources.append(value.dtype.as_datatype_enum)
    tensors += [value for value in inputs if isinstance(value, tf.Tensor)]
    calls[key] = _Call(key[0], tuple(sources), dtypes)


def _unshared(owner: Function, name: str) -> str:
    """A deep copy of a function. XLA rewrites a loop's body in place, and can crash if it meets that again."""
    proto = execution.renamed_copy(execution.definition_of(name), fresh_name(name))
    for node in proto.node_def:
        ops.rename_functions(node, {body: _unshared(owner, body) for body in ops.bodies(node)})
    return owner.register(proto)
