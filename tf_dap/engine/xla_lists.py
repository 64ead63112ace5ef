"""Tensor lists under XLA, where they can neither enter nor leave a compiled function.

Such a list is handed on as the call that makes it. That call is then compiled into each function that takes the list.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_dap.engine import variables
from tf_dap.graph import inlining
from tf_dap.graph.definition import Definition, Node
from tf_dap.graph.functions import Function
from tf_dap.graph.writer import BOOL, INT32, VARIANT, FunctionWriter, fresh_name, one_op
from tf_dap.source_map.snapshots import NotAvailable, Unknown
from tf_dap.tf_internals import execution


class DeferredList(NamedTuple):
    """One output of a call that has not been made."""

    function: str
    inputs: Sequence[Operand]
    written: Sequence[int]  # the inputs that are variables which it writes, so that each run needs copies
    dtypes: tuple[int, ...]  # of all its outputs
    output: int


Operand: TypeAlias = "tf.Tensor | DeferredList | Unknown"


def call(owner: Function, name: str, inputs: Sequence[Operand], dtypes: tuple[int, ...]) -> Sequence[tf.Tensor]:
    """Call a function under XLA, together with the calls that make its lists."""
    tensors: list[tf.Tensor] = []
    tree = _flatten(DeferredList(name, inputs, (), dtypes, 0), tensors)

    def compose() -> str:
        writer = FunctionWriter.part_of(owner.definition)
        node = _write(writer, tree)
        for index, dtype in enumerate(dtypes):
            writer.result(f"{node}:output:{index}", dtype)
        writer.require(writer.proto.node_def[-1])
        execution.compile_with_xla(writer.proto)
        # XLA can crash on a list that passes between functions, so there must be only one.
        inlined, _ = inlining.inline(owner.library[owner.register(writer.proto)])
        return owner.register(execution.renamed_copy(inlined.proto, fresh_name(owner.name)))

    return execution.call(owner.cached(("with lists", tree), compose), tensors, len(dtypes))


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
    written = [at for at, value in enumerate(given) if variables.is_variable(value)]
    return [DeferredList(name, given, written, dtypes, at) for at in range(len(dtypes))]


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
    """A DeferredList without its tensors, which have left only their dtypes."""

    function: str
    inputs: tuple[_Call | int, ...]
    dtypes: tuple[int, ...]
    output: int


def _flatten(call: DeferredList, tensors: list[tf.Tensor]) -> _Call:
    inputs: list[_Call | int] = []
    for at, value in enumerate(call.inputs):
        if isinstance(value, Unknown):
            raise NotAvailable(value.reason)
        if isinstance(value, DeferredList):
            inputs.append(_flatten(value, tensors))
        else:
            tensors.append(variables.copy(value) if at in call.written else value)
            inputs.append(value.dtype.as_datatype_enum)
    return _Call(call.function, tuple(inputs), call.dtypes, call.output)


def _write(writer: FunctionWriter, call: _Call) -> str:
    given = [
        writer.argument(i) if isinstance(i, int) else f"{_write(writer, i)}:output:{i.output}" for i in call.inputs
    ]
    taken = [each if isinstance(each, int) else VARIANT for each in call.inputs]
    return writer.node("StatefulPartitionedCall", given, Tin=taken, Tout=call.dtypes, f=call.function).name
