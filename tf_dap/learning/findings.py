"""What the "not learning" filter stops for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tf_dap.faults.exclusions import is_excluded
from tf_dap.learning.places import Op
from tf_dap.record.variable_log import SourceLine

TITLE = "Not learning"
_MAX_NAMES = 3


class Finding(NamedTuple):
    """A likely reason why a model does not learn, with the op or else the line to blame."""

    kind: str
    text: str  # what is wrong, and what to try
    op: Op | None
    line: SourceLine | None = None

    def place(self) -> SourceLine | None:
        return self.op.line() if self.op else self.line

    def key(self) -> Hashable:
        """What makes two findings one, also after a retrace and in another layer of the same class."""
        return self.kind, self.place() or (self.op and self.op.node.name)

    def is_excluded(self, exclusions: str) -> bool:
        event, line = self.op and self.op.event(), self.place()
        lines = event.statement.binds if event else frozenset([line.line] if line else [])
        nodes = [(self.op.node.name, self.op.node.op)] if self.op else []
        return is_excluded(exclusions, line.path if line else "", lines, nodes)


def listed(names: Sequence[str]) -> str:
    rest = [f"{len(names) - _MAX_NAMES} more"] * (len(names) > _MAX_NAMES)
    *others, last = [*names[:_MAX_NAMES], *rest]
    return f"{', '.join(others)} and {last}" if others else last
