"""Rewrites a function so that its random ops count in variables, which it takes as further arguments.

A random op keeps its Philox counter in its kernel, where it can be neither read nor copied. The ops behind
`tf.random.Generator` make the same numbers from a counter in a variable. With those, a draw is a write to a variable
like any other: it can be done on a copy to be looked at, and any copy of the function goes on with the same stream.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_dap.graph import ops
from tf_dap.graph.definition import Definition, Node
from tf_dap.graph.functions import Function
from tf_dap.graph.writer import INT64, RESOURCE, FunctionWriter, fresh_name
from tf_dap.tf_internals import execution
from tf_dap.tf_internals.execution import NodeDef

_PHILOX = 1


def seeds_of(function: Function) -> list[tuple[int, int]]:
    """`seed` and `seed2` for each counter. TensorFlow gives each call of a nested function kernels of its own."""

    def find() -> list[tuple[int, int]]:
        if not any(member.outline.draws for member in function.family) or function.outline.jit:
            return []
        return [pair for node in function.definition.nodes for pair in _seeds_in(node, function)]

    return function.cached("seeds", find)


def with_counters(function: Function) -> Function:
    """The function itself if it has no such op."""
    count = len(seeds_of(function))
    return _rewritten(function, 0, count, returns_them=False) if count else function


def _seeds_in(node: Node, function: Function) -> list[tuple[int, int]]:
    if _has_equivalent(node, function.definition):
        seed, seed2 = (node.proto.attr[name].i if name in node.proto.attr else 0 for name in ("seed", "seed2"))
        return [(seed, seed2)]
    if node.op == "ReduceDataset" or execution.must_compile(node.proto):  # these make kernels in their own way
        return []
    return [pair for name in node.bodies for pair in seeds_of(function.library[name])]


def _has_equivalent(node: Node, definition: Definition) -> bool:
    if node.op not in ops.DRAWS_FROM_VARIABLE or execution.is_colocated(node.proto):
        return False
    if not all(device.name.startswith("/device:CPU:") for device in tf.config.list_logical_devices()):
        return False  # the variable would pull the op off an accelerator, or off another machine
    if node.op != "RandomUniformInt":
        return True
    # An empty draw from an empty range is an error only for the equivalent, so the range must be known.
    bounds = [definition.producers[slot] for slot in node.inputs[1:]]
    known = [tf.make_ndarray(bound.proto.attr["value"].tensor) for bound in bounds if bound and bound.op == "Const"]
    return len(known) == 2 and known[0].shape == known[1].shape == () and bool(known[0] < known[1])


def _rewritten(function: Function, first: int, count: int, returns_them: bool) -> Function:
    """A copy that takes `count` counters, and uses those from `first` on. The branches of one op must all take all."""

    def rewrite() -> Function:
        source = function.definition
        writer = FunctionWriter(execution.renamed_copy(source.proto, fresh_name(function.name)))
        counters = [writer.argument(RESOURCE) for _ in range(count)]
        for counter in counters if returns_them else ():
            writer.result(counter, RESOURCE)
        unused = counters[first:]
        for node, copy in zip(source.nodes, list(writer.proto.node_def), strict=True):
            taken = len(_seeds_in(node, function)) if seeds_of(function) else 0
            own, unused = unused[:taken], unused[taken:]
            if own and node.bodies:
                _pass_on(copy, own, function)
            elif own:
                _draw_from(copy, own[0], writer)
        rewritten = function.library.add(function.register(writer.proto), function.trace)
        rewritten.original = function
        for node, original in zip(rewritten.definition.nodes, source.nodes, strict=False):
            node.op = original.op  # as the user knows it
        return rewritten

    return function.cached(("counters", first, count, returns_them), rewrite)


def _pass_on(node: NodeDef, counters: Sequence[str], function: Function) -> None:
    is_loop, first, names = node.op in ops.WHILES, 0, []
    for at, name in enumerate(ops.bodies(node)):
        body = function.library[name]
        names.append(_rewritten(body, first, len(counters), returns_them=is_loop and at == 1).name)
        first += len(seeds_of(body))
    attributes = ops.function_attributes(node)
    for attribute, name in zip(attributes if node.op in ops.CASES else attributes[::-1], names, strict=True):
        attribute.name = name
    data = sum(not source.startswith("^") for source in node.input)
    node.input[data:data] = counters
    node.attr["T" if is_loop else "Tin"].list.type.extend([RESOURCE] * len(counters))  # type: ignore[list-item]
    if is_loop:
        node.attr["parallel_iterations"].i = 1  # or a later pass could draw first
        shapes = node.attr["output_shapes"].list.shape
        shapes.extend([tf.TensorShape([]).as_proto()] * len(counters) if shapes else [])


def _draw_from(node: NodeDef, counter: str, writer: FunctionWriter) -> None:
    node.op, node.device = ops.DRAWS_FROM_VARIABLE[node.op], ""  # it runs where its counter is
    node.input[:0] = [counter, writer.constant(_PHILOX, INT64)]
    node.attr["dtype"].type = node.attr["Tout" if "Tout" in node.attr else "dtype"].type
    node.attr["shape_dtype"].type = node.attr["T"].type
    for name in ("seed", "seed2", "T", "Tout"):
        node.attr.pop(name, None)
