"""The graph functions that TensorFlow has registered, each with its source map."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tf_dap.graph import ops
from tf_dap.graph.definition import Definition, Slot
from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.source_map.events import Event, Kind, SourceMap
from tf_dap.source_map.snapshots import Ref, RefFinder
from tf_dap.tf_internals import execution, tapes
from tf_dap.tf_internals.execution import FunctionDef, OpDef
from tf_dap.tf_internals.scalars import Scalar

T = TypeVar("T")


class Cache:
    """Holds values that are made only once, even under threads, and FunctionDefs that are released with them."""

    def __init__(self) -> None:
        self._cache: dict[Hashable, Any] = {}
        self._registered: list[str] = []
        self._lock = threading.RLock()

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        """The value under this key, which `make` gives on first use."""
        if key not in self._cache:
            with self._lock:
                if key not in self._cache:
                    self._cache[key] = make()
        made: T = self._cache[key]
        return made

    def register(self, proto: FunctionDef) -> str:
        """Give TensorFlow a function of ours to keep until `release`. Returns its name."""
        execution.drop_outside_colocations(proto)
        execution.register(proto)
        self._registered.append(proto.signature.name)
        return proto.signature.name

    def release(self) -> None:
        """Take our functions out of TensorFlow, and forget the cached values."""
        while self._registered:
            execution.unregister(self._registered.pop())
        self._cache.clear()


@dataclass(frozen=True)
class Trace:
    """A source map, and how its names line up with one FunctionDef."""

    source_map: SourceMap
    arguments: Sequence[str] = ()  # the name that each argument had in the graph
    nodes: Sequence[tuple[int, str]] = ()  # the position and name that each node had in the graph
    captures: Mapping[Ref, str] = field(default_factory=dict)  # the argument for each tensor of an outer graph
    constants: frozenset[str] = frozenset()  # the arguments that are captured eager tensors
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)  # static, by tensor name
    results: tapes.TapeResults = tapes.TapeResults()  # noqa: RUF009
    scalars: Sequence[Scalar] = ()  # the numbers among the results
    notes: dict[type, Any] = field(default_factory=dict, compare=False)  # of features, for a function and its copies


@dataclass(frozen=True)
class Outline:
    """What even a call with nothing armed must know of a function. It is found without keeping the FunctionDef."""

    bodies: list[str]  # the functions of its calls, branches and loops
    handed_over: dict[str, str]  # functions that an op runs by itself, as MapDataset does, each with that op's type
    op_types: frozenset[str]
    draws: bool  # whether it has a random op that keeps its stream in its kernel
    seeded: bool  # whether such an op has a seed
    jit: bool  # whether XLA compiles it


def _outline_of(proto: FunctionDef) -> Outline:
    nodes = list(proto.node_def)
    bodies: list[str] = []
    handed_over: dict[str, str] = {}
    for node in nodes:
        if own_bodies := ops.bodies(node):
            bodies += own_bodies
        else:
            for attribute in ops.function_attributes(node):
                handed_over[attribute.name] = node.op
    draws = [node for node in nodes if ops.is_draw(node)]
    return Outline(
        bodies=bodies,
        handed_over=handed_over,
        op_types=frozenset(node.op for node in nodes),
        draws=bool(draws),
        seeded=any(ops.is_seeded(draw) for draw in draws),
        jit=execution.must_compile(proto),
    )


class Function(Cache):
    """One FunctionDef: a traced tf.function, or a branch, loop body or dataset function of one."""

    def __init__(self, library: Library, name: str, trace: Trace) -> None:
        super().__init__()
        self.library = library
        self.name = name
        self.trace = trace
        self.original: Function | None = None  # the user's function, if this is a copy that `counters.py` has made
        self.was_seen_made = False  # or else it may have run before our hooks were there
        self.has_run = False
        self.is_broken = False  # planning it failed once
        self.schedule: Any = None  # the engine's, for the breakpoints of the latest call
        self._armed: tuple[Breakpoints, bool] | None = None

    @property
    def source_map(self) -> SourceMap:
        return self.trace.source_map

    def release(self) -> None:
        for name in self._registered:  # a rewritten copy is a function in its own right
            self.library.remove(name)
        self.schedule = None
        super().release()

    def _proto(self) -> FunctionDef:
        return execution.definition_of(self.name)

    @functools.cached_property
    def outline(self) -> Outline:
        return _outline_of(self._proto())

    @functools.cached_property
    def definition(self) -> Definition:
        names_in_graph = [name for _, name in self.trace.nodes]
        return Definition(self._proto(), names_in_graph, self.library.signature_of)

    def name_of(self, slot: Slot) -> str:
        """A tensor's name in the graph, such as `dense/MatMul:0`."""
        if node := self.definition.producers[slot]:
            return f"{node.name}:{slot - node.outputs.start}"
        if slot < len(self.trace.arguments):
            return self.trace.arguments[slot]
        return f"{self.definition.input_names[slot]}:0"

    @functools.cached_property
    def bodies(self) -> list[Function]:
        """The functions of this function's own calls, branches and loops, each once."""
        return [self.library[name] for name in _without_repeats(self.outline.bodies)]

    @functools.cached_property
    def unsupported_reason(self) -> str | None:
        """The reason why this function is unsupported, so that no stop is possible in it. None if it is supported."""
        if not self.outline.op_types.isdisjoint(ops.DATAFLOW_CONTROL):
            return "its graph uses TensorFlow 1 control flow inside a function"
        if not self.outline.op_types.isdisjoint(ops.CLUSTER_MARKS):
            return "its graph marks a cluster of ops for TPUs or tf.xla.experimental.compile"
        return None

    @functools.cached_property
    def family(self) -> list[Function]:
        """This function, and its calls, branches and loops at any depth. Unsupported functions are left out."""
        if self.unsupported_reason:
            return []
        members = [self]
        for body in self.bodies:
            members += body.family
        return _without_repeats(members)

    @functools.cached_property
    def pipelines(self) -> list[Function]:
        """The functions that the family hands to tf.data, and the functions that those hand to tf.data in turn."""
        found: list[Function] = []
        for member in self.family:
            for name, op in member.outline.handed_over.items():
                if ops.is_pipeline(op):
                    function = self.library[name]
                    found += [function, *function.pipelines]
        return _without_repeats(found)

    @functools.cached_property
    def takes_datasets(self) -> bool:
        """Whether this function or any descendant makes a dataset, or starts to read one."""
        for function in self.descendants():
            if any("Dataset" in op or op == "MakeIterator" for op in function.outline.op_types):
                return True
        return False

    @functools.cached_property
    def has_source(self) -> bool:
        """Whether any line was recorded in the family, or in a dataset that the family makes."""
        members = list(self.family)
        for pipeline in self.pipelines:
            members += pipeline.family
        return any(member.source_map.events for member in members)

    @functools.cached_property
    def has_lines(self) -> bool:
        """Whether a step by line can end in the family."""
        return any(event.kind is Kind.LINE for member in self.family for event in member.source_map.events)

    @functools.cached_property
    def has_collectives(self) -> bool:
        if any(ops.is_collective(op) for op in self.outline.op_types):
            return True
        return any(body.has_collectives for body in self.bodies)

    def out_of_reach(self) -> Iterator[tuple[Function, str]]:
        """The functions that run with this function but cannot be entered, each with the reason."""
        if self.unsupported_reason:
            for function in self.descendants():
                yield function, self.unsupported_reason
            return
        for name, op in self.outline.handed_over.items():
            if not ops.is_pipeline(op):
                for function in self.library[name].descendants():
                    yield function, f"TensorFlow runs this function inside its {op} op"
        for body in self.bodies:
            yield from body.out_of_reach()

    def descendants(self) -> Iterator[Function]:
        """This function, and every function that it names at any depth. Unlike `family`, this leaves none out."""
        yield self
        for name in {*self.outline.bodies, *self.outline.handed_over}:
            yield from self.library[name].descendants()

    @functools.cached_property
    def is_seeded(self) -> bool:
        """Whether it draws the same numbers in every run of the program. Under XLA, even an unseeded op does."""
        if self.outline.jit:
            return any(member.outline.draws for member in self.family)
        if self.unsupported_reason:
            return False
        return self.outline.seeded or any(body.is_seeded for body in self.bodies)

    @functools.cached_property
    def distinct_events(self) -> list[Event]:
        """One event for each statement, part and kind of event, however often a Python loop has traced it."""
        latest: dict[Hashable, Event] = {}
        for event in self.source_map.events:
            latest[event.kind, event.call.function, event.statement, event.is_first, event.call.part] = event
        return list(latest.values())

    def is_armed(self, breakpoints: Breakpoints) -> bool:
        """Whether a breakpoint is in the family, or in a dataset that the family makes."""
        latest = self._armed  # read once, since another thread may replace it
        if latest is not None:
            asked_about, answer = latest
            if asked_about is breakpoints:
                return answer
        answer = any(root.holds(breakpoints) for root in (self, *self.pipelines))
        self._armed = (breakpoints, answer)
        return answer

    def holds(self, breakpoints: Breakpoints) -> bool:
        """Whether a breakpoint is in the family: on one of its lines, or on one of its nodes."""
        for member in self.family:
            if any(breakpoints.arm(event) for event in member.distinct_events):
                return True
        if not breakpoints.names:
            return False  # without parsing the FunctionDefs
        for member in self.family:
            if any(breakpoints.on_node(node.name, node.op) for node in member.definition.nodes):
                return True
        return False


