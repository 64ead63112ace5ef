"""Works out where each non-finite value of one call comes from."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_dap.engine.target import Activation
from tf_dap.faults import blame
from tf_dap.faults.blame import DELIBERATE, Blame
from tf_dap.faults.checks import can_be_nan
from tf_dap.graph.definition import Node, Slot
from tf_dap.source_map.snapshots import NotAvailable

_BATCHES = ("Iterator", "MultiDeviceIterator", "OptionalGetValue", "QueueDequeue", "DatasetToSingleElement")
_VARIABLE_READS = ("ReadVariableOp", "ResourceGather")
_CARRIERS = ("TensorArray", "StackPop", "TensorList", "OptionalGetValue")


class Cause(enum.Enum):
    """How a bad element came about."""

    OP = enum.auto()  # from finite inputs
    MASK = enum.auto()  # from an Inf that was meant
    BATCH = enum.auto()
    VARIABLE = enum.auto()
    UNTRACED = enum.auto()  # the op's inputs are gone


@dataclass(eq=False)
class Origin:
    """The tensor in which some bad elements began."""

    number: int  # origins are found in the order in which they happen
    cause: Cause
    activation: Activation
    slot: Slot
    user: tuple[Activation, Node] | None = None  # of a value that came from outside, the first op that took it


class Origins:
    """Knows, for each tensor that has been examined, which origin each bad element has."""

    def __init__(
        self, look_inside: Callable[[Node, Activation], Iterable[object] | None], variables_are_damaged: bool
    ) -> None:
        """`look_inside` runs a node's functions again, and gives its outputs."""
        self._look_inside = look_inside
        self._variables_are_damaged = variables_are_damaged
        self.found: list[Origin] = []
        self._by_slot: dict[tuple[Activation, Slot], Blame | None] = {}
        self._by_tensor: dict[int, tuple[object, Blame]] = {}
        self._constants: set[tuple[Activation, Slot]] = set()

    def at(self, activation: Activation, slots: Iterable[Slot]) -> list[Origin]:
        numbers = {number for slot in slots if (found := self.blame(activation, slot)) for number in found.origins()}
        return [self.found[number] for number in sorted(numbers)]

    def examine(self, activation: Activation, nodes: Iterable[Node]) -> None:
        """Go through some nodes in order. Only the outputs that need no computing are looked at."""
        for node in _after_partners(activation, nodes) if activation.plan.partners else nodes:
            partners = next((group for group in activation.plan.partners if node in group), (node,))
            inputs = [self.blame(activation, slot) for partner in partners for slot in partner.operands]
            for origin in self.at(activation, node.operands) if any(inputs) and node in activation.plan.scopes else ():
                if origin.user is None or (not _has_line(*origin.user) and _has_line(activation, node)):
                    origin.user = activation.snapshot(), node
            if not node.stateful and all(self._is_constant(activation, slot) for slot in node.inputs):
                self._constants.update((activation, slot) for slot in node.outputs)
            if not (node.bodies and self._examine_inside(activation, node, inputs)):
                for slot in node.outputs:
                    self._note(activation, slot, self._of_output(activation, node, slot, inputs))

    def blame(self, activation: Activation, slot: Slot) -> Blame | None:
        if (activation, slot) not in self._by_slot:
            node = activation.plan.definition.producers[slot]
            if node and node.op != "Const":
                is_plumbing = node.op.endswith(("Enter", "NextIteration"))
                return self.blame(activation, node.inputs[0]) if is_plumbing else None
            self._note(
                activation, slot, self._of_constant(activation, slot) if node else self._of_argument(activation, slot)
            )
        return self._by_slot[activation, slot]

    def hand_on(self, activation: Activation, slot: Slot, tensor: object) -> None:
        """Note that a tensor which has left an activation is that slot's."""
        if found := self.blame(activation, slot):
            self._by_tensor[id(tensor)] = tensor, found

    def forget(self, activation: Activation) -> None:
        """Drop what is known by slot. The results are still known by the tensors themselves."""
        for slot in range(len(activation.plan.definition.dtypes)):
            self._by_slot.pop((activation, slot), None)
            self._constants.discard((activation, slot))

    def _note(self, activation: Activation, slot: Slot, found: Blame | None) -> None:
        self._by_slot[activation, slot] = found
        if found and (tensor := activation.peek(slot)) is not None:
            self._by_tensor[id(tensor)] = tensor, found

    def _known(self, tensor: object) -> Blame | None:
        return self._by_tensor.get(id(tensor), (None, None))[1]

    def _new(self, cause: Cause, activation: Activation, slot: Slot) -> int:
        self.found.append(Origin(len(self.found), cause, activation.snapshot(), slot))
        return len(self.found) - 1

    def _is_constant(self, activation: Activation, slot: Slot) -> bool:
        return activation.plan.definition.is_constant(slot) or (activation, slot) in self._constants

    def _of_constant(self, activation: Activation, slot: Slot) -> Blame | None:
        if not can_be_nan(activation.plan.definition.dtypes[slot]) or blame.is_finite(tensor := activation.value(slot)):
            return None
        return blame.of_source(tensor, lambda: DELIBERATE, lambda: DELIBERATE)

    def _of_argument(self, activation: Activation, slot: Slot) -> Blame | None:
        tensor = activation.peek(slot)
        if tensor is None or (known := self._known(tensor)) or not _is_bad(tensor):
            return None if tensor is None else known
        if activation.parent and (earlier := self._earliest_or(self._meant_by_caller(activation))):
            return earlier
        is_captured = activation.plan.name_of(slot) in activation.plan.function.trace.constants
        return self._from_outside(Cause.BATCH, activation, slot, inf_is_meant=is_captured or _is_mask(tensor))

    def _meant_by_caller(self, activation: Activation) -> Blame | None:
        parent, via = activation.parent, activation.via
        return blame.joined([self.blame(parent, slot) for slot in via.operands]) if parent and via else None

    def _earliest_or(self, otherwise: Blame | None) -> Blame | None:
        """For a value that has been somewhere that a session's probes cannot see."""
        return Blame(np.int32(0), np.int32(0)) if self.found else otherwise

    def _from_outside(self, cause: Cause, activation: Activation, slot: Slot, inf_is_meant: bool) -> Blame:
        def origin() -> int:
            return self._new(cause, activation, slot)

        return blame.of_source(activation.value(slot), origin, (lambda: DELIBERATE) if inf_is_meant else origin)

    def _of_output(self, activation: Activation, node: Node, slot: Slot, inputs: list[Blame | None]) -> Blame | None:
        definition, tensor = activation.plan.definition, activation.peek(slot)
        if definition.dtypes[slot] == tf.variant or (tensor is None and node.op.endswith(("Enter", "NextIteration"))):
            return self._known(tensor) or blame.joined(inputs)
        if tensor is None or not _is_bad(tensor):
            return None
        if known := self._known(tensor):
            return known
        if not any(inputs):
            if node.op.startswith(_VARIABLE_READS) or not definition.references.isdisjoint(node.inputs):
                return self._from_outside(
                    Cause.VARIABLE, activation, slot, inf_is_meant=not self._variables_are_damaged
                )
            if (node.bodies or node.op.startswith(_CARRIERS)) and (earlier := self._earliest_or(None)):
                return earlier
            if node.op.startswith(_BATCHES):
                return self._from_outside(Cause.BATCH, activation, slot, inf_is_meant=_is_mask(tensor))
            if (activation, slot) in self._constants:
                return self._from_outside(Cause.OP, activation, slot, inf_is_meant=True)
        condition = None
        with contextlib.suppress(NotAvailable):
            condition = activation.value(node.inputs[0]) if node.op.startswith("Select") else None
        cause = (
            Cause.UNTRACED if self._has_lost_inputs(activation, node) else Cause.MASK if _has_mask(inputs) else Cause.OP
        )
        return blame.through(node.op, inputs, condition, tensor, lambda: self._new(cause, activation, slot))

    def _has_lost_inputs(self, activation: Activation, node: Node) -> bool:
        definition = activation.plan.definition
        floats = (slot for slot in node.inputs if can_be_nan(definition.dtypes[slot]))
        lost = (slot for slot in floats if activation.peek(slot) is None and not definition.is_constant(slot))
        return bool(node.bodies) or any(not (p := definition.producers[s]) or not p.op.endswith("Enter") for s in lost)

    def _examine_inside(self, activation: Activation, node: Node, inputs: list[Blame | None]) -> bool:
        plan, carried = activation.plan, blame.joined(inputs)
        used = [slot for slot in node.outputs if slot in plan.used]
        held = (tensor for slot in used if (tensor := activation.peek(slot)) is not None)
        is_suspect = any(plan.definition.dtypes[slot] == tf.variant for slot in used) or any(map(_is_bad, held))
        if node not in plan.state.writes and (not is_suspect or (carried and carried.nans < DELIBERATE)):
            return False
        if (outputs := self._look_inside(node, activation)) is None:
            return False
        for slot, output in zip(node.outputs, outputs, strict=True):
            self._note(activation, slot, self._known(output))
        return True


def _after_partners(activation: Activation, nodes: Iterable[Node]) -> list[Node]:
    """A collective op also takes what its partners are given, which may be computed after it, and its users wait."""
    plan = activation.plan
    due = {node: max(map(plan.index.__getitem__, group)) for group in plan.partners for node in group}
    ordered = list(nodes)
    for node in ordered:
        due[node] = max([due.get(node, plan.index[node]), *(due.get(n, 0) for n in plan.definition.predecessors(node))])
    return sorted(ordered, key=due.__getitem__)


def _is_bad(tensor: tf.Tensor) -> bool:
    return can_be_nan(tensor.dtype) and not blame.is_finite(tensor)


def _is_mask(tensor: tf.Tensor) -> bool:
    array = blame.elements(tensor)
    return bool(((array == 0) | (array == -np.inf)).all())


def _has_mask(inputs: list[Blame | None]) -> bool:
    return any(found and (found.infs == DELIBERATE).any() for found in inputs)


def _has_line(activation: Activation, node: Node) -> bool:
    return bool(activation.target_at(node).stack(activation.plan.sites[node]))
