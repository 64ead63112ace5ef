"""Compiles some nodes of a function into a function of their own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tf_dap.tf_internals import execution
from tf_dap.walk import checksum
from tf_dap.walk.definition import Definition, Node, Slot
from tf_dap.walk.drafts import Draft, add_result

CHECKSUM: Slot = -1


@dataclass(frozen=True, slots=True)
class Stretch:
    name: str
    inputs: list[Slot]
    outputs: list[Slot]


def compile_nodes(
    source: Definition,
    nodes: Sequence[Node],
    outputs: Sequence[Slot],
    must_run: Collection[Node] = (),
    fed: Collection[Slot] = (),
    summed: Sequence[Slot] = (),
) -> Stretch:
    """Constants are copied in, so that they still fold, unless they are among the `fed` slots.

    With `summed`, a last output is finite if all of those tensors are.
    """
    builder = _Builder(source)
    inside = set(nodes)
    spellings: dict[Slot, str] = {}

    def spell(slot: Slot) -> str:
        if slot not in spellings:
            producer = source.producers[slot]
            if producer in inside and slot not in fed:
                spellings[slot] = source.spellings[slot]
            elif producer and producer.op == "Const" and slot not in fed:
                builder.copy(producer, [])
                spellings[slot] = source.spellings[slot]
            else:
                spellings[slot] = builder.add_argument(slot)
        return spellings[slot]

    for node in nodes:
        control = [f"^{earlier.proto.name}" for earlier in node.after if earlier in inside]
        builder.copy(node, [*map(spell, node.inputs), *control], must_run=node in must_run)
    if summed:
        spellings[CHECKSUM] = checksum.add_nodes(builder.proto, [(spell(slot), source.dtypes[slot]) for slot in summed])
    return builder.register([(slot, spell(slot)) for slot in (*outputs, *[CHECKSUM] * bool(summed))])


def compile_alone(source: Definition, node: Node, edit: Callable[[Any], None] | None = None) -> Stretch:
    """One node, taking an argument for each of its inputs. `edit` may change the FunctionDef."""
    builder = _Builder(source)
    builder.copy(node, [builder.add_argument(slot, shaped=False) for slot in node.inputs], must_run=True)
    if edit:
        edit(builder.proto)
    return builder.register([(slot, source.spellings[slot]) for slot in node.outputs])


def dtypes_of(source: Definition, slots: Iterable[Slot]) -> list[int]:
    return [checksum.DTYPE if slot == CHECKSUM else source.dtypes[slot] for slot in slots]


class _Builder(Draft):
    def __init__(self, source: Definition) -> None:
        super().__init__(source, "part")

    def copy(self, node: Node, inputs: list[str], must_run: bool = False) -> None:
        copy: Any = self.proto.node_def.add()
        copy.CopyFrom(node.proto)
        copy.input[:] = inputs
        self.proto.signature.is_stateful |= node.stateful
        if must_run:
            self.require(copy)

    def register(self, outputs: list[tuple[Slot, str]]) -> Stretch:
        slots = [slot for slot, _ in outputs]
        for (_, spelling), dtype in zip(outputs, dtypes_of(self._source, slots), strict=True):
            add_result(self.proto, spelling, dtype)
        execution.drop_outside_colocations(self.proto)
        execution.register(self.proto)
        return Stretch(self.proto.signature.name, self.inputs, slots)
