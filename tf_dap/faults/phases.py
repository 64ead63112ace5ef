"""Splits a stretch so that each write waits until what it writes has been checked."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from tf_dap.faults import norms
from tf_dap.source_map.breakpoints import FaultFilters
from tf_dap.source_map.events import Event
from tf_dap.walk import chain, checksum, ops, xla
from tf_dap.walk.chain import Chain, Link
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.plan import Plan
from tf_dap.walk.stretch import Stretch, compile_nodes


@dataclass(frozen=True)
class Phase:
    nodes: list[Node]
    stretch: Stretch | None
    checked: list[Slot]
    written: frozenset[Slot]  # variables
    stale_reads: list[Slot]  # of those. Holding on to one would force a copy in place of an update.


def phases_of(plan: Plan, start: int, stop: int, fed: frozenset[Slot], filters: FaultFilters) -> list[Phase]:
    key = "phases", start, stop, fed, filters.nan, filters.op_errors
    return plan.function.cached(key, lambda: _Splitter(plan, start, stop, filters).phases(fed))


def chain_of(plan: Plan, start: int, stop: int, fed: frozenset[Slot], filters: FaultFilters) -> Chain | None:
    """All the phases in one call, if that loses nothing that a stop would need."""

    def join() -> Chain | None:
        phases = phases_of(plan, start, stop, fed, filters)
        stretches = [phase.stretch for phase in phases if phase.stretch]
        if not 1 < len(stretches) == len(phases) or plan.function.has_collectives:
            return None
        if filters.op_errors and not _only_first_can_fail(plan, phases):
            return None
        stale = {slot for phase in phases for slot in phase.stale_reads}
        kept = plan.irreplaceable - stale if stop < len(plan.steps) else ()
        outputs = [slot for s in stretches for slot in s.outputs if slot in kept or plan.is_needed(slot, stop)]
        return chain.join(plan.function, [*map(Link, stretches)], outputs)

    return chain.cached(plan.function, ("chain", start, stop, fed, filters.nan, filters.op_errors), join)


def _only_first_can_fail(plan: Plan, phases: list[Phase]) -> bool:
    """A failed call gives nothing back, so later phases may hold only an optimizer's or a metric's arithmetic."""
    nodes = [node for phase in phases for node in phase.nodes]
    held = {node for node in nodes if is_held_back(plan, node)}
    if any(plan.function.is_effect(node) for node in nodes if node not in held):
        return False
    updating = {plan.sites[node] for node in held}
    later = (node for phase in phases[1:] for node in phase.nodes if node.op not in ("NoOp", "Identity"))
    return all(plan.sites[node] in updating and not (node.bodies or xla.uses_indices(node.op)) for node in later)


def is_held_back(plan: Plan, node: Node) -> bool:
    """An effect whose outputs nothing waits for, such as a write or a print."""
    if not plan.function.is_effect(node) or ops.is_collective(node.op):
        return False
    return ops.writes_variable(node.op) or plan.used.isdisjoint(node.outputs)


def sinks_of(plan: Plan, node: Node) -> list[Slot]:
    """The values that a node would put into a variable."""
    is_write = ops.writes_variable(node.op) or (node.bodies and plan.function.is_effect(node))
    operands = node.inputs if is_write else []
    return [
        s for s in operands if checksum.applies_to(plan.definition.dtypes[s]) and s not in plan.definition.references
    ]


class _Splitter:
    def __init__(self, plan: Plan, start: int, stop: int, filters: FaultFilters) -> None:
        self._plan, self._start, self._stop, self._filters = plan, start, stop, filters
        self._steps = [
            s for s in plan.steps[start:stop] if isinstance(s, Event) or (s in plan.live and s.op != "Const")
        ]
        self._nodes = [step for step in self._steps if isinstance(step, Node)]
        self._held = {node for node in self._nodes if is_held_back(plan, node)}
        self._level: dict[Node, int] = {}  # the phase that each node is in
        self._as_early_as_possible()
        self._hold_back_effects()

    def _gap(self, earlier: Node, later: Node) -> bool:
        """Whether a phase must end between the two. A call that fails gives no outputs, not even random draws."""
        if later in self._held:
            return earlier not in self._held and earlier.op != "NoOp"
        return (
            self._filters.op_errors
            and not self._plan.joined
            and earlier not in self._held
            and self._plan.function.is_effect(earlier)
        )

    def _as_early_as_possible(self) -> None:
        """But no effect comes before the ops of an earlier line, at which a stop may yet be made."""
        top = earlier_lines = 0
        for step in self._steps:
            if isinstance(step, Event):
                earlier_lines = top
                continue
            inside = [node for node in self._plan.definition.predecessors(step) if node in self._level]
            level = max((self._level[node] + self._gap(node, step) for node in inside), default=0)
            if step in self._held:
                level = max(level, earlier_lines, 1)
            self._level[step] = level
            top = max(top, level + (step not in self._held and step.op not in ("NoOp", "Identity")))
        # Collective ops wait for each other, so they must share a phase.
        if any(len({self._level.get(node) for node in group}) > 1 for group in self._plan.partners):
            self._level = dict.fromkeys(self._level, 0)
            self._held.clear()

    def _hold_back_effects(self) -> None:
        last = max(self._level.values(), default=0)
        latest: dict[Node, int] = {}
        for node in reversed(self._nodes):
            if node in self._held or node.op == "NoOp":
                self._level[node] = max(self._level[node], latest.get(node, last))
            for earlier in self._plan.definition.predecessors(node):
                latest[earlier] = min(latest.get(earlier, last), self._level[node] - self._gap(earlier, node))

    def phases(self, fed: frozenset[Slot]) -> list[Phase]:
        plan, definition = self._plan, self._plan.definition
        groups: list[list[Node]] = [[] for _ in range(max(self._level.values(), default=0) + 1)]
        last_use: dict[Slot, int] = {}
        for node in self._nodes:
            groups[self._level[node]].append(node)
            last_use.update({slot: max(self._level[node], last_use.get(slot, 0)) for slot in node.inputs})
        checks = self._checks(len(groups))
        found = []
        for level, (nodes, checked) in enumerate(zip(groups, checks, strict=True)):
            outputs = [
                slot
                for node in nodes
                for slot in node.outputs
                if last_use.get(slot, 0) > level or slot in plan.irreplaceable or plan.is_needed(slot, self._stop)
            ]
            must_run = {node for node in nodes if node.stateful or node in definition.must_run}
            is_idle = not (outputs or must_run or checked)
            stretch = None if is_idle else compile_nodes(definition, nodes, outputs, must_run, fed, checked)
            plan.function.own(stretch)
            written = frozenset(
                s for n in nodes if n in self._held for s in n.inputs if definition.dtypes[s] == tf.resource
            )
            reads = (n for n in plan.live if n.op == "ReadVariableOp" and n.inputs[0] in written)
            stale = [
                slot
                for read in reads
                for slot in read.outputs
                if last_use.get(slot, -1) < level
                and not plan.is_needed(slot, self._stop)
                and checksum.applies_to(definition.dtypes[slot])
            ]
            found.append(Phase(nodes, stretch, checked, written, stale))
        return found

    def _checks(self, count: int) -> list[list[Slot]]:
        """Each sink is checked in the phase that computes it."""
        checks: list[dict[Slot, None]] = [{} for _ in range(count)]
        if not self._filters.nan:
            return [[] for _ in checks]
        plan, definition = self._plan, self._plan.definition
        following = plan.steps[self._stop : self._stop + 1]
        writers = [*self._nodes, *(s for s in following if isinstance(s, Node) and not s.bodies)]
        sinks = [slot for node in writers for slot in sinks_of(plan, node)]
        sinks += [slot for node in self._nodes if _packs(plan, node) for slot in node.inputs]
        sinks += [slot for slot in norms.divided_by(plan.function) if definition.producers[slot] in self._level]
        results = [
            slot
            for slot in map(self._source, definition.results)
            if not following or definition.producers[slot] in self._level
        ]
        for slot in (*sinks, *results):
            if checksum.applies_to(definition.dtypes[slot]) and not definition.is_constant(slot):
                producer = definition.producers[slot]
                if producer in self._level or slot in sinks or producer is None or plan.is_needed(slot, self._start):
                    checks[self._level.get(producer, 0) if producer else 0][slot] = None
        return [list(slots) for slots in checks]

    def _source(self, slot: Slot) -> Slot:
        """A result's Identity waits for the function's effects, but its value is there before."""
        while (node := self._plan.definition.producers[slot]) in self._level and node and node.op == "Identity":
            slot = node.inputs[0]
        return slot


def _packs(plan: Plan, node: Node) -> bool:
    """Inside a list or an optional, a value can no longer be checked."""
    return not node.bodies and any(plan.definition.dtypes[slot] == tf.variant for slot in node.outputs)
