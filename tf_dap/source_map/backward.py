"""What a backward pass made of a graph: which tensor is the gradient of which."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tf_dap.source_map.snapshots import Ref, Unknown

Key: TypeAlias = Hashable
"""What has a gradient: a symbolic tensor's `Ref`, a variable's description, or an eager tensor's id."""


class Slices(NamedTuple):
    """A gradient that is a `tf.IndexedSlices`."""

    values: Ref
    indices: Ref
    dense_shape: Ref | None


Term: TypeAlias = Ref | Slices | Unknown
"""A gradient, or one term of it."""


def refs_of(term: Term | None) -> list[Ref]:
    """The tensor that holds a gradient's elements, if there is one."""
    return [term.values] if isinstance(term, Slices) else [term] if isinstance(term, Ref) else []


@dataclass(eq=False, slots=True)
class Tape:
    """The snapshot of a `tf.GradientTape`."""

    watched: set[Key] = field(default_factory=set)
    spans: list[tuple[int, range]] = field(default_factory=list)  # of the ops that it recorded, by source map

    def has_recorded(self, source_map: int, op_number: int) -> bool:
        """Whether it was recording then. In another function's graph, that depends on the call and counts as true."""
        own = [span for serial, span in self.spans if serial == source_map]
        return not own or any(op_number in span for span in own)


class Derivative(NamedTuple):
    """The gradient function of one op, as it was traced."""

    positions: range  # of the ops that it made
    events: range  # of the user's lines that it ran
    upstream: list[Term]
    results: list[Term]


class Origin(enum.Enum):
    """Who asked for a backward pass."""

    USER = enum.auto()  # with `tape.gradient` or `tf.gradients`
    NESTED = enum.auto()  # a gradient function, as that of `tf.recompute_grad` does
    BODY = enum.auto()  # TensorFlow, for the gradient of a call, branch or loop


@dataclass(eq=False, slots=True)
class BackwardPass:
    """One differentiation of a graph. It belongs to the source map of the graph that computes the gradients."""

    origin: Origin
    forward: int  # the serial number of the source map that was differentiated
    targets: list[Ref]
    positions: range = range(0)
    tape: Tape | None = None
    has_output_gradients: bool = False
    wants_zeros: bool = False  # in place of None
    loss_scale: Ref | None = None
    unscaled_loss: Ref | None = None  # if the target is just that times the scale
    sources: list[Key] = field(default_factory=list)
    gradients: dict[Key, list[Term]] = field(default_factory=dict)  # each is the sum of its terms
    derivatives: dict[str, Derivative] = field(default_factory=dict)  # of calls, branches, loops and custom gradients
