"""An immutable point in one call of a graph: its line, its op, and the values there."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import tensorflow as tf

from tf_dap.engine.function_run import AFTER, BEFORE, BEFORE_ALL_EDITS, FunctionRun, Route
from tf_dap.engine.plan import CallEdge, Line, Plan, PlanEntry
from tf_dap.engine.xla_lists import Operand
from tf_dap.graph.definition import Node, Slot
from tf_dap.graph.inlining import Scope
from tf_dap.source_map.events import Event, Gradient
from tf_dap.source_map.snapshots import NotAvailable, Ref


@dataclass(frozen=True, slots=True)
class Place:
    """A position in one run of a function. Moving gives a new place, and changes nothing in the run."""

    run: FunctionRun
    position: int
    """The entries of the plan before this index have happened."""
    scope: Scope
    """Which function it is in. A plan holds several if TensorFlow inlines calls."""
    op: Node | None = None
    """The op that it is about. That need not be at the position: a fault's stop is at the start of its line."""
    is_after: bool = False
    """Whether it counts as just after the previous entry, and not as just before the next."""
    is_inside_op: bool = False
    """Whether the call, branch or loop at the position is running, so that an edit counts only from after that op."""
    is_past: bool = False
    """Whether the run has gone on since, so that an edit would reach nothing."""
    read_only_because: str | None = None
    """Why neither a tensor nor a variable can be set here."""

    @classmethod
    def at(cls, run: FunctionRun, position: int) -> Place:
        """Just before the entry at a position, and about that entry's op if it has one."""
        plan = run.plan
        entry = _entry_at(plan, position)
        if isinstance(entry, Line):
            return cls(run, position, entry.scope)
        node = entry.call if isinstance(entry, CallEdge) else entry
        if node is None:
            return cls(run, position, plan.root)
        return cls(run, position, plan.scopes.get(node, plan.root), node)

    @classmethod
    def of_op(cls, run: FunctionRun, node: Node) -> Place:
        """Just before an op."""
        return cls.at(run, run.plan.index[node])

    @property
    def plan(self) -> Plan:
        return self.run.plan

    @property
    def node(self) -> Node:
        """`op`, for a place that is known to be about one."""
        assert self.op
        return self.op

    @property
    def entry_index(self) -> int:
        """Of the entry that the place is just before, or just after."""
        return self.position - self.is_after

    @property
    def entry(self) -> PlanEntry | None:
        """That entry. There is none at the end of the function."""
        return _entry_at(self.plan, self.entry_index)

    @property
    def route(self) -> Route:
        """Routes sort in the order of time, and are the same in each replay of the call."""
        return (*self.run.route, self.entry_index, AFTER if self.is_after else BEFORE)

    # Moving

    def moved_to(self, position: int) -> Place:
        moved = Place.at(self.run, position)
        if self.is_past or self.read_only_because:
            return replace(moved, is_past=self.is_past, read_only_because=self.read_only_because)
        return moved

    def before(self, node: Node) -> Place:
        return self.moved_to(self.plan.index[node])

    def after(self) -> Place:
        """Just after the entry at the position."""
        return replace(self, position=self.position + 1, is_after=True, is_inside_op=False)

    def at_end(self) -> Place:
        """Where the function has returned."""
        return self.moved_to(self.plan.end)

    def before_all_edits(self) -> Place:
        """Where each tensor is what its own op gives, whatever the user has set in its place."""
        return self.moved_to(BEFORE_ALL_EDITS)

    def about(self, node: Node) -> Place:
        """The same position, as seen from the function that has this op."""
        return replace(self, scope=self.plan.scopes[node], op=node)

    def in_scope(self, scope: Scope) -> Place:
        """The same position, as seen from another of the plan's functions."""
        return replace(self, scope=scope, op=None)

    def looking_back(self) -> Place:
        return replace(self, is_past=True)

    def keep_readable(self) -> Place:
        """A place whose present values can still be read when the run has gone on. It computes nothing."""
        return replace(self, run=self.run.keep_readable())

    # The functions around it

    @property
    def depth(self) -> int:
        """How many calls, branches and loops lead here."""
        return self.run.depth + self.scope.depth

    def caller(self) -> Place | None:
        """The place in the calling function, which is about the call, branch or loop that runs this one."""
        if self.scope.call:
            return self.about(self.scope.call)
        return self.in_parent()

    def in_parent(self) -> Place | None:
        """Like `caller`, but past the calls that are inlined in this run."""
        parent = self.run.parent
        via = self.run.via
        if not (parent and via):
            return None
        return Place(
            parent,
            self.run.position_in_parent,
            parent.plan.scopes[via],
            via,
            is_inside_op=True,
            is_past=self.is_past,
            read_only_because=self.read_only_because,
        )

    def chain(self) -> list[Place]:
        """A place in each running function, innermost first."""
        places = [self]
        while caller := places[-1].caller():
            places.append(caller)
        return places

    def with_parents(self) -> list[Place]:
        """A place in each run that is in progress, innermost first."""
        places = [self]
        while outer := places[-1].in_parent():
            places.append(outer)
        return places

    @property
    def root(self) -> Place:
        """The place in the function that Python has called."""
        return self.chain()[-1]

    def is_in_same_function(self, other: Place) -> bool:
        return self.run is other.run and self.scope is other.scope

    def holders(self, ref: Ref) -> list[tuple[Place, Slot]]:
        """Where the function that made a tensor has it, and those that captured it. Only running functions count."""
        found = []
        for place in self.chain():
            slot = place.scope.slot_of(ref)
            if slot is not None:
                found.append((place, slot))
        if not found:
            raise NotAvailable(self.run.missing_tensor_reason)
        return found

    # Lines

    @property
    def site(self) -> Event | None:
        """The line of this very function that made the op, or else the line at the position."""
        if self.op:
            return self.plan.sites.get(self.op)
        entry = self.entry
        return entry.event if isinstance(entry, Line) else None

    @property
    def line(self) -> Event | None:
        """The user's innermost line that leads here. For library code, that is in a caller."""
        return self.line_from(self.site)

    def line_from(self, site: Event | None) -> Event | None:
        stack = self.stack_from(site)
        return stack[0][0] if stack else None

    def stack(self) -> list[tuple[Event, Place]]:
        """The user's frames, innermost first."""
        return self.stack_from(self.site)

    def stack_from(self, top: Event | None) -> list[tuple[Event, Place]]:
        """The user's frames, if this function stood at the line `top`."""
        own = [(event, self) for event in top.with_callers()] if top else []
        caller = self.caller()
        below = caller.stack() if caller else []
        if own and below and self.run.is_block_of(own[-1][0].call, below[0][0].call):
            below = below[1:]  # a branch or a loop's body is no frame of its own
        if own and not own[-1][0].call.is_model_line:
            below = list(itertools.dropwhile(lambda frame: frame[0].call.part, below))  # eager code has no such frame
        return own + below

    def forward_op(self) -> Gradient | None:
        """The forward op that this place's op is the gradient of. An op of the user's backward function has none.

        An op with no line, such as one inside the gradient of a loop, goes by the op that runs its function.
        """
        number = self.plan.op_numbers[self.node]
        source_map = self.scope.function.source_map
        if self.site or source_map.gradient_at(number):
            return source_map.forward_op_at(number)
        caller = self.caller()
        return caller.forward_op() if caller else None

    def blamed_line(self) -> Event | None:
        """The user's line that is responsible for the op. For a gradient op, that is the line of its forward op."""
        forward = self.forward_op()
        forward_site = forward.site if forward else None
        return self.line_from(forward_site or self.site)

    # Values

    @property
    def reader(self) -> Node | None:
        """The op that is about to read its inputs here. A gradient op gets them as its forward op had them."""
        entry = _entry_at(self.plan, self.position)
        if isinstance(entry, Node) and (entry is self.op or self.is_past):
            return entry
        return None

    def value(self, slot: Slot) -> tf.Tensor:
        """Raises NotAvailable if no true value can be had."""
        return self.run.value(slot, self.position, self.reader)

    def cached_value(self, slot: Slot) -> tf.Tensor | None:
        """None if the tensor would need computing."""
        return self.run.cached_value(slot, self.position, self.reader)

    def compute(self, slots: Sequence[Slot]) -> None:
        """Cache as many of these tensors as can be had, in few graph calls."""
        self.run.compute(slots, self.position, self.reader)

    def source_of(self, slot: Slot) -> Slot | tf.Tensor:
        """The value that the user has set for a tensor, or else the slot that it is computed in."""
        return self.run.source_of(slot, self.position, self.reader)

    def variables(self, slots: Sequence[Slot]) -> dict[Slot, Operand]:
        """Handles that hold these arguments' variables as they are here. They must not be written."""
        return self.run.variables(slots, self.position)

    def variables_shown(self) -> AbstractContextManager[None]:
        """Meanwhile, Python finds each variable as it is here."""
        return self.run.variables_shown(self.position, self.read_only_because)

    def is_reached(self) -> bool:
        """False if an op before this place fails. Finding out compiles a graph and dry-runs it."""
        return self.run.is_reached(self.position)

    def has_passed(self, node: Node) -> bool:
        return self.run.has_passed(node, self.position, self.reader)

    def edit(self, slot: Slot, tensor: Operand) -> None:
        """Give the ops from here on another tensor."""
        self.run.edit(slot, tensor, self.position, self.is_inside_op)

    def device(self, node: Node | None, default: str = "") -> str:
        """Where an op was asked to run, or else where the function's arguments are."""
        names = [node.proto.device if node else "", default]
        names += [caller.node.proto.device for caller in self.chain()[1:]]
        for slot in range(self.plan.definition.argument_count):
            argument = self.cached_value(slot)
            if argument is not None:
                names.append(argument.device)
        name = next((name for name in names if name), "/device:CPU:0")
        device = tf.DeviceSpec.from_string(name)
        return f"{device.device_type or 'CPU'}:{device.device_index or 0}"


def _entry_at(plan: Plan, position: int) -> PlanEntry | None:
    return plan.entries[position] if 0 <= position < len(plan.entries) else None
