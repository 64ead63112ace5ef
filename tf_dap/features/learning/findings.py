"""What the "not learning" filter stops for, and the Model view lists."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from tf_dap.engine.api import Place
from tf_dap.features.learning import NOT_LEARNING
from tf_dap.features.learning.places import source_line
from tf_dap.stops.findings import Culprit, Finding
from tf_dap.tracing.variable_log import SourceLine

TITLE = "Not learning"
_MAX_NAMES = 3


class Diagnosis(NamedTuple):
    """A likely reason why a model does not learn, with the op or else the line to blame."""

    kind: str
    text: str  # what is wrong, and what to try
    op: Place | None
    line: SourceLine | None = None
    """With neither an op nor a line, the stop is on the line that has called the step, such as `fit`."""
    names: Mapping[str, object] = {}  # that a stop on `line` shows
    model: int = 0  # the number of the model, so that each of a sweep is judged anew

    def place(self) -> SourceLine | None:
        """The user's line that leads to the op, or else `line`."""
        ops_line = source_line(self.op) if self.op else None
        return ops_line or self.line

    def key(self) -> Hashable:
        """What makes two diagnoses one, also after a retrace and in another layer of the same class."""
        if line := self.place():
            return self.model, self.kind, line
        return self.model, self.kind, self.op.node.name if self.op else None

    def as_finding(self) -> Finding:
        """The op has been chosen with its line in mind, so a gradient op is not traded for its forward op."""
        culprit = None
        if self.op:
            culprit = Culprit.of_op_on(self.op, self.op.site, self.line)
        elif self.line:
            culprit = Culprit.of_line(self.line)._replace(names=self.names)
        return Finding(NOT_LEARNING.name, TITLE, self.text, culprit, self.key())


def format_number(value: float) -> str:
    """A number for a sentence, such as 0.0039, 255 or 90,000."""
    return f"{float(f'{value:.3g}'):,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def listed(names: Sequence[str]) -> str:
    """The names as in "a, b, c and 2 more"."""
    shown = list(names[:_MAX_NAMES])
    if len(names) > _MAX_NAMES:
        shown.append(f"{len(names) - _MAX_NAMES} more")
    last = shown.pop()
    return f"{', '.join(shown)} and {last}" if shown else last
