"""The source map of a graph: what the user's code did while the graph was built, as a list of events."""

from __future__ import annotations

import bisect
import enum
import itertools
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, CodeType
from typing import Any, NamedTuple

from tf_dap.source_map.backward import BackwardPass
from tf_dap.source_map.history import Moment
from tf_dap.source_map.ranges import RangeIndex
from tf_dap.source_map.snapshots import Ref, Snapshot

MAX_EVENTS = 500_000  # of one graph


class Statement(NamedTuple):
    """A statement of the user's, which may span several lines."""

    line: int  # where a stop is shown
    binds: frozenset[int]  # the lines on which a breakpoint stops at this statement

    @classmethod
    def at(cls, line: int) -> Statement:
        """A statement of one line."""
        return cls(line, frozenset({line}))

    def without_breakpoints(self) -> Statement:
        """The same place, where no line's breakpoint stops."""
        return self._replace(binds=frozenset())


@dataclass(eq=False, slots=True)
class UserFunction:
    """A function as the user wrote it, however often it is traced or converted.

    The fields from `traced` on collect what the traces found, to explain why a breakpoint does not fire.
    """

    code: CodeType
    path: str  # in the form that the debugger uses
    stamp: int | None = None  # a checksum of the file: see stamps.py
    text: str = field(default="", repr=False)  # of the file, when the function was first traced
    traced: set[Statement] = field(default_factory=set)  # the statements that went into a graph
    unsupported_reasons: dict[Statement, str] = field(default_factory=dict)  # why no graph can stop at a statement
    ran_as_python: set[int] = field(default_factory=set)  # the lines at which Python itself could stop
    builds_model: bool = False  # only its lines that construct or wire a Keras model's parts are in a graph
    failure: str | None = None  # the error that ended its latest trace
    is_source: bool = True  # False for the made-up function of a frame that shows one op
    compiled: bool = False  # some trace of it became a TensorFlow function, which a scratch graph never does


class Replica(NamedTuple):
    """One of the copies of a function that a distribution strategy runs."""

    number: int
    device: str
    strategy: weakref.ref[object]


class PartRole(enum.Enum):
    """What a part of a Keras model does."""

    LAYER = enum.auto()
    LOSS = enum.auto()
    METRIC = enum.auto()
    OPTIMIZER = enum.auto()


class KerasPart(NamedTuple):
    """A layer, loss, metric or optimizer."""

    role: PartRole
    name: str

    @property
    def noun(self) -> str:
        """Such as "optimizer adam". The total loss and all the metrics are only "loss" and "metrics"."""
        role = self.role.name.lower()
        return self.name if self.name in (role, f"{role}s") else f"{role} {self.name}"


@dataclass(eq=False, slots=True)
class Call:
    """One call of a user's function during a trace. Its events can span the graphs of its branches and loops.

    A line that has put a Keras model together ran before the trace, but gets a `Call` too: a Functional API line, and
    the line that constructed a part of the model, once for each call of that part.
    """

    function: UserFunction
    globals: dict[str, Any]
    direct: bool  # called by the user's code itself, with no library in between
    layer: str | None = None  # the name and class of the innermost Keras layer or tf.Module that was being called
    replica: Replica | None = None
    cells: Mapping[str, CellType] = field(default_factory=dict)  # closure variables that Python may rebind
    depth: int = 0  # how many of the user's functions and Functional API lines are running. A function counts itself.
    is_model_line: bool = False  # it stands for a line that put a model together
    part: KerasPart | None = None  # what that line constructed, if it is no Functional API line
    batch: Snapshot = None  # for such a line: the data of the Keras step that runs it

    def is_peer_of(self, other: Call) -> bool:
        """Whether Step Over and Step Back go from a line of this call to a line of the other.

        From a layer's line they go to the next layer's, and pass over the function of a Lambda layer in between.
        """
        if other is self:
            return True
        is_among_parts = self.part or (self.is_model_line and other.part)
        return bool(is_among_parts) and other.depth <= self.depth


class Kind(enum.Enum):
    """What an event marks."""

    LINE = enum.auto()  # a statement is about to run
    POSITION = enum.auto()  # no stop of its own: the line that a frame shows while something that it calls runs
    BREAK = enum.auto()  # breakpoint() was called
    PRINT = enum.auto()  # print() was called, and is to run with the graph
    RETURN = enum.auto()
    GAP = enum.auto()  # the ops that follow are not this call's, though the call has not returned
    PART_END = enum.auto()  # a Keras part has returned. Only a function breakpoint with its name stops here.


@dataclass(eq=False, slots=True)
class Event:
    """A line or a return of the user's code, with how many ops the graph had then and snapshots of the names."""

    kind: Kind
    call: Call
    statement: Statement
    ops_before: int
    caller: Event | None  # only within the same graph; the engine supplies the frames below
    locals: Mapping[str, Snapshot]
    globals: Mapping[str, Snapshot]  # only the globals that the function names
    unless: tuple[Ref, ...] = ()
    """For a loop's header: the flags for `break` and `return`. Once one of them is true, the header is passed over."""
    resumes_caller: bool = True  # for a return: False if a library calls the user's code again before it returns
    is_first: bool = False  # this is the first line of its call
    moment: Moment | None = None  # leads to what Python's objects held at this line
    layer_call: Snapshot = None  # of what Keras keeps for the layer call that the line is in
    printed: tuple[Snapshot, Snapshot, Snapshot] | None = None
    """For a `print`: its values, its options, and the tensors that were formatted into its strings, by their text."""

    @property
    def site_after(self) -> Event | None:
        """The event that the ops made after this event belong to. After a return, that is the calling line."""
        return self.caller if self.kind in (Kind.RETURN, Kind.GAP, Kind.PART_END) else self

    def with_callers(self) -> Iterator[Event]:
        """This event and the lines that called it, innermost first."""
        event: Event | None = self
        while event:
            yield event
            event = event.caller


