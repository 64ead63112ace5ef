"""A twin has a function's signature. While its gate is open it calls back into Python, and otherwise the original."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_dap.tf_internals import Tensors, callbacks, execution
from tf_dap.walk import named_variables, ops
from tf_dap.walk.cache import Cache
from tf_dap.walk.drafts import add_node
from tf_dap.walk.functions import Function

_serials = itertools.count()


class Twin:
    def __init__(self, function: Function, call: Callable[[Tensors], Tensors]) -> None:
        self.function = function
        self.name = f"{function.name}_twin_{next(_serials)}"
        original = function.definition.proto
        self._callback = callbacks.Callback(call, [result.type for result in original.signature.output_arg])
        for proto in (self.calling_back(), self._gated()):
            execution.register(proto)
            weakref.finalize(self, execution.unregister, proto.signature.name).atexit = False

    def calling_back(self) -> Any:
        proto = _with_signature(self.function, f"{self.name}_callback")
        arguments = proto.signature.input_arg
        self._callback.describe(proto.node_def.add(name="twin/body"), {a.name: a.type for a in arguments}.items())
        return proto

    def _gated(self) -> Any:
        proto = _with_signature(self.function, self.name)
        arguments, boolean = proto.signature.input_arg, tf.bool.as_datatype_enum
        gate = named_variables.add_handle(proto, self.name, tf.bool, [])
        is_open = add_node(proto, "ReadVariableOp", [gate], dtype=boolean)
        choice = add_node(
            proto,
            "If",
            [f"{is_open.name}:value:0", *(argument.name for argument in arguments)],
            Tcond=boolean,
            Tin=[argument.type for argument in arguments],
            Tout=[result.type for result in proto.signature.output_arg],
        )
        choice.name = "twin/body"
        choice.attr["then_branch"].func.name = f"{self.name}_callback"
        choice.attr["else_branch"].func.name = self.function.name
        return proto


def set_gate(twin_name: str, is_open: bool) -> None:
    named_variables.assign(twin_name, is_open, tf.bool)


class Twins(Cache):
    """Those of one iterator. TensorFlow gives each iterator its own seeded random streams, and so does this."""

    def __init__(self, make: Callable[[Function, Twins], Twin]) -> None:
        super().__init__()
        self._make = make

    def of(self, function: Function) -> Twin:
        if is_seeded(function):
            return self.cached(function, lambda: self._make(function, self))
        return function.cached("twin", lambda: self._make(function, self))

    def __del__(self) -> None:
        self.release()


def is_seeded(function: Function) -> bool:
    return any(member.is_seeded for member in (function, *function.pipelines))


def has_state(function: Function) -> bool:
    """As tf.data judges it, which overlooks assertions."""
    return any(
        any(has_state(function.library[name]) for name in node.bodies)
        if node.op in ops.IFS
        else node.stateful and node.op != "Assert"
        for node in function.definition.nodes
    )


def _with_signature(function: Function, name: str) -> Any:
    """Its results are the outputs of a node called `twin/body`."""
    original = function.definition.proto
    proto = execution.FunctionDef(signature=original.signature, arg_attr=original.arg_attr, attr=original.attr)
    # tf.data goes by this flag when it optimizes a pipeline and when it checkpoints an iterator.
    proto.signature.name, proto.signature.is_stateful = name, has_state(function)
    del proto.signature.control_output[:]
    for index, result in enumerate(proto.signature.output_arg):
        proto.ret[result.name] = f"twin/body:output:{index}"
    return proto
