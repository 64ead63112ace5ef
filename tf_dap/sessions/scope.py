"""The tensors that the probes of one run have brought."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tf_dap.sessions.clones import Clone
from tf_dap.sessions.probes import Probe, Purpose
from tf_dap.sessions.regions import Region
from tf_dap.source_map.events import Call
from tf_dap.source_map.snapshots import NotAvailable, Ref, Refused
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.scope import Scope


class ProbedScope(Scope):
    def __init__(self, clone: Clone, parent: Scope | None, read_variable: Callable[[str], Any]) -> None:
        super().__init__(clone.layout.plan, (), parent, clone.via)
        self._regions = clone.layout.regions
        self._read_variable = read_variable
        self._arrived: list[Probe] = []

    def arrive(self, probe: Probe, tensors: Sequence[Any]) -> None:
        while self.begins_new_pass(probe):
            for slot in self._arrived.pop().taps:
                self.values.pop(slot, None)
        self._arrived.append(probe)
        self.values.update(zip((*probe.taps, *probe.returns), tensors, strict=True))
        self.position = probe.position

    def begins_new_pass(self, probe: Probe) -> bool:
        return bool(self._arrived) and self._arrived[-1].number >= probe.number

    def has_run(self, node: Node) -> bool:
        return self._regions.of_node[node].holds(self._region) and not node.op.endswith("Switch")

    def _is_block_of(self, inner: Call, outer: Call) -> bool:
        """A graph and its functions are recorded apart, so one call of the user's can have two records."""
        return inner is outer or (inner.function is outer.function and self.depth == 1)

    def snapshot(self) -> Scope:
        frozen = copy.copy(self)
        frozen.values, frozen._arrived = dict(self.values), []
        return frozen

    @contextlib.contextmanager
    def standing_at(self, node: Node) -> Iterator[None]:
        self._arrived.append(Probe(Purpose.TAP, self.plan.index[node], self._regions.of_node[node], []))
        try:
            with super().standing_at(node):
                yield
        finally:
            self._arrived.pop()

    @property
    def _region(self) -> Region:
        return self._arrived[-1].region

    def value(self, slot: Slot) -> Any:
        node = self.plan.definition.producers[slot]
        if node and slot in self.plan.definition.references:
            return self._read_variable(node.name)
        return self.value(node.inputs[0]) if node and self._passes_on(slot) else super().value(slot)

    def _is_at_hand(self, slot: Slot) -> bool:
        return self._passes_on(slot) or super()._is_at_hand(slot)

    def _passes_on(self, slot: Slot) -> bool:
        node = self.plan.definition.producers[slot]
        return bool(node and slot not in self.values and node.op in ("Enter", "Switch"))

    def _objection(self, node: Node) -> str | None:
        if not self._regions.of_node[node].holds(self._region) and self.has_passed(node):
            return "it belongs to a branch or loop that is not running"
        if node.stateful or not self.plan.definition.references.isdisjoint(node.inputs):
            return f"its {node.op} op can run only in the session"
        return super()._objection(node)

    def tensor(self, ref: Ref) -> Any:
        if ref.is_variable:
            return self._read_variable(ref.name)
        slot = self.plan.slot_of(ref)
        if slot is None and self.parent is None:
            raise NotAvailable("this run neither feeds nor computes it")
        if slot is not None and ref.slot is None and not self._regions.of_slot[slot].holds(self._region):
            raise NotAvailable("it belongs to a branch or loop that is not running")
        if slot is None and self.parent:
            return self.parent.tensor(ref)
        return super().tensor(ref)

    def fit(self, ref: Ref, value: object, index: tuple[Any, ...] = ()) -> Any:
        if ref.is_variable:
            raise Refused("it is a variable, which only the session can assign")
        if self.plan.slot_of(ref) not in self._arrived[-1].returns:
            raise Refused("it is a constant, comes from outside this branch or loop, or has no more use in this run")
        return super().fit(ref, value, index)
