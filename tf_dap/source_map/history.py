"""The attributes that the program's objects had during a trace, including those that no recorded line names.

A method, a property or a built-in layer reads state that the stopped function never mentions. Sampling every object
on every line would make tracing quadratic, so each line samples some. A value is known at a line if the last sample
before it and the first one after it agree.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from tf_dap.source_map.snapshots import ABSENT, Handle, Snapshot, Unknown, has_tensors

MAX_ITEMS = 1_000  # of one container


@dataclass(eq=False, slots=True)
class State:
    """Attributes that samples found unchanged from one tick to another. A tick is one recorded line."""

    since: int
    until: int
    attributes: dict[str, Snapshot]  # an object among them comes without its own
    fingerprint: list[object]  # equal while nothing changes
    holds: list[History]  # the objects among the attributes


@dataclass(eq=False, slots=True)
class History:
    """The states of one object, or of the globals and closure variables that one function names."""

    label: str
    read: Callable[[], Mapping[str, object] | None]  # the attributes now, or None once the object is freed
    handle: Handle | None = None
    states: list[State] = field(default_factory=list)

    def around(self, tick: int) -> list[State]:
        """The state at a tick, or the two between which it changed unseen."""
        at = max(bisect.bisect_right(self.states, tick, key=lambda state: state.since) - 1, 0)
        return self.states[at : at + 1 + (self.states[at].until < tick)]

    def at(self, tick: int) -> dict[str, Snapshot]:
        first, *others = (state.attributes for state in self.around(tick))
        changed = {
            name
            for other in others
            for name in (*first, *other)
            if first.get(name, ABSENT) is not other.get(name, ABSENT)
        }
        return first | {
            name: Unknown(f"{self.label}.{name} changed during tracing, and was not recorded at this line")
            for name in changed
        }

    def was_constant(self, name: str) -> bool:
        first = self.states[0].attributes.get(name, ABSENT)
        return all(state.attributes.get(name, ABSENT) is first for state in self.states)


@dataclass(eq=False)
class ObjectLog:
    """The histories of one trace."""

    fingerprint: Callable[[Iterable[object]], list[object]]
    may_read: Callable[[type, str], bool]
    """Whether traced code may have read an attribute of a class's instance. If not, no graph depends on it."""
    objects: dict[int, History] = field(default_factory=dict)  # by id
    functions: dict[CodeType, History] = field(default_factory=dict)

    def of(self, value: object) -> History | None:
        history = self.objects.get(id(value))
        return history if history and history.states and history.handle and history.handle.get() is value else None

    def is_unchanged(self, history: History, tick: int) -> bool:
        """Whether Python has an object's own attributes as they were at a tick."""
        (state, *others), now = history.around(tick), history.read()
        if others or now is None or state.fingerprint != self.fingerprint((*now, *now.values())):
            return False
        return not any(map(has_tensors, state.attributes.values()))


class Moment(NamedTuple):
    """One recorded line's place in a log."""

    log: ObjectLog
    tick: int
