"""Keeps track of the lines that put a Keras model together, while a trace runs the layers that they stand for.

Such a line has no frame on Python's stack. It is *open* from the start of its layer's call to the end, and the ops that
are made meanwhile are its own, unless a function of the user's makes them.
"""

from __future__ import annotations

from typing import NamedTuple

from tf_dap.source_map.events import Call, Event, SourceMap, Statement
from tf_dap.tracing.traced_call import TracedCall


class OpenLine(NamedTuple):
    event: Event
    source_map: SourceMap
    below: TracedCall | None  # the innermost running function when the line was opened


class OpenLines:
    """The open lines of one thread. `top` is always the innermost running function of the user's."""

    def __init__(self) -> None:
        self._lines: list[OpenLine] = []  # outermost first

    def open(self, line: OpenLine) -> None:
        self._lines.append(line)

    def close(self, event: Event) -> None:
        self._lines = [line for line in self._lines if line.event is not event]

    def above(self, top: TracedCall | None) -> OpenLine | None:
        """The innermost open line, unless a function has been called since it was opened."""
        if self._lines and self._lines[-1].below is top:
            return self._lines[-1]
        return None

    def wiring_above(self, top: TracedCall | None) -> Call | None:
        """The innermost Functional API line that was opened while this function was the innermost."""
        for line in reversed(self._lines):
            if line.below is top and not line.event.call.part:
                return line.event.call
        return None

    def innermost(self, top: TracedCall | None) -> tuple[Call, Statement] | None:
        """The innermost running line, of either kind."""
        if line := self.above(top):
            return line.event.call, line.event.statement
        return (top.call, top.statement) if top else None

    def calling_event(self, top: TracedCall | None, source_map: SourceMap) -> Event | None:
        """The event of the innermost running line, if that is in this graph."""
        if line := self.above(top):
            return line.event if line.source_map is source_map else None
        return top.latest.get(source_map) if top else None

    def depth(self, top: TracedCall | None) -> int:
        """How many functions and Functional API lines are running."""
        if line := self.above(top):
            call = line.event.call
            return call.depth if call.part else call.depth + 1
        return top.call.depth if top else 0
