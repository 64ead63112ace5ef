"""What a filter has found, and what it blames. A feature stops for a finding with `CallObserver.report`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tf_dap.engine.api import Place
from tf_dap.source_map.events import Event, Gradient
from tf_dap.stops import exclusions, progress
from tf_dap.stops.stop import Stop
from tf_dap.tf_internals.pipelines import Stage
from tf_dap.tracing.variable_log import SourceLine


class Culprit(NamedTuple):
    """What a finding blames: the names by which the user can exclude it, and where its stop is shown.

    With neither an `op` nor a `made_at`, the stop is in the user's innermost Python frame.
    """

    path: str
    lines: frozenset[int]
    """The lines of the blamed statement in that file."""
    named_ops: tuple[tuple[str, str], ...] = ()
    """The name and the type of each blamed op."""
    op: Place | None = None
    site: Event | None = None
    """The line to show the op on, if the op's own function has one."""
    made_at: SourceLine | Stage | None = None
    """The line that made a weight or a tf.data stage. It is shown if no line of a graph leads to the op."""
    forward_op: Gradient | None = None
    """If this is set, the stop shows the values of this op's forward pass."""
    names: Mapping[str, object] = {}
    """What the frame on the line `made_at` shows, such as the layer that was made there."""

    @classmethod
    def of_op(cls, op: Place, made_at: SourceLine | None = None) -> Culprit:
        """Blame the op that a place is about. A gradient op is blamed on the line of its forward op.

        `made_at` is for an op that no line of the user's leads to, as in a Sequential model.
        """
        forward = op.forward_op()
        if not forward:
            return cls.of_op_on(op, op.site, made_at)
        culprit = cls.of_op_on(op, forward.site or op.site, made_at)
        return culprit.also_named(forward)._replace(forward_op=forward)

    @classmethod
    def of_op_on(cls, op: Place, site: Event | None, made_at: SourceLine | None = None) -> Culprit:
        """Blame an op on the user's innermost line from `site` outwards, or if there is none on `made_at`."""
        named_ops = ((op.node.name, op.node.op),)
        if event := op.line_from(site):
            return cls(event.call.function.path, event.statement.binds, named_ops, op, site, made_at)
        return cls.of_line(made_at)._replace(named_ops=named_ops, op=op, site=site)

    @classmethod
    def of_line(cls, made_at: SourceLine | Stage | None) -> Culprit:
        """Blame a line that has long run, and is no part of a graph."""
        if made_at is None:
            return cls("", frozenset())
        path = made_at.code.co_filename if isinstance(made_at, Stage) else made_at.path
        return cls(path, frozenset([made_at.line]), made_at=made_at)

    def also_named(self, forward: Gradient) -> Culprit:
        """The same culprit, which the user can also exclude by its forward op."""
        return self._replace(named_ops=(*self.named_ops, (forward.name, forward.op)))

    def is_excluded(self, excluded_places: str) -> bool:
        return exclusions.is_excluded(excluded_places, self.path, self.lines, self.named_ops)

    def identity(self) -> Hashable:
        """What stays the same in each pass of a loop and after a retrace: the statement, or else the op's name."""
        return (self.path, self.lines) if self.lines else self.named_ops


class Finding(NamedTuple):
    """Something that a filter has found, and that the user should stop for."""

    filter_name: str
    title: str
    text: str
    where: Place | SourceLine | Culprit | None = None
    """A place that is about an op, or a line outside any graph. None is the user's Python line that is running."""
    key: Hashable = None
    """Findings of a filter with equal keys stop only once. With None, each blamed line stops once."""
    is_error: bool = False
    """Whether the call cannot go on, unless the user sets a value."""
    progress: Mapping[str, str] = {}
    """How far the program has got, besides Keras' epoch and batch, which are added."""

    def as_stop(self) -> Stop:
        """Call this on the thread that is to stop."""
        whole_progress = {**self.progress, **progress.of_this_thread()}
        return Stop.for_finding(self.title, self.text, whole_progress, self.is_error)
