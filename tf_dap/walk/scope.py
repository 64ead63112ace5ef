"""One execution of one graph function, and the tensors that it has computed so far."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_dap.source_map.events import Call, Event
from tf_dap.source_map.snapshots import NotAvailable, Ref, Refused
from tf_dap.tf_internals import execution
from tf_dap.walk import ops, xla
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.functions import Function
from tf_dap.walk.plan import Plan
from tf_dap.walk.stretch import Stretch, compile_nodes


class Scope:
    def __init__(self, plan: Plan, inputs: Sequence[Any], parent: Scope | None = None, via: Node | None = None) -> None:
        """`via` is the parent's node that runs this function."""
        self.plan = plan
        self.parent = parent
        self.via = via
        self.values: dict[Slot, Any] = dict(enumerate(inputs))
        self.position = 0
        self.depth: int = parent.depth + 1 if parent else 0
        self.iteration = 0  # of the loop whose body this is
        self.next_test: Function | None = None  # that loop's, if its verdict may follow the results
        self.edited_constants: frozenset[Slot] = frozenset()
        self.call_number: int = parent.call_number if parent else plan.function.trace.source_map.calls
        self.under_xla: bool = plan.function.outline.jit or bool(parent and parent.under_xla)
        self.overwritten: set[Slot] = set()  # variables that have been written out of source order
        self.edits: dict[Slot, int] = {}  # and the position at the time

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def stack(self, top: Event | None) -> list[tuple[Event, Scope]]:
        """The user's frames, innermost first."""
        own = [(event, self) for event in top.with_callers()] if top else []
        below = self.parent.stack(self.parent.plan.sites[self.via]) if self.parent and self.via else []
        is_block = own and below and self._is_block_of(own[-1][0].call, below[0][0].call)
        return own + below[1:] if is_block else own + below

    def _is_block_of(self, inner: Call, outer: Call) -> bool:
        """Whether this graph is a branch or loop of that same function."""
        return inner is outer

    def run(self, stretch: Stretch, inputs: Sequence[Any] | None = None) -> Sequence[Any]:
        if inputs is None:
            inputs = [self.value(slot) for slot in stretch.inputs]
        return self.call(stretch.name, inputs, len(stretch.outputs), self.plan.function.name)

    def call(self, name: str, inputs: Sequence[Any], output_count: int, known_as: str) -> Sequence[Any]:
        try:
            return execution.call(name, inputs, output_count)
        except tf.errors.OpError as error:
            self.reword(error, name, known_as)
            raise

    def reword(self, error: Any, called: str, known_as: str) -> None:
        """Name the user's functions, outermost first, and TensorFlow will add where the op was defined."""
        names = [scope.plan.function.name for scope in self.chain()][::-1]
        tags = " ".join(map(execution.function_tag, dict.fromkeys([*names, known_as])))
        message = error.message.replace(execution.function_tag(called), tags, 1)
        execution.reword(error, message.replace(called, names[0]))

    def value(self, slot: Slot) -> Any:
        """What no stretch gave out is computed again, or ahead of time, if nobody could tell."""
        if slot in self.values:
            return self.values[slot]
        definition, function = self.plan.definition, self.plan.function
        if definition.is_constant(slot):
            return function.cached(("constant", slot), lambda: self.run(self._compiled([slot], ()))[0])
        (value,) = self.compute([slot])
        if (node := definition.producers[slot]) and node not in self.plan.live and self.has_passed(node):
            self.values[slot] = value
        return value

    def has_passed(self, node: Node) -> bool:
        return self.plan.index[node] < self.position

    def has_run(self, node: Node) -> bool:
        """False for an op of a TensorFlow 1 branch that is not the one running."""
        return True

    def compute(self, slots: Sequence[Slot]) -> Sequence[Any]:
        nodes = self._missing_nodes(slots)
        try:
            return self.run(self._compiled(slots, nodes))
        except tf.errors.OpError as error:
            cause = error.message.rpartition("}} ")[2].partition("\n")[0]
            raise NotAvailable(f"{self._why_missing(nodes[-1])}, and computing it fails: {cause}") from None

    def recover(self, nodes: Iterable[Node]) -> None:
        """Bring back, in one call, all that can be had of these nodes' outputs. They must be in order."""
        coming: set[Slot] = set()
        for node in nodes:
            missing = [slot for slot in node.outputs if slot in self.plan.used and not self._is_at_hand(slot)]
            is_ready = all(slot in coming or self._is_at_hand(slot) for slot in node.inputs)
            if missing and is_ready and self.can_repeat(node):
                coming.update(missing)
        if slots := sorted(coming):
            self.values.update(zip(slots, self.compute(slots), strict=True))

    def can_repeat(self, node: Node) -> bool:
        return self._objection(node) is None

    def snapshot(self) -> Scope:
        """For a later look at this moment. Nothing overwrites a tensor of this kind of scope."""
        return self

    @contextlib.contextmanager
    def standing_at(self, node: Node) -> Iterator[None]:
        position, self.position = self.position, self.plan.index[node]
        try:
            yield
        finally:
            self.position = position

    def _missing_nodes(self, slots: Sequence[Slot]) -> list[Node]:
        definition = self.plan.definition
        nodes: set[Node] = set()
        todo = list(slots)
        while todo:
            source = todo.pop()
            node = definition.producers[source]
            if self._is_at_hand(source) or node in nodes:
                continue
            if node is None:
                raise NotAvailable("the graph has let go of it")
            if objection := self._objection(node):
                raise NotAvailable(f"{self._why_missing(node)}, and {objection}")
            nodes.add(node)
            todo.extend(node.inputs)
        return sorted(nodes, key=self.plan.index.__getitem__)

    def _is_at_hand(self, slot: Slot) -> bool:
        return slot in self.values or self.plan.definition.is_constant(slot)

    def _why_missing(self, node: Node) -> str:
        if node not in self.plan.live:
            return "the graph never uses it"
        return "the graph has let go of it" if self.has_passed(node) else "the graph has not computed it yet"

    def _objection(self, node: Node) -> str | None:
        plan, at = self.plan, self.plan.index[node]
        if plan.function.is_effect(node):
            return f"running its {node.op} op would change state"
        if ops.is_collective(node.op) or node.op in ops.DATAFLOW_CONTROL:
            return f"its {node.op} op cannot be run on the side"
        if self.under_xla and (node.bodies or xla.needs_xla(node.op)) and node in plan.live:
            return f"its {node.op} op would differ outside XLA"
        if any(self.edits.get(slot, -1) > at for slot in node.inputs):
            return "you have since changed a tensor that it came from"
        resources = {slot for slot in node.inputs if plan.definition.dtypes[slot] == tf.resource}
        if not resources.isdisjoint(self.overwritten):
            return "the variable that it reads has changed since"
        for step in plan.steps[min(at, self.position) : max(at, self.position)] if resources else ():
            shares = isinstance(step, Node) and step in plan.live and not resources.isdisjoint(step.inputs)
            if shares and isinstance(step, Node) and plan.function.is_effect(step):
                return "the variable that it reads is written in between"
        return None

    def _compiled(self, slots: Sequence[Slot], nodes: Sequence[Node]) -> Stretch:
        fed = self.edited_constants
        inside = (slot for node in nodes for slot in node.outputs)
        known = frozenset(slot for slot in inside if slot in self.values)
        return self.plan.function.cached(
            ("on demand", tuple(slots), tuple(nodes), fed | known),
            lambda: compile_nodes(self.plan.definition, nodes, slots, fed=fed | known),
        )

    def _holders(self, ref: Ref) -> list[tuple[Scope, Slot]]:
        """The graph that made a tensor, and those that captured it. Only running graphs count."""
        found = [(scope, slot) for scope in self.chain() if (slot := scope.plan.slot_of(ref)) is not None]
        if not found:
            raise NotAvailable("it is a symbolic tensor of another trace, or of a branch or loop that has ended")
        return found

    def tensor(self, ref: Ref) -> Any:
        scope, slot = self._holders(ref)[0]
        return scope.value(slot)

    def fit(self, ref: Ref, value: object, index: tuple[Any, ...] = ()) -> Any:
        """`value` as a tensor that can take the place of `ref`, or of its elements at `index`."""
        old = self.tensor(ref)
        if old.dtype in (tf.resource, tf.variant):
            raise Refused(f"it is a {old.dtype.name} handle, not a value")
        try:
            new = tf.convert_to_tensor(value, dtype_hint=old.dtype)
        except (TypeError, ValueError) as error:
            raise Refused(f"the new value is not a tensor: {error}") from None
        if new.dtype != old.dtype:
            raise Refused(f"the graph needs dtype {old.dtype.name}, not {new.dtype.name}")
        if index:
            elements = part = old.numpy().copy()
            for key in index[:-1]:
                part = part[key]
            part[index[-1]] = new.numpy()
            new = tf.constant(elements, old.dtype)
        if new.shape != old.shape:
            raise Refused(f"the graph needs shape {old.shape.as_list()}, not {new.shape.as_list()}")
        return new

    def replace(self, ref: Ref, tensor: Any) -> None:
        for scope, slot in self._holders(ref):
            scope.values[slot] = tensor
            scope.edits[slot] = scope.position
            if scope.plan.definition.is_constant(slot):
                scope.edited_constants |= {slot}

    def facts(self, event: Event) -> dict[str, str]:
        scopes = list(self.chain())
        facts = {"function": scopes[-1].plan.function.trace.source_map.name, "call": str(self.call_number)}
        if len(scopes) > 1:
            facts["inside"] = " > ".join(scope.plan.function.trace.source_map.name for scope in scopes[-2::-1])
        if event.call.layer:
            facts["layer"] = event.call.layer
        if replica := event.call.replica:
            facts["replica"] = str(replica[0])
        facts["device"] = self.device(self.plan.steps[self.position : self.position + 2], replica[1] if replica else "")
        return facts

    def device(self, steps: Sequence[Node | Event], default: str = "") -> str:
        """Where the first op among `steps` was asked to run, or else where the latest values are."""
        asked = [step.proto.device for step in steps if isinstance(step, Node)] + [default]
        for scope in self.chain():
            asked += [scope.via.proto.device] if scope.via else []
        held = [tensor.device for scope in self.chain() for tensor in reversed(scope.values.values())]
        device = tf.DeviceSpec.from_string(next(filter(None, asked + held), "/device:CPU:0"))
        return f"{device.device_type or 'CPU'}:{device.device_index or 0}"
