"""A function's nodes and tape events on one timeline, in source order."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Hashable, Iterable

from tf_dap.source_map.events import Event
from tf_dap.source_map.snapshots import Ref, RefFinder
from tf_dap.walk import ops, xla
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.functions import Function, shown_refs
from tf_dap.walk.stretch import Stretch, compile_nodes

FOREVER = sys.maxsize


class Plan:
    """`pruned` plans a function whose caller is dead: nothing in it runs unless it is looked at."""

    def __init__(self, function: Function, pruned: bool) -> None:
        self.function = function
        self.definition = definition = function.definition
        trace = function.trace
        self.live = set() if pruned else self._live_nodes()
        self.steps: list[Node | Event] = []
        self.index: dict[Node, int] = {}
        self.sites: dict[Node, Event | None] = {}
        """Where the user's stack stands while each node runs."""
        self.cuts: dict[Hashable, tuple[object, list[int]]] = {}
        """The latest cuts of each kind of walk, and what was armed for them."""
        self._arguments = {name: slot for slot, name in enumerate(trace.arguments)}
        self.nodes = {node.name: node for node in definition.nodes}
        positions = [position for position, _ in trace.nodes] or [0] * len(definition.nodes)
        self.positions = dict(zip(definition.nodes, positions, strict=True))
        self._lay_out()
        self.partners = self._partners() if function.has_collectives else []
        """Collective ops on different devices that wait for each other."""
        spans = ([self.index[node] for node in group] for group in self.partners)
        self.joined = frozenset(at for span in spans for at in range(min(span), max(span) + 1))
        """The steps among partners, where a cut would hang."""
        self.used = {*definition.results, *(slot for node in self.live for slot in node.inputs)}
        self.irreplaceable = self._irreplaceable_slots()
        self._needed_until = self._last_needs()
        self._awaited_until = {
            earlier: at for node, at in self.index.items() if node in self.live for earlier in node.after
        }

    @classmethod
    def of(cls, function: Function, pruned: bool = False) -> Plan:
        return function.cached(("plan", pruned), lambda: cls(function, pruned))

    def slot_of(self, ref: Ref) -> Slot | None:
        trace = self.function.trace
        if ref.is_variable:
            return None
        if ref.slot is not None:
            return ref.slot if ref.source_map == trace.source_map.serial else None
        name = ref.name if ref.source_map == trace.source_map.serial else trace.captures.get(ref)
        if name is None or name in self._arguments:
            return None if name is None else self._arguments[name]
        node_name, _, output = name.rpartition(":")
        node = self.nodes.get(node_name)
        return node.outputs[int(output)] if node and int(output) < len(node.outputs) else None

    def ref_of(self, slot: Slot) -> Ref:
        return Ref(self.function.trace.source_map.serial, self.name_of(slot), slot)

    def name_of(self, slot: Slot) -> str:
        """As the graph spells it: `dense/MatMul:0`."""
        if node := self.definition.producers[slot]:
            return f"{node.name}:{slot - node.outputs.start}"
        arguments = self.function.trace.arguments
        return arguments[slot] if arguments else f"{self.definition.spellings[slot]}:0"

    def stretch(self, start: int, stop: int, fed: frozenset[Slot], results: bool = False) -> Stretch | None:
        """The live nodes among steps[start:stop]. With `results` it gives the function's own outputs.

        `fed` are the constants that the user has set, which become arguments.
        """
        key = "stretch", not self.live, start, stop, fed, results
        return self.function.cached(key, lambda: self._compile(start, stop, fed, results))

    def _compile(self, start: int, stop: int, fed: frozenset[Slot], results: bool) -> Stretch | None:
        nodes = [s for s in self.steps[start:stop] if isinstance(s, Node) and s in self.live and s.op != "Const"]
        kept = self.irreplaceable if stop < len(self.steps) else ()
        made = (slot for node in nodes for slot in node.outputs)
        wanted = [slot for slot in made if slot in kept or self.is_needed(slot, stop)]
        must_run = {n for n in nodes if n in self.definition.must_run or self._awaited_until.get(n, -1) >= stop}
        if not (results or wanted or must_run):
            return None
        return compile_nodes(self.definition, nodes, self.definition.results if results else wanted, must_run, fed)

    def is_needed(self, slot: Slot, position: int) -> bool:
        return self._needed_until.get(slot, -1) >= position

    def spent(self, slots: Iterable[Slot], position: int, for_good: bool = False) -> list[Slot]:
        kept = () if for_good or position == len(self.steps) else self.irreplaceable
        return [slot for slot in slots if not (slot in kept or self.is_needed(slot, position))]

    def _irreplaceable_slots(self) -> frozenset[Slot]:
        """From these, every other tensor can be computed again. Asking for an unused one would revive dead ops."""
        sources = (node for node in self.live if node.stateful or node.bodies or xla.needs_xla(node.op))
        made = (slot for node in sources for slot in node.outputs if slot in self.used)
        return frozenset([*range(self.definition.argument_count), *made])

    def _partners(self) -> list[tuple[Node, ...]]:
        by_device: dict[str, list[Node]] = {}
        for node in self.index:
            if ops.is_collective(node.op) or any(self.function.library[n].has_collectives for n in node.bodies):
                by_device.setdefault(node.proto.device, []).append(node)
        sequences = [nodes for device, nodes in by_device.items() if device]
        if len(sequences) < 2:
            return []
        in_step = len(set(map(len, sequences))) == 1
        return list(zip(*sequences, strict=True)) if in_step else [tuple(itertools.chain(*sequences))]

    def _live_nodes(self) -> set[Node]:
        definition = self.definition
        live: set[Node] = set()
        todo = [
            *definition.must_run,
            *filter(None, (definition.producers[slot] for slot in definition.results)),
        ]
        while todo:
            if (node := todo.pop()) not in live:
                live.add(node)
                todo.extend(definition.predecessors(node))
        return live

    def _lay_out(self) -> None:
        events = self.function.events[::-1]
        site: Event | None = None
        for node, position in self.positions.items():
            while events and events[-1].ops_before <= position:
                self.steps.append(event := events.pop())
                site = event.site_after
            self._place(node, site)
        self.steps.extend(reversed(events))

    def _place(self, last: Node, site: Event | None) -> None:
        """Creation order is not always topological: a loop's gradient adds inputs to it afterwards."""
        todo = [last]
        while todo:
            node = todo[-1]
            if waiting := [earlier for earlier in self.definition.predecessors(node) if earlier not in self.index]:
                todo.extend(waiting)
            elif todo.pop() not in self.index:
                self.index[node] = len(self.steps)
                self.steps.append(node)
                self.sites[node] = site

    def _last_needs(self) -> dict[Slot, int]:
        """The last step that uses or shows each tensor. Going backwards, the first need found is the last."""
        needs = dict.fromkeys(self.definition.results, FOREVER)
        finder = RefFinder()
        counted: set[Event] = set()

        def need(slots: Iterable[Slot | None], at: int) -> None:
            needs.update({slot: at for slot in slots if slot is not None and needs.get(slot, -1) < at})

        def show(top: Event | None, at: int) -> None:
            for event in top.with_callers() if top else ():
                if event in counted:
                    break
                counted.add(event)
                need(map(self.slot_of, shown_refs(event, finder)), at)

        for at in reversed(range(len(self.steps))):
            step = self.steps[at]
            if isinstance(step, Event):
                show(step, at)
                continue
            if step.bodies:
                # One more: a step out of the node stops on its line once it is done.
                show(self.sites[step], at + 1)
                for name in step.bodies:
                    need(map(self.slot_of, self.function.library[name].outer_refs), at)
            if step in self.live or step.bodies:
                need(step.operands, at)
            if step not in self.live:  # computed only when looked at, so its inputs must last as long
                need(step.inputs, max((needs.get(slot, -1) for slot in step.outputs), default=-1))
        return needs
