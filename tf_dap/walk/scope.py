"""One execution of one graph function, and the tensors that it has computed so far."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_dap.tape.events import Event
from tf_dap.tape.snapshots import NotAvailable, Ref, Refused
from tf_dap.tf_internals import execution
from tf_dap.walk import ops
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.plan import Plan
from tf_dap.walk.stretch import Stretch, compile_nodes


class Scope:
    def __init__(self, plan: Plan, inputs: Sequence[Any], parent: Scope | None, site: Event | None) -> None:
        self.plan = plan
        self.parent = parent
        self._site = site
        self.values: dict[Slot, Any] = dict(enumerate(inputs))
        self.position = 0
        self.edited_constants: frozenset[Slot] = frozenset()
        self.call_number: int = parent.call_number if parent else plan.function.recording.tape.calls

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def stack(self, top: Event | None) -> list[tuple[Event, Scope]]:
        """The user's frames, innermost first."""
        own = [(event, self) for event in top.with_callers()] if top else []
        below = self.parent.stack(self._site) if self.parent else []
        if own and below and own[-1][0].call is below[0][0].call:  # a branch or loop of that same function
            return own + below[1:]
        return own + below

    def run(self, stretch: Stretch, inputs: Sequence[Any] | None = None) -> Sequence[Any]:
        if inputs is None:
            inputs = [self.value(slot) for slot in stretch.inputs]
        return self.call(stretch.name, inputs, len(stretch.outputs), self.plan.function.name)

    def call(self, name: str, inputs: Sequence[Any], output_count: int, known_as: str) -> Sequence[Any]:
        try:
            return execution.call(name, inputs, output_count)
        except tf.errors.OpError as error:
            # Name the user's functions, outermost first, and TensorFlow will add where the op was defined.
            names = [scope.plan.function.name for scope in self.chain()][::-1]
            tags = " ".join(map(execution.function_tag, dict.fromkeys([*names, known_as])))
            message = error.message.replace(execution.function_tag(name), tags, 1)
            execution.reword(error, message.replace(name, names[0]))
            raise

    def value(self, slot: Slot) -> Any:
        if slot not in self.values:
            self.values[slot] = self._compute(slot)
        return self.values[slot]

    def _compute(self, slot: Slot) -> Any:
        """Constants, and dead ops, which a plain run prunes."""
        definition, function = self.plan.definition, self.plan.function
        if definition.is_constant(slot):
            return function.cached(("constant", slot), lambda: self.run(self._compiled(slot, ()))[0])
        nodes: set[Node] = set()
        todo = [slot]
        while todo:
            source = todo.pop()
            node = definition.producers[source]
            if source in self.values or definition.is_constant(source) or node in nodes:
                continue
            if node is None or node in self.plan.live:
                raise NotAvailable("the graph has not computed it yet, or has let go of it")
            self._check_harmless(node)
            nodes.add(node)
            todo.extend(node.inputs)
        try:
            return self.run(self._compiled(slot, sorted(nodes, key=self.plan.index.__getitem__)))[0]
        except tf.errors.OpError as error:
            cause = error.message.rpartition("}} ")[2].partition("\n")[0]
            raise NotAvailable(f"the graph never uses it, and computing it fails: {cause}") from None

    def _compiled(self, slot: Slot, nodes: Sequence[Node]) -> Stretch:
        fed = self.edited_constants
        return self.plan.function.cached(
            ("on demand", slot, tuple(nodes), fed),
            lambda: compile_nodes(self.plan.definition, nodes, [slot], fed=fed),
        )

    def _check_harmless(self, node: Node) -> None:
        if not node.stateful:
            return
        library = self.plan.function.library
        if any(library[name].has_effects for name in node.bodies) if node.bodies else node.op not in ops.READS:
            raise NotAvailable(f"the graph never uses it, and running its {node.op} op would change state")
        resources = {slot for slot in node.inputs if self.plan.definition.dtypes[slot] == tf.resource}
        for step in self.plan.steps[self.plan.index[node] : self.position]:
            may_write = isinstance(step, Node) and step in self.plan.live and step.op not in ops.READS
            if may_write and isinstance(step, Node) and not resources.isdisjoint(step.inputs):
                raise NotAvailable("the graph never uses it, and the variable that it reads has changed since")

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
            if scope.plan.definition.is_constant(slot):
                scope.edited_constants |= {slot}

    def facts(self, event: Event) -> dict[str, str]:
        scopes = list(self.chain())
        facts = {"function": scopes[-1].plan.function.recording.tape.name, "call": str(self.call_number)}
        if len(scopes) > 1:
            facts["inside"] = " > ".join(scope.plan.function.recording.tape.name for scope in scopes[-2::-1])
        if event.call.layer:
            facts["layer"] = event.call.layer
        facts["device"] = self._device(event)
        return facts

    def _device(self, event: Event) -> str:
        """Where the line's first op was asked to run, or else where the latest values are."""
        following = self.plan.steps[self.plan.steps.index(event) + 1 :][:1]
        asked = [step.proto.device for step in following if isinstance(step, Node)]
        held = [tensor.device for scope in self.chain() for tensor in reversed(scope.values.values())]
        device = tf.DeviceSpec.from_string(next(filter(None, asked + held), "/device:CPU:0"))
        return f"{device.device_type}:{device.device_index or 0}"
