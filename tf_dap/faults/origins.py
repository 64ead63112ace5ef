"""Works out where each non-finite value of one call comes from."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dap.faults import blame
from tf_dap.faults.blame import DELIBERATE, Blame
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.walk import checksum
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.scope import Scope

_BATCHES = ("Iterator", "MultiDeviceIterator", "OptionalGetValue", "QueueDequeue", "DatasetToSingleElement")
_VARIABLE_READS = ("ReadVariableOp", "ResourceGather")
_CARRIERS = ("TensorArray", "StackPop", "TensorList", "OptionalGetValue")


class Cause(enum.Enum):
    OP = enum.auto()  # from finite inputs
    MASK = enum.auto()  # from an Inf that was meant
    BATCH = enum.auto()
    VARIABLE = enum.auto()
    UNTRACED = enum.auto()  # the op's inputs are gone


@dataclass(eq=False)
class Origin:
    cause: Cause
    scope: Scope
    slot: Slot
    user: tuple[Scope, Node] | None = None  # of a value that came from outside, the first op that took it


class Origins:
    def __init__(self, look_inside: Callable[[Node, Scope], Iterable[Any] | None], variables_are_damaged: bool) -> None:
        """`look_inside` walks a node's functions again, and gives its outputs."""
        self._look_inside = look_inside
        self._variables_are_damaged = variables_are_damaged
        self.found: list[Origin] = []
        self._by_slot: dict[tuple[Scope, Slot], Blame | None] = {}
        self._by_tensor: dict[int, tuple[Any, Blame]] = {}
        self._constants: set[tuple[Scope, Slot]] = set()

    def at(self, scope: Scope, slots: Iterable[Slot]) -> list[Origin]:
        numbers = {number for slot in slots if (found := self.blame(scope, slot)) for number in found.origins()}
        return [self.found[number] for number in sorted(numbers)]

    def examine(self, scope: Scope, nodes: Iterable[Node]) -> None:
        """In order. Only the outputs that the scope holds are looked at."""
        for node in _after_partners(scope, nodes) if scope.plan.partners else nodes:
            partners = next((group for group in scope.plan.partners if node in group), (node,))
            inputs = [self.blame(scope, slot) for partner in partners for slot in partner.operands]
            for origin in self.at(scope, node.operands) if any(inputs) else ():
                if origin.user is None or (not _has_line(*origin.user) and _has_line(scope, node)):
                    origin.user = scope.snapshot(), node
            if not node.stateful and all(self._is_constant(scope, slot) for slot in node.inputs):
                self._constants.update((scope, slot) for slot in node.outputs)
            if not (node.bodies and self._examine_inside(scope, node, inputs)):
                for slot in node.outputs:
                    self._note(scope, slot, self._of_output(scope, node, slot, inputs))

    def blame(self, scope: Scope, slot: Slot) -> Blame | None:
        if (scope, slot) not in self._by_slot:
            node = scope.plan.definition.producers[slot]
            if node and node.op != "Const":
                is_plumbing = node.op.endswith(("Enter", "NextIteration"))
                return self.blame(scope, node.inputs[0]) if is_plumbing else None
            self._note(scope, slot, self._of_constant(scope, slot) if node else self._of_argument(scope, slot))
        return self._by_slot[scope, slot]

    def forget(self, scope: Scope) -> None:
        """Its results are still known, by the tensors themselves."""
        for slot in range(len(scope.plan.definition.dtypes)):
            self._by_slot.pop((scope, slot), None)
            self._constants.discard((scope, slot))

    def _note(self, scope: Scope, slot: Slot, found: Blame | None) -> None:
        self._by_slot[scope, slot] = found
        if found and (tensor := scope.values.get(slot)) is not None:
            self._by_tensor[id(tensor)] = tensor, found

    def _known(self, tensor: Any) -> Blame | None:
        return self._by_tensor.get(id(tensor), (None, None))[1]

    def _new(self, cause: Cause, scope: Scope, slot: Slot) -> int:
        self.found.append(Origin(cause, scope.snapshot(), slot))
        return len(self.found) - 1

    def _is_constant(self, scope: Scope, slot: Slot) -> bool:
        return scope.plan.definition.is_constant(slot) or (scope, slot) in self._constants

    def _of_constant(self, scope: Scope, slot: Slot) -> Blame | None:
        if not checksum.applies_to(scope.plan.definition.dtypes[slot]) or blame.is_finite(tensor := scope.value(slot)):
            return None
        return blame.of_source(tensor, lambda: DELIBERATE, lambda: DELIBERATE)

    def _of_argument(self, scope: Scope, slot: Slot) -> Blame | None:
        tensor = scope.values.get(slot)
        if tensor is None or (known := self._known(tensor)) or not _is_bad(tensor):
            return None if tensor is None else known
        if scope.parent and (earlier := self._earliest_or(self._meant_by_caller(scope))):
            return earlier
        is_captured = scope.plan.name_of(slot) in scope.plan.function.trace.constants
        return self._from_outside(Cause.BATCH, scope, slot, inf_is_meant=is_captured or _is_mask(tensor))

    def _meant_by_caller(self, scope: Scope) -> Blame | None:
        parent, via = scope.parent, scope.via
        return blame.joined([self.blame(parent, slot) for slot in via.operands]) if parent and via else None

    def _earliest_or(self, otherwise: Blame | None) -> Blame | None:
        """For a value that has been somewhere that a session's probes cannot see."""
        return Blame(np.int32(0), np.int32(0)) if self.found else otherwise

    def _from_outside(self, cause: Cause, scope: Scope, slot: Slot, inf_is_meant: bool) -> Blame:
        def origin() -> int:
            return self._new(cause, scope, slot)

        return blame.of_source(scope.values[slot], origin, (lambda: DELIBERATE) if inf_is_meant else origin)

    def _of_output(self, scope: Scope, node: Node, slot: Slot, inputs: list[Blame | None]) -> Blame | None:
        definition, tensor = scope.plan.definition, scope.values.get(slot)
        if definition.dtypes[slot] == tf.variant or (tensor is None and node.op.endswith(("Enter", "NextIteration"))):
            return self._known(tensor) or blame.joined(inputs)
        if tensor is None or not _is_bad(tensor):
            return None
        if known := self._known(tensor):
            return known
        if not any(inputs):
            if node.op.startswith(_VARIABLE_READS) or not definition.references.isdisjoint(node.inputs):
                return self._from_outside(Cause.VARIABLE, scope, slot, inf_is_meant=not self._variables_are_damaged)
            if (node.bodies or node.op.startswith(_CARRIERS)) and (earlier := self._earliest_or(None)):
                return earlier
            if node.op.startswith(_BATCHES):
                return self._from_outside(Cause.BATCH, scope, slot, inf_is_meant=_is_mask(tensor))
            if (scope, slot) in self._constants:
                return self._from_outside(Cause.OP, scope, slot, inf_is_meant=True)
        condition = None
        with contextlib.suppress(NotAvailable):
            condition = scope.value(node.inputs[0]) if node.op.startswith("Select") else None
        cause = Cause.UNTRACED if self._has_lost_inputs(scope, node) else Cause.MASK if _has_mask(inputs) else Cause.OP
        return blame.through(node.op, inputs, condition, tensor, lambda: self._new(cause, scope, slot))

    def _has_lost_inputs(self, scope: Scope, node: Node) -> bool:
        definition = scope.plan.definition
        floats = (slot for slot in node.inputs if checksum.applies_to(definition.dtypes[slot]))
        lost = (slot for slot in floats if slot not in scope.values and not definition.is_constant(slot))
        return bool(node.bodies) or any(not (p := definition.producers[s]) or not p.op.endswith("Enter") for s in lost)

    def _examine_inside(self, scope: Scope, node: Node, inputs: list[Blame | None]) -> bool:
        held = [(slot, scope.values[slot]) for slot in node.outputs if slot in scope.values]
        carried = blame.joined(inputs)
        if (carried and carried.nans < DELIBERATE) or not any(t.dtype == tf.variant or _is_bad(t) for _, t in held):
            return False
        if (outputs := self._look_inside(node, scope)) is None:
            return False
        for slot, tensor in zip(node.outputs, outputs, strict=True):
            self._note(scope, slot, self._known(tensor))
        return True


def _after_partners(scope: Scope, nodes: Iterable[Node]) -> list[Node]:
    """A collective op also takes what its partners are given, which may be computed after it, and its users wait."""
    plan = scope.plan
    due = {node: max(map(plan.index.__getitem__, group)) for group in plan.partners for node in group}
    ordered = list(nodes)
    for node in ordered:
        due[node] = max([due.get(node, plan.index[node]), *(due.get(n, 0) for n in plan.definition.predecessors(node))])
    return sorted(ordered, key=due.__getitem__)


def _is_bad(tensor: Any) -> bool:
    return checksum.applies_to(tensor.dtype) and not blame.is_finite(tensor)


def _is_mask(tensor: Any) -> bool:
    array = blame.elements(tensor)
    return bool(((array == 0) | (array == -np.inf)).all())


def _has_mask(inputs: list[Blame | None]) -> bool:
    return any(found and (found.infs == DELIBERATE).any() for found in inputs)


def _has_line(scope: Scope, node: Node) -> bool:
    return bool(scope.stack(scope.plan.sites[node]))
