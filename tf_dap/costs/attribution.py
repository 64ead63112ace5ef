"""Finds the source line behind a node's name in a profile.

The name is the one that the node has once TensorFlow has inlined and optimized the graph.
`tf_internals/optimized_names.py` knows how such names are made.
"""

from __future__ import annotations

import collections
import os
from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

from tf_dap.graph.definition import Node, Slot
from tf_dap.graph.functions import Function
from tf_dap.graph.inlining import CALL_SCOPE
from tf_dap.source_map.events import Event, SourceMap
from tf_dap.tf_internals import graph_names, optimized_names

_NEVER_FUSED = ("Const", "Identity", "Reshape", "Shape", "ExpandDims", "Squeeze")  # or too quick to be seen at all


class Attribution(NamedTuple):
    """What an op's time or memory is credited to."""

    stack: tuple[Event, ...]  # the user's lines, innermost first
    library_label: str  # only if the stack is empty: the op's Keras layer, or else its first name scope
    is_backward: bool

    @property
    def label(self) -> str:
        """Such as `train.py:31`, `train.py:9 dense_1` or `layer dense_1`."""
        if not self.stack:
            return self.library_label
        line = self.stack[0]
        place = f"{os.path.basename(line.call.function.path)}:{line.statement.line}"
        return f"{place} {line.call.part.name}" if line.call.part else place

    @property
    def key(self) -> Hashable:
        """Equal for the ops of one row. Files in two folders can have the same name."""
        return (self.stack[0].call.function.path, self.label) if self.stack else self.label


class NodeInFunction(NamedTuple):
    function: Function
    node: Node


NodeTrail = list[NodeInFunction]
"""The calls, branches and loops that lead to a node, outermost first, and then the node. Empty if there is no node."""


def load_definitions(function: Function) -> None:
    """Read now what `Attributor` needs from TensorFlow, which forgets a function when the program frees it."""
    function.definition  # noqa: B018  (it is kept from its first use)
    for body in function.bodies:
        load_definitions(body)


class Attributor:
    """Attributes the kernels that ran in the calls of one graph function."""

    def __init__(self, root: Function, profiled_names: Collection[str]) -> None:
        """`profiled_names` are the names of all the nodes that the profile has for this function."""
        self._paths = {name: find_path(root, name) for name in profiled_names}
        self._profiled_nodes = {path[-1].node for path in self._paths.values() if path}

    def attribute(self, name: str, kernel_op: str) -> list[Attribution]:
        """An attribution for each node that a kernel stands for. A node that the optimizer has added has none."""
        path = self._paths[name]
        if not path:
            return []
        *callers, (function, node) = path
        nodes = [node]
        if optimized_names.stands_for_several_nodes(name, kernel_op, node.op):
            nodes += self._fused_into(function, node)
        return [attribute_node([*callers, NodeInFunction(function, each)]) for each in nodes]

    def _fused_into(self, function: Function, node: Node) -> Iterator[Node]:
        """The nodes that were fused into `node`: the producers that only it reads, and that never ran by themselves."""
        reader_counts = _reader_counts(function)
        for slot in node.inputs:
            producer = function.definition.producers[slot]
            if not producer or reader_counts[slot] != 1:
                continue
            if producer in self._profiled_nodes or producer.stateful or producer.op in _NEVER_FUSED:
                continue
            yield producer
            yield from self._fused_into(function, producer)


def find_path(function: Function, name: str) -> NodeTrail:
    """Find the node that a profile or an error names, in a function or inside its calls, branches and loops."""
    nodes = _nodes_by_proto_name(function)
    for original_name in optimized_names.names_before_grappler(name):
        if original_name in nodes:
            return [NodeInFunction(function, nodes[original_name])]

    for caller_name, name_in_body in optimized_names.splits_at_callers(name):
        caller = nodes.get(caller_name)
        if not caller:
            continue
        if path := _find_path_through(function, caller, name_in_body.removeprefix(CALL_SCOPE)):
            return path

    # XLA gives the nodes of a body only the names that they have inside the body.
    for caller in function.definition.nodes:
        if path := _find_path_through(function, caller, name):
            return path
    return []


def _find_path_through(function: Function, caller: Node, name_in_body: str) -> NodeTrail:
    for body_name in caller.bodies:
        body = _bodies_by_name(function)[body_name]
        if inner_path := find_path(body, name_in_body):
            return [NodeInFunction(function, caller), *inner_path]
    return []


def attribute_node(path: NodeTrail) -> Attribution:
    """A gradient op is credited to the line of its forward op."""
    stack: list[Event] = []
    layer = None
    is_backward = False
    for function, node in reversed(path):
        source_map = function.source_map
        op_number = _op_numbers(function).get(node.name, 0)
        if source_map.gradient_at(op_number):
            is_backward = True
        if forward := source_map.forward_op_at(op_number):
            source_map = forward.source_map
            op_number = forward.op_number
        if line := source_map.site_of(op_number):
            stack += line.with_callers()
        if not layer:
            layer = _layer_at(source_map, op_number)
    if stack:
        return Attribution(tuple(stack), "", is_backward)
    return Attribution((), _library_label(path[-1].node, layer), is_backward)


def _library_label(node: Node, layer: str | None) -> str:
    """The label of an op that has none of the user's lines, such as `layer dense_1` or `adam`."""
    if layer:
        return f"layer {layer}"
    return graph_names.outermost_scope(node.name) or "other library code"


def _layer_at(source_map: SourceMap, op_number: int) -> str | None:
    """The name of the innermost Keras layer whose call made the op with this number."""
    for call in source_map.layer_calls:
        if op_number in call.op_numbers:
            return call.name
    return None


def _nodes_by_proto_name(function: Function) -> dict[str, Node]:
    return function.cached("by proto name", lambda: {node.proto.name: node for node in function.definition.nodes})


def _bodies_by_name(function: Function) -> dict[str, Function]:
    return function.cached("bodies by name", lambda: {body.name: body for body in function.bodies})


def _op_numbers(function: Function) -> dict[str, int]:
    """The op number that each op had in the traced graph, by the op's name."""
    return function.cached("op numbers", lambda: {name: op_number for op_number, name in function.trace.nodes})


def _reader_counts(function: Function) -> collections.Counter[Slot]:
    """How many inputs read each tensor."""

    def count() -> collections.Counter[Slot]:
        return collections.Counter(slot for node in function.definition.nodes for slot in node.inputs)

    return function.cached("reader counts", count)
