"""Finds the tape of a graph."""

from __future__ import annotations

from typing import Any

from tf_dap.tape.events import Tape

# An attribute, not a weak table: a recorded object can hold the graph, and only a cycle is collected.
_ATTRIBUTE = "_tf_dap_tape"


def has_tape(graph: Any) -> bool:
    return hasattr(graph, _ATTRIBUTE)


def tape_of(graph: Any) -> Tape:
    tape: Tape | None = getattr(graph, _ATTRIBUTE, None)
    if tape is None:
        tape = Tape(getattr(graph, "name", "graph"))
        setattr(graph, _ATTRIBUTE, tape)
    return tape
