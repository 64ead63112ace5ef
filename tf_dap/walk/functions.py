"""The graph functions that TensorFlow has registered, each with its tape."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.source_map.events import Event, SourceMap
from tf_dap.source_map.snapshots import Ref, RefFinder
from tf_dap.tf_internals import execution
from tf_dap.walk import ops, xla
from tf_dap.walk.cache import Cache
from tf_dap.walk.definition import Definition, Node

if TYPE_CHECKING:
    from tf_dap.walk.shortcut import Shortcut


@dataclass(frozen=True)
class Trace:
    """A tape, and how its names line up with one FunctionDef."""

    source_map: SourceMap
    arguments: Sequence[str] = ()
    nodes: Sequence[tuple[int, str]] = ()
    captures: Mapping[Ref, str] = field(default_factory=dict)
    constants: frozenset[str] = frozenset()  # the arguments that are captured eager tensors


@dataclass(frozen=True)
class Outline:
    """What every call needs to know, found without keeping the FunctionDef."""

    bodies: list[str]
    handed_over: dict[str, str]  # functions that an op runs by itself, and that op's type
    op_types: frozenset[str]
    seeded: bool
    jit: bool
    differing_under_xla: frozenset[str]


class Function(Cache):
    def __init__(self, library: Library, name: str, trace: Trace) -> None:
        super().__init__()
        self.library = library
        self.name = name
        self.trace = trace
        self.was_seen_made = False  # or else it may have run before our hooks were there
        self.has_run = False
        self.is_broken = False  # planning it failed once
        self.has_portable_streams = False  # see `streams`
        self.without_walk: tuple[Breakpoints, Shortcut | None] | None = None
        """With these armed and no step, a call takes this shortcut, or else runs the original."""
        self._armed: tuple[Breakpoints, bool] | None = None

    @property
    def events(self) -> list[Event]:
        return self.trace.source_map.events

    def _proto(self) -> Any:
        return execution.definition_of(self.name)

    @functools.cached_property
    def outline(self) -> Outline:
        proto = self._proto()
        nodes = list(proto.node_def)
        return Outline(
            [name for node in nodes for name in ops.bodies(node)],
            {f.name: node.op for node in nodes if not ops.bodies(node) for f in ops.function_attributes(node)},
            frozenset(node.op for node in nodes),
            any(map(ops.is_seeded, nodes)),
            execution.must_compile(proto),
            xla.differing_nodes(nodes),
        )

    @functools.cached_property
    def definition(self) -> Definition:
        return Definition(self._proto(), [name for _, name in self.trace.nodes], self.library.signature_of)

    @functools.cached_property
    def bodies(self) -> list[Function]:
        return [self.library[name] for name in dict.fromkeys(self.outline.bodies)]

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why this function cannot be cut, if it cannot."""
        if not self.outline.op_types.isdisjoint(ops.DATAFLOW_CONTROL):
            return "its graph uses TensorFlow 1 control flow inside a function"
        if not self.outline.op_types.isdisjoint(ops.CLUSTER_MARKS):
            return "its graph marks a cluster of ops for TPUs or tf.xla.experimental.compile"
        return None

    @functools.cached_property
    def family(self) -> list[Function]:
        """This function and all that a walk can enter from it."""
        if self.obstacle:
            return []
        return list(dict.fromkeys([self, *(member for body in self.bodies for member in body.family)]))

    @functools.cached_property
    def pipelines(self) -> list[Function]:
        """The functions that the family hands to tf.data, and those that they hand on."""
        named = (pair for member in self.family for pair in member.outline.handed_over.items())
        direct = [self.library[name] for name, op in named if ops.is_pipeline(op)]
        return list(dict.fromkeys(inner for function in direct for inner in (function, *function.pipelines)))

    @functools.cached_property
    def takes_datasets(self) -> bool:
        return any("Dataset" in op or op == "MakeIterator" for f in self.descendants() for op in f.outline.op_types)

    @functools.cached_property
    def has_source(self) -> bool:
        return any(member.events for root in (self, *self.pipelines) for member in root.family)

    @functools.cached_property
    def has_collectives(self) -> bool:
        return any(map(ops.is_collective, self.outline.op_types)) or any(b.has_collectives for b in self.bodies)

    def out_of_reach(self) -> Iterator[tuple[Function, str]]:
        """The functions that run with this one but that a walk cannot enter, each with the reason."""
        if self.obstacle:
            yield from ((function, self.obstacle) for function in self.descendants())
            return
        for name, op in self.outline.handed_over.items():
            if not ops.is_pipeline(op):
                reason = f"TensorFlow runs this function inside its {op} op"
                yield from ((function, reason) for function in self.library[name].descendants())
        for body in self.bodies:
            yield from body.out_of_reach()

    def descendants(self) -> Iterator[Function]:
        yield self
        for name in {*self.outline.bodies, *self.outline.handed_over}:
            yield from self.library[name].descendants()

    @functools.cached_property
    def is_seeded(self) -> bool:
        """XLA has its own generator, so nothing under it counts."""
        if self.obstacle or self.outline.jit:
            return False
        return self.outline.seeded or any(body.is_seeded for body in self.bodies)

    @functools.cached_property
    def differs_under_xla(self) -> bool:
        return any(member.outline.differing_under_xla for member in self.family)

    @functools.cached_property
    def has_effects(self) -> bool:
        return any(map(self.is_effect, self.definition.nodes))

    def is_effect(self, node: Node) -> bool:
        """Running it a second time could be noticed."""
        if node.bodies and node.op != "ReduceDataset":
            return any(self.library[name].has_effects for name in node.bodies)
        return node.stateful and node.op not in ops.READS

    @functools.cached_property
    def distinct_events(self) -> list[Event]:
        """One for each statement, however often it was traced."""
        return list({(e.kind, e.call.function, e.statement, e.is_first): e for e in self.events}.values())

    @functools.cached_property
    def outer_refs(self) -> frozenset[Ref]:
        """The tensors of enclosing graphs that a stop in here can show."""
        finder = RefFinder()
        refs = {ref for event in self.events for ref in shown_refs(event, finder)}
        refs.update(ref for body in self.bodies for ref in body.outer_refs)
        return frozenset(ref for ref in refs if ref.source_map != self.trace.source_map.serial)

    def is_armed(self, breakpoints: Breakpoints) -> bool:
        known = self._armed
        if known is None or known[0] is not breakpoints:
            known = self._armed = breakpoints, any(root.holds(breakpoints) for root in (self, *self.pipelines))
        return known[1]

    def holds(self, breakpoints: Breakpoints) -> bool:
        """Unlike `is_armed`, this leaves out its pipelines."""
        if any(breakpoints.arm(event) for member in self.family for event in member.distinct_events):
            return True
        nodes = (node for member in self.family for node in member.definition.nodes)
        return bool(breakpoints.names) and any(breakpoints.on_node(node.name, node.op) for node in nodes)


def shown_refs(event: Event, finder: RefFinder) -> Iterator[Ref]:
    return finder.new_refs([*event.locals.values(), *event.globals.values(), *event.unless])


class Library:
    def __init__(self) -> None:
        self._functions: dict[str, Function] = {}

    def __getitem__(self, name: str) -> Function:
        found = self._functions.get(name)
        return found or self._functions.setdefault(name, Function(self, name, Trace(SourceMap(name))))

    def get(self, name: str) -> Function | None:
        return self._functions.get(name)

    def signature_of(self, op: str) -> Any:
        return execution.signature_of(op)

    def __iter__(self) -> Iterator[Function]:
        return iter(self._functions.copy().values())

    def add(self, name: str, trace: Trace) -> None:
        """Registering a name again without removing it first leaves TensorFlow's definition as it is."""
        self._functions.setdefault(name, Function(self, name, trace)).was_seen_made = True

    def remove(self, name: str) -> None:
        if function := self._functions.pop(name, None):
            function.release()
