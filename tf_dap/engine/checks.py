"""What the graph can do by itself before it writes: test a condition, look for a NaN, measure a tensor."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple

from tf_dap.engine.plan import Plan
from tf_dap.graph.definition import Node, Slot
from tf_dap.graph.writer import FunctionWriter, Typed


class CheckInputs(NamedTuple):
    """What a check needs from a range of positions."""

    tensors: Sequence[tuple[Slot, int]] = ()  # each as it is at that position
    variables: Sequence[tuple[Slot, int]] = ()  # likewise
    nodes: Sequence[Node] = ()  # which must have run without an error
    is_unconditional: bool = False  # it is made although it reads nothing

    def __bool__(self) -> bool:
        return bool(self.tensors or self.variables or self.nodes or self.is_unconditional)


class Check(abc.ABC):
    """Ops that are added to a segment, whose writes and effects wait for them. Checks know nothing of each other."""

    runs_apart_under_xla = False
    """Whether it gets a call of its own under XLA, because one more reader of its tensors could change the results."""
    uses_xla_kernels = True
    """Whether XLA may compile its own ops too. If not, they run after the XLA call that computes its tensors."""

    @abc.abstractmethod
    def inputs(self, plan: Plan, start: int, until: int) -> CheckInputs:
        """What it reads in a segment. If that is nothing, it is left out."""

    @abc.abstractmethod
    def write(self, writer: FunctionWriter, tensors: Sequence[Typed]) -> str | None:
        """Add the nodes that test the watched tensors, and then variables, each given with its dtype.

        Returns a boolean that is true to halt, or None if it is enough that they could be computed.
        """

    def write_reading(self, writer: FunctionWriter, tensors: Sequence[Typed]) -> Sequence[Typed]:
        """Add the nodes of what the segment is to return for this check, and give those tensors with their dtypes."""
        return ()