def _without_repeats(items: Sequence[T]) -> list[T]:
    return list(dict.fromkeys(items))


def shown_refs(event: Event, finder: RefFinder) -> Iterator[Ref]:
    """The tensors that a stop at an event can show, except those that `finder` has already given."""
    return finder.new_refs([*event.locals.values(), *event.globals.values(), *event.unless])


class Library:
    """The functions of the eager context, by name."""

    inlines_calls = True
    """Whether a plan has the ops of a nested tf.function in the place of its call."""

    def __init__(self) -> None:
        self._functions: dict[str, Function] = {}

    def __getitem__(self, name: str) -> Function:
        """A function that was never added, as it was traced before our hooks were there, gets an empty source map."""
        if function := self._functions.get(name):
            return function
        unrecorded = Function(self, name, Trace(SourceMap(name)))
        return self._functions.setdefault(name, unrecorded)  # another thread may have been first

    def get(self, name: str) -> Function | None:
        return self._functions.get(name)

    def signature_of(self, op: str) -> OpDef:
        return execution.signature_of(op)

    def __iter__(self) -> Iterator[Function]:
        return iter(self._functions.copy().values())

    def add(self, name: str, trace: Trace) -> Function:
        """Note a new function. A name that is registered again keeps its first definition, as in TensorFlow."""
        function = self._functions.setdefault(name, Function(self, name, trace))
        function.was_seen_made = True
        return function

    def remove(self, name: str) -> None:
        if function := self._functions.pop(name, None):
            function.release()
