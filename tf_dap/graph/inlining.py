"""Puts the ops of nested tf.functions in the place of their calls, as TensorFlow does before it optimizes a graph.

The optimizer fuses and prunes across such calls, so the engine must see across them too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import tensorflow as tf

from tf_dap.graph import ops
from tf_dap.graph.definition import Definition, Node, Slot
from tf_dap.graph.functions import Function
from tf_dap.graph.writer import FunctionWriter
from tf_dap.source_map.snapshots import Ref
from tf_dap.tf_internals import execution


@dataclass(eq=False)
class Scope:
    """One function's share of an inlined definition. A function that is called twice has two."""

    function: Function
    caller: Scope | None = None
    depth: int = 0
    prefix: str = ""  # of its nodes' names in the FunctionDef
    call: Node | None = None  # the node that it replaces, which is no longer in the definition
    callees: dict[Node, Scope] = field(default_factory=dict)  # by the function's own node
    slots: list[Slot] = field(default_factory=list)  # for each of the function's own
    nodes: dict[str, Node] = field(default_factory=dict)  # by name in the graph, in the function's own order
    entry: list[Node] = field(default_factory=list)  # the Identity and NoOp nodes that lead in
    exit: list[Node] = field(default_factory=list)  # and out

    def with_callees(self) -> Iterator[Scope]:
        yield self
        for callee in self.callees.values():
            yield from callee.with_callees()

    def slot_of(self, ref: Ref) -> Slot | None:
        """Where this function has a recorded tensor, if it made or captured it."""
        trace = self.function.trace
        is_own = ref.source_map == trace.source_map.serial
        if ref.is_variable or ref.slot is not None:
            return ref.slot if is_own else None
        return self.slot_named(ref.name if is_own else trace.captures.get(ref, ""))

    def slot_named(self, name: str) -> Slot | None:
        """The slot of a tensor such as `dense/MatMul:0`."""
        node_name, _, output = name.rpartition(":")
        if node := self.nodes.get(node_name):
            return node.outputs[int(output)] if int(output) < len(node.outputs) else None
        arguments = self.function.trace.arguments
        return self.slots[arguments.index(name)] if name in arguments else None


def inline(function: Function) -> tuple[Definition, Scope]:
    """The function's definition without the calls that TensorFlow would inline, and its outermost scope."""
    root = _scope_tree(Scope(function), function.outline.jit)
    source = function.definition
    if not root.callees:
        root.slots, root.nodes = list(range(len(source.dtypes))), {node.name: node for node in source.nodes}
        return source, root
    proto = execution.FunctionDef(signature=source.proto.signature, attr=source.proto.attr)
    proto.MergeFrom(execution.FunctionDef(arg_attr=source.proto.arg_attr, control_ret=source.proto.control_ret))
    spellings: dict[Scope, list[str]] = {}
    _write(FunctionWriter(proto), root, source.spellings[: source.argument_count], [], "", spellings)
    for result, slot in zip(proto.signature.output_arg, source.results, strict=True):
        proto.ret[result.name] = spellings[root][slot]
    definition = Definition(proto, (), function.library.signature_of)
    by_name = {node.proto.name: node for node in definition.nodes}
    for scope in root.with_callees():
        scope.slots = [definition.slots[spelling] for spelling in spellings[scope]]
        _find_nodes(scope, by_name)
    return definition, root


def _scope_tree(scope: Scope, under_xla: bool) -> Scope:
    library = scope.function.library
    for node in scope.function.definition.nodes:
        if node.op in ops.CALLS and library.inlines_calls:
            callee = library[node.bodies[0]]
            if not callee.obstacle and (under_xla or execution.is_inlined(node.proto, callee.definition.proto)):
                # It starts as TensorFlow's own prefix does, because the optimizer orders the terms of a sum by name.
                inner = Scope(callee, scope, scope.depth + 1, f"{scope.prefix}{node.proto.name}/tf_dap_call/")
                scope.callees[node] = _scope_tree(inner, under_xla)
    return scope


def _write(
    writer: FunctionWriter,
    scope: Scope,
    arguments: list[str],
    start: list[str],
    device: str,
    spellings: dict[Scope, list[str]],
) -> None:
    """Write a scope's nodes. The control edges are those of TensorFlow's inliner, for they affect what is fused."""
    source = scope.function.definition
    own = spellings[scope] = [*arguments, *(scope.prefix + name for name in source.spellings[len(arguments) :])]
    for node, callee in scope.callees.items():
        for index, slot in enumerate(node.outputs):
            own[slot] = f"{_edge(callee, 'output', index)}:output:0"
    for node in source.nodes:
        after = [f"^{scope.prefix}{earlier.proto.name}" for earlier in node.after]
        after += start if node.op in ops.CALLS or not (node.inputs or after) else []
        if node in scope.callees:
            _write_call(writer, scope, node, after, _merged(device, node.proto.device), spellings)
            continue
        copy = writer.copy(node.proto, [*(own[slot] for slot in node.inputs), *after], scope.prefix)
        if scope.caller:
            copy.device = _merged(device, copy.device)
            execution.rename_colocations(copy, scope.prefix)


def _write_call(
    writer: FunctionWriter, scope: Scope, call: Node, after: list[str], device: str, spellings: dict[Scope, list[str]]
) -> None:
    callee = scope.callees[call]
    source, prefix = callee.function.definition, callee.prefix
    writer.node("NoOp", after).name = f"{prefix}tf_dap_start"
    start = [f"^{prefix}tf_dap_start"] if after else []
    for index, slot in enumerate(call.inputs):
        passed = writer.node("Identity", [spellings[scope][slot], *start], T=source.dtypes[index])
        passed.name = _edge(callee, "input", index)
    _write(
        writer,
        callee,
        [f"{_edge(callee, 'input', i)}:output:0" for i in range(len(call.inputs))],
        start,
        device,
        spellings,
    )
    for index, slot in enumerate(source.results):
        writer.node("Identity", [spellings[callee][slot]], T=source.dtypes[slot]).name = _edge(callee, "output", index)
    required = [f"^{prefix}{name}" for name in sorted(source.proto.control_ret.values())]
    writer.node("NoOp", required or start).name = scope.prefix + call.proto.name  # for those that wait for the call


def _merged(outer: str, inner: str) -> str:
    return (
        tf.DeviceSpec.from_string(outer).make_merged_spec(tf.DeviceSpec.from_string(inner)).to_string()
        if outer
        else inner
    )


def _find_nodes(scope: Scope, by_name: dict[str, Node]) -> None:
    for own in scope.function.definition.nodes:
        node = by_name[scope.prefix + own.proto.name]
        if callee := scope.callees.get(own):
            callee.entry = [by_name[f"{callee.prefix}tf_dap_start"]]
            callee.entry += (by_name[_edge(callee, "input", index)] for index in range(len(own.inputs)))
            callee.exit = [*(by_name[_edge(callee, "output", index)] for index in range(len(own.outputs))), node]
            first = scope.slots[own.outputs[0]] if own.outputs else 0
            inputs, outputs = [scope.slots[slot] for slot in own.inputs], range(first, first + len(own.outputs))
            node = callee.call = replace(own, inputs=inputs, outputs=outputs, after=[])
        node.name, node.op = own.name, own.op
        scope.nodes[own.name] = node


def _edge(callee: Scope, side: str, index: int) -> str:
    """The name of an Identity that leads into or out of a call. It sorts as TensorFlow's own does."""
    return f"Func/{callee.prefix}{side}/_{index:04}"
