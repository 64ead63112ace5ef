"""A FunctionDef with its tensors numbered. Unlike a Python graph, it never changes or gets dismantled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tf_dap.graph import ops
from tf_dap.tf_internals import execution
from tf_dap.tf_internals.execution import AttrValue, FunctionDef, NodeDef, OpDef

SignatureOf: TypeAlias = Callable[[str], OpDef]
Slot: TypeAlias = int
"""A tensor of one function. The arguments come first."""


@dataclass(eq=False, slots=True)
class Node:
    """One op of a function."""

    proto: NodeDef
    name: str  # in the graph; a FunctionDef renames some
    op: str
    outputs: range
    stateful: bool
    bodies: list[str]  # the functions of a call, branch or loop
    inputs: list[Slot] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)  # control inputs
    scan: Node | None = None  # of a `for` over a dataset. Its body counts as this node's.

    @property
    def operands(self) -> list[Slot]:
        """The inputs as the user knows them: without a counter that we added, and a dataset loop's own."""
        if self.op != self.proto.op:
            return self.inputs[2:]
        return self.scan.inputs if self.scan else self.inputs


class Definition:
    """A parsed FunctionDef. `names` are its nodes' names in the graph that it was made from."""

    def __init__(
        self, proto: FunctionDef, names: Sequence[str] = (), signature_of: SignatureOf = execution.signature_of
    ) -> None:
        self._signature_of = signature_of
        self.proto = proto
        self.name: str = proto.signature.name
        arguments = proto.signature.input_arg
        self.argument_count = len(arguments)
        self.spellings: list[str] = [argument.name for argument in arguments]
        """How the FunctionDef refers to each slot."""
        self.dtypes: list[int] = [argument.type for argument in arguments]
        self.producers: list[Node | None] = [None] * len(arguments)
        self.references: set[Slot] = set()
        """The outputs that are TensorFlow 1 variables themselves, not values."""
        self.nodes = [self._add(node) for node in proto.node_def]
        for node, name in zip(self.nodes, names, strict=False):
            node.name = name

        self.slots = slots = {spelling: slot for slot, spelling in enumerate(self.spellings)}
        by_name = {node.proto.name: node for node in self.nodes}
        for node in self.nodes:
            for source in node.proto.input:
                if not source.startswith("^"):
                    node.inputs.append(slots[source])
                elif source[1:] in by_name:  # else an argument, which is always ready
                    node.after.append(by_name[source[1:]])
        self.results = [slots[proto.ret[result.name]] for result in proto.signature.output_arg]
        self.must_run = {by_name[name] for name in proto.control_ret.values()}
        for node in self.nodes:
            if node.op == "ReduceDataset":
                self._adopt_loop(node)
        for node in self.nodes:
            if node.op == "ScanDataset":
                node.bodies = []

    def _add(self, proto: NodeDef) -> Node:
        signature = self._signature_of(proto.op)
        first = len(self.spellings)
        for output in signature.output_arg:
            for index, dtype in enumerate(_dtypes(proto, signature, output)):
                if output.is_ref:
                    self.references.add(len(self.spellings))
                self.spellings.append(f"{proto.name}:{output.name}:{index}")
                self.dtypes.append(dtype)
        stateful = signature.is_stateful or any(argument.is_ref for argument in signature.input_arg)
        outputs = range(first, len(self.spellings))
        node = Node(proto, proto.name, proto.op, outputs, stateful, ops.bodies(proto))
        self.producers.extend([node] * len(node.outputs))
        return node

    def _adopt_loop(self, drain: Node) -> None:
        """Make a ReduceDataset op stand for the `for` loop that it drains, if it drains one."""
        source = self.producers[drain.inputs[0]]
        if source and source.op == "TakeWhileDataset":
            source = self.producers[source.inputs[0]]
        if source and ops.is_dataset_loop(source.proto):
            drain.scan, drain.bodies = source, source.bodies

    def predecessors(self, node: Node) -> Iterator[Node]:
        yield from filter(None, (self.producers[slot] for slot in node.inputs))
        yield from node.after

    def through_identities(self, slot: Slot) -> Slot:
        while (node := self.producers[slot]) and node.op == "Identity":
            slot = node.inputs[0]
        return slot

    def is_constant(self, slot: Slot) -> bool:
        producer = self.producers[slot]
        return producer is not None and producer.op == "Const"


def argument_dtypes(node: NodeDef, signature: OpDef, arguments: Sequence[OpDef.ArgDef]) -> list[int]:
    return [dtype for argument in arguments for dtype in _dtypes(node, signature, argument)]


def _dtypes(node: NodeDef, signature: OpDef, output: OpDef.ArgDef) -> list[int]:
    def attribute(name: str) -> AttrValue:
        if name in node.attr:
            return node.attr[name]
        return next(declared.default_value for declared in signature.attr if declared.name == name)

    if output.type_list_attr:
        return list(attribute(output.type_list_attr).list.type)
    dtype = attribute(output.type_attr).type if output.type_attr else output.type
    return [dtype] * (attribute(output.number_attr).i if output.number_attr else 1)