class Gradient(NamedTuple):
    """Some ops of a graph that together are the gradient of one forward op, which may be in another graph."""

    op_numbers: range  # of the gradient's ops
    source_map: SourceMap  # of the forward op
    op_number: int  # of the forward op
    name: str  # of the forward op
    op: str  # the forward op's type

    @property
    def site(self) -> Event | None:
        """The line that made the forward op."""
        return self.source_map.site_of(self.op_number)


class LayerCall(NamedTuple):
    """One call of a Keras layer."""

    name: str
    op_numbers: range  # of the ops that the layer made, including the ops of the layers inside it
    output: Ref
    input: Ref | None = None  # its first
    layer: weakref.ref[Any] | None = None  # a recording has none


class SettingCall(NamedTuple):
    """One call of a Keras loss or optimizer, or of a model's metrics."""

    role: PartRole
    names: tuple[str, ...]
    """The built-in loss, such as "binary_crossentropy", or the metrics. It is empty for a loss of the user's."""
    part: weakref.ref[Any]  # for the metrics, their model
    op_number: int  # how many ops the graph had at its end
    tensors: Mapping[str, Ref]  # those of `y_true`, `y_pred` and `sample_weight` that are plain tensors
    takes_logits: bool = False
    reads_past_activation: bool = False  # Keras computes the loss from the input of the last softmax or sigmoid
    skips_rows: bool = False  # a mask or an `ignore_class` leaves some predictions out of the loss


_serials = itertools.count()


@dataclass(eq=False, slots=True)
class SourceMap:
    """The events of one graph, with its gradients and layer calls. A `Ref` names the map by its serial number."""

    name: str
    serial: int = field(default_factory=_serials.__next__)
    events: list[Event] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    backward_passes: list[BackwardPass] = field(default_factory=list)
    layer_calls: list[LayerCall] = field(default_factory=list)  # in the order of their returns
    setting_calls: list[SettingCall] = field(default_factory=list)
    calls: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    """Numbers the calls of the graph. A counter is safe under threads."""
    abandoned: str | None = None  # why the events were dropped, if they were
    _gradient_index: RangeIndex | None = field(default=None, init=False, repr=False)

    def site_of(self, op_number: int) -> Event | None:
        """Where the user's stack stood when the op with this number was made."""
        events_before = bisect.bisect_right(self.events, op_number, key=lambda event: event.ops_before)
        if not events_before:
            return None
        return self.events[events_before - 1].site_after

    def gradient_at(self, op_number: int) -> Gradient | None:
        """The gradient that the op with this number is part of.

        Where gradients are nested this is the innermost, which comes first in the list.
        """
        index = self._gradient_index
        if index is None or index.count != len(self.gradients):  # the list only grows
            index = RangeIndex([gradient.op_numbers for gradient in self.gradients])
            self._gradient_index = index
        found = index.first_holding(op_number)
        return None if found is None else self.gradients[found]

    def forward_op_at(self, op_number: int) -> Gradient | None:
        """The forward op that the op with this number is the gradient of.

        An op that a line of the user's own backward function has made has none, since that line is to blame for it.
        """
        gradient = self.gradient_at(op_number)
        if not gradient:
            return None
        site = self.site_of(op_number)
        if site and self._is_in_gradient_function(site, gradient):
            return None
        return gradient

    def _is_in_gradient_function(self, line: Event, gradient: Gradient) -> bool:
        """Whether the line that made one of a gradient's ops was run by the gradient function.

        Two lines can begin right at the gradient's first op: a `tape.gradient` line that has made no op yet, and the
        first line of the user's backward function. Only the events that the function ran tell them apart.
        """
        first_op = gradient.op_numbers.start
        if line.ops_before != first_op:
            return line.ops_before > first_op
        for backward_pass in self.backward_passes:
            derivative = backward_pass.derivatives.get(gradient.name)
            if derivative and derivative.op_numbers == gradient.op_numbers:
                return line in self.events[derivative.events.start : derivative.events.stop]
        return False

    def blamed_site_of(self, op_number: int) -> Event | None:
        """The line that is responsible for the op with this number: its forward op's line, or else its own."""
        forward = self.forward_op_at(op_number)
        return forward.site if forward else self.site_of(op_number)

    def abandon(self, reason: str = "tf-dap failed to record its graph") -> None:
        """Drop the events, so that the graph runs undebugged. An incomplete map would show wrong values."""
        self.abandoned = reason
        for event in self.events:
            event.call.function.unsupported_reasons[event.statement] = reason
        self.events = []

    def abandon_if_full(self) -> str | None:
        """Abandon a map that has too many events, and return what to tell the user."""
        if len(self.events) < MAX_EVENTS:
            return None
        self.abandon(f"its graph traced more than {MAX_EVENTS:,} lines")
        return f"{self.name} traced more than {MAX_EVENTS:,} lines, so it runs undebugged."
