"""What the user has armed: lines, names, filters, tracks and data breakpoints."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Protocol, TypeVar

from tf_dap.source_map.events import Event, Kind, Statement, UserFunction
from tf_dap.source_map.filters import NO_FILTERS, Filters

T = TypeVar("T")

_OP_TYPE_PREFIX = "op:"


class DataBreakpoint(Protocol):
    """A breakpoint on the writes to a variable."""

    def visit(self, frame: Any) -> bool:
        """Apply its condition and hit count, and stop in the frame that wrote. Returns whether it stopped."""


class Watches(NamedTuple):
    """What a DAP client can ask for besides stops at lines and filters."""

    events: frozenset[str] = frozenset()
    """The names of the DAP events that the client has subscribed to, and that graph calls must be observed for."""
    writes: Mapping[object, DataBreakpoint] = {}
    """The data breakpoints, by the description of a variable."""


class HitCounter(Protocol):
    """A breakpoint's hit count, asked ahead of time so that a pass which cannot stop need not leave the graph."""

    def is_due(self, passes: int) -> bool:
        """Whether the count alone would stop in any of the next `passes` passes. This counts nothing."""

    def skip(self, passes: int) -> None:
        """Count passes that went by without a stop."""


class TracedLines(Protocol):
    """The recorded lines of a running graph."""

    def cached(self, make: Callable[[list[Event]], T]) -> T:
        """The result of `make` for those lines, which is computed only once."""


class GraphTrack(Hashable, Protocol):
    """An expression to measure in each pass of a line. In the passes that reach Python, the debugger does that itself.

    Dtypes, tensors and functions are TensorFlow's, which this package does not import.
    """

    @property
    def expression(self) -> str: ...

    def begins_at(self, event: Event, lines: TracedLines) -> bool:
        """Whether an event on the track's line is the start of a pass."""

    def summary_function(self, dtype: Any) -> Any:
        """A concrete function that reduces a tensor to a few numbers, or None if there is none for that dtype."""

    def report(self, stack: Sequence[Event], measurement: Sequence[Any]) -> None:
        """Take the results of that function in one pass, with the lines that led there, innermost first."""


@dataclass(frozen=True, eq=False, slots=True)
class Breakpoints:
    """All that is armed at one moment. A change makes a new object, so caches go by identity."""

    lines: Mapping[str, frozenset[int]]
    names: frozenset[str] = frozenset()
    """Function breakpoints: a Python function, a layer, a node, a glob for nodes, or `op:` and a glob for op types."""
    filters: Filters = NO_FILTERS
    conditions: Mapping[tuple[str, int], str] = field(default_factory=dict)
    """By path and line. A pass with a false condition does nothing, but for what `counters` holds for that line."""
    counters: Mapping[tuple[str, int], HitCounter] = field(default_factory=dict)
    """By path and line. Such a breakpoint stops if its count is due, or if it has a condition and that is true."""
    tracks: Mapping[tuple[str, int], Sequence[GraphTrack]] = field(default_factory=dict)
    """By path and line."""
    only_tracked: frozenset[tuple[str, int]] = frozenset()
    """The places among `lines` that have no breakpoint of the user's."""
    watches: Watches = Watches()  # noqa: RUF009

    def is_like(self, other: Breakpoints) -> bool:
        """Whether both arm the same. `==` compares identities."""
        return all(getattr(self, each.name) == getattr(other, each.name) for each in fields(self))

    def on(self, function: UserFunction, statement: Statement) -> frozenset[int]:
        """The lines of a statement that have a breakpoint."""
        return statement.binds.intersection(self.lines.get(function.path, ()))

    def on_node(self, name: str, op: str) -> list[str]:
        """The function breakpoints that match a node, by its name or its op type."""
        return sorted(pattern for pattern in self.names if _matches_node(pattern, name, op))

    def by_name(self, event: Event) -> str | None:
        """The function breakpoint that stops at an event: the first line of a function, or the end of a Keras part."""
        if part := event.call.part:
            has_returned = event.kind in (Kind.LINE, Kind.PART_END)
            return part.name if has_returned and part.name in self.names else None
        name = event.call.function.code.co_name
        return name if event.is_first and name in self.names else None

    def places(self, event: Event) -> list[tuple[str, int]]:
        """The paths and lines that arm an event."""
        function = event.call.function
        return [(function.path, line) for line in sorted(self.on(function, event.statement))]

    def arm(self, event: Event) -> bool:
        """Whether an event needs the debugger: a line with a breakpoint, a `breakpoint()` or a live `print`."""
        if event.kind is Kind.LINE:
            return bool(self.on(event.call.function, event.statement) or self.by_name(event))
        if event.kind is Kind.PART_END:
            return bool(self.by_name(event))
        return event.kind in (Kind.BREAK, Kind.PRINT) and self is not NO_STOPS


def _matches_node(pattern: str, name: str, op: str) -> bool:
    if pattern.startswith(_OP_TYPE_PREFIX):
        return fnmatchcase(op, pattern.removeprefix(_OP_TYPE_PREFIX))
    node_pattern, _, output = pattern.rpartition(":")
    names_a_tensor = node_pattern and output.isdecimal()  # as in `dense/MatMul:0`
    return fnmatchcase(name, node_pattern if names_a_tensor else pattern)


NO_STOPS = Breakpoints({})
"""For calls made from the debug console, which not even breakpoint() interrupts."""
