"""What the user's code did while a graph was built, in order."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, CodeType
from typing import Any, NamedTuple

from tf_dap.tape.snapshots import Ref, Snapshot


class Statement(NamedTuple):
    """Where a stop is shown, and the lines whose breakpoints lead to it."""

    line: int
    binds: frozenset[int]

    @classmethod
    def at(cls, line: int) -> Statement:
        return cls(line, frozenset({line}))


@dataclass(eq=False, slots=True)
class Routine:
    """A function as the user wrote it, however often it is traced or converted."""

    code: CodeType
    path: str  # spelled as the debugger spells it
    traced: set[Statement] = field(default_factory=set)
    ran_as_python: set[int] = field(default_factory=set)
    compiled: bool = False  # some trace of it became a function, which a scratch graph never does


@dataclass(eq=False, slots=True)
class Call:
    """One activation of a routine. Its events can span the graphs of its branches and loops."""

    routine: Routine
    globals: dict[str, Any]
    direct: bool  # called by the user's code itself, with no library in between
    layer: str | None = None
    cells: Mapping[str, CellType] = field(default_factory=dict)  # closure variables that Python may rebind


class Kind(enum.Enum):
    LINE = enum.auto()  # a statement is about to run
    POSITION = enum.auto()  # no stop of its own: where a frame stands while something it calls runs
    BREAK = enum.auto()  # breakpoint() was called
    RETURN = enum.auto()


@dataclass(eq=False, slots=True)
class Event:
    kind: Kind
    call: Call
    statement: Statement
    ops_before: int
    caller: Event | None  # only within the same graph; the walk supplies the frames below
    locals: Mapping[str, Snapshot]
    globals: Mapping[str, Snapshot]
    unless: tuple[Ref, ...] = ()  # a loop's header is passed over once it has hit `break` or `return`
    resumes_caller: bool = True  # False if a library calls the user's code again before it returns

    def with_callers(self) -> Iterator[Event]:
        event: Event | None = self
        while event:
            yield event
            event = event.caller


_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Tape:
    """The events of one graph."""

    name: str
    serial: int = field(default_factory=_serials.__next__)
    events: list[Event] = field(default_factory=list)
    calls: int = 0
    abandoned: bool = False

    def abandon(self) -> None:
        """An incomplete tape would show wrong values, so the graph runs undebugged."""
        self.abandoned = True
        self.events = []


@dataclass(frozen=True, eq=False, slots=True)
class Breakpoints:
    """The armed lines at one moment. A change makes a new object, so caches go by identity."""

    lines: Mapping[str, frozenset[int]]

    def on(self, routine: Routine, statement: Statement) -> frozenset[int]:
        return statement.binds.intersection(self.lines.get(routine.path, ()))

    def arm(self, event: Event) -> bool:
        if event.kind is Kind.LINE:
            return bool(self.on(event.call.routine, event.statement))
        return event.kind is Kind.BREAK and self is not NO_STOPS


NO_STOPS = Breakpoints({})
"""For calls made from the debug console, which not even breakpoint() interrupts."""
