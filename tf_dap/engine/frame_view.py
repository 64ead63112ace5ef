"""A place as the user's frames see it: by the `Ref`s that tracing has recorded, and not by slots."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import tensorflow as tf

from tf_dap.engine.place import Place
from tf_dap.engine.store import ShownTensor
from tf_dap.graph.definition import Node
from tf_dap.source_map.events import Call, Event
from tf_dap.source_map.snapshots import Items, NotAvailable, Ref, Refused, Snapshot, Unknown, live_or_snapshot
from tf_dap.tf_internals import layer_calls, variables

T = TypeVar("T")
_BYPASSED = (
    "Keras computes the loss from the logits before this softmax or sigmoid, so the loss would not change. "
    "Set the outputs of the layer before, or assign this layer's weights"
)


class TensorMeaning(NamedTuple):
    """The tensor of the graph that an object in a frame stands for."""

    seen_from: Place
    ref: Ref


class FrameView:
    """The engine's side of the `FrameValues` protocol of `stops.graph_frame`."""

    def __init__(self, place: Place) -> None:
        self.place = place

    @property
    def depth(self) -> int:
        return self.place.depth

    def stack(self, top: Event | None) -> list[tuple[Event, FrameView]]:
        """The user's frames, innermost first."""
        return [(event, FrameView(place)) for event, place in self.place.stack_from(top)]

    def is_reached(self) -> bool:
        """False if an earlier op fails. Finding out compiles a graph and dry-runs it."""
        return self.place.is_reached()

    def no_way_back(self) -> str | None:
        return self.place.run.no_way_back()

    def notice_assignments(self) -> None:
        self.place.run.notice_assignments()

    def follow_other_threads(self) -> str | None:
        return self.place.run.follow_other_threads()

    def events(self) -> list[Event]:
        """The recorded lines of the outermost function, and of all that it runs."""
        outermost = self.place.root.scope.function
        return [event for function in outermost.family for event in function.source_map.events]

    def cached(self, make: Callable[[list[Event]], T]) -> T:
        """Something that is made only once from `events`."""
        return self.place.root.scope.function.cached(make, lambda: make(self.events()))

    def console_names(self, call: Call) -> dict[str, object]:
        """What the user has named in one frame. A branch or a loop's body belongs to the frame around it."""
        run = self.place.run
        caller = self.place.caller()
        if caller and caller.site and run.is_block_of(call, caller.site.call):
            return FrameView(caller).console_names(caller.site.call)
        return run.console_names.setdefault((self.place.scope, call), {})

    def facts(self, event: Event) -> dict[str, str]:
        """The rows of the Graph scope."""
        place = self.place
        *inner, outermost = (each.scope.function.source_map.name for each in place.chain())
        facts = {"function": outermost, "call": str(place.run.call_number)}
        if inner:
            facts["inside"] = " > ".join(reversed(inner))
        if event.call.layer:
            facts["layer"] = event.call.layer
        replica = event.call.replica
        if replica:
            facts["replica"] = str(replica.number)
        next_entries = place.plan.entries[place.position : place.position + 2]
        next_op = next((entry for entry in next_entries if isinstance(entry, Node)), None)
        facts["device"] = place.device(next_op, replica.device if replica else "")
        return facts

    # Reading

    def tensor(self, ref: Ref) -> tf.Tensor:
        """What a frame holds for a recorded tensor: its value with its Keras mask, or the variable that it is."""
        if ref.traced_with:
            return cast(tf.Tensor, self._variable(ref, ref.traced_with.get()))
        tensor = self.bare_tensor(ref)
        if tf.is_symbolic_tensor(tensor):
            return tensor
        mask = ref.mask and self._mask(ref.mask)
        return self._told_apart(layer_calls.with_mask(tensor, mask), ref)

    def bare_tensor(self, ref: Ref) -> tf.Tensor:
        """Only the value of a recorded tensor."""
        variable = self.place.run.variable_by_name(ref)
        if variable is not None:
            return variable
        holder, slot = self.place.holders(ref)[0]
        return holder.run.recorded_value(ref, slot, holder.position, holder.reader)

    def meaning_of(self, tensor: object) -> TensorMeaning | None:
        """Which of the graph's tensors an object stands for, if a frame of this stack was given it."""
        for place in self.place.with_parents():
            if shown := place.run.computed.shown.get(id(tensor)):
                return TensorMeaning(place.in_scope(shown.scope), shown.ref)
        return None

    def _variable(self, ref: Ref, traced_with: object) -> object:
        """The variable that this call was given."""
        try:
            holder, slot = self.place.holders(ref)[0]
        except NotAvailable:
            if not isinstance(traced_with, tf.Variable):
                raise
            return traced_with  # a function that has captured it runs without the one that took it as an argument
        return variables.variable_of(holder.run.variable_handle(slot, holder.position), traced_with)

    def _mask(self, snapshot: Snapshot) -> object:
        if type(snapshot) is Items:
            return [self._mask(item) for item in snapshot.flat()]
        try:
            return self.bare_tensor(snapshot) if type(snapshot) is Ref else live_or_snapshot(snapshot)
        except NotAvailable as reason:
            return Unknown(f"its mask is not available: {reason}")

    def _told_apart(self, tensor: tf.Tensor, ref: Ref) -> tf.Tensor:
        """An object that stands for this tensor alone, so that `meaning_of` can tell whose gradient is wanted.

        Identity ops hand one object on, so two tensors of the graph can have the same object as their value.
        """
        if not (tensor.dtype.is_floating or tensor.dtype.is_complex):
            return tensor
        computed = self.place.run.computed
        scope = self.place.scope
        known = self.meaning_of(tensor)
        if known and (known.ref != ref or known.seen_from.scope is not scope):
            key = (id(tensor), scope, ref)
            if key not in computed.copies:
                computed.copies[key] = tf.raw_ops.Identity(input=tensor)
            tensor = computed.copies[key]
        computed.shown[id(tensor)] = ShownTensor(tensor, scope, ref)
        return tensor

    # Editing

    def fit(self, ref: Ref, value: Any, index: tuple[Any, ...] = ()) -> tf.Tensor:
        """`value` as a tensor that can take the place of `ref`, or of its elements at `index`. It may raise Refused."""
        place = self.place
        if ref.traced_with:
            raise Refused("the graph holds on to this variable; change its value with its assign(...)")
        place.run.check_editable(ref, place.scope, place.is_past)
        if place.read_only_because:
            raise Refused(place.read_only_because)
        if _is_bypassed_by_loss(ref, place):
            raise Refused(_BYPASSED)
        return _fitted(self.tensor(ref), value, index)

    def replace(self, ref: Ref, tensor: tf.Tensor) -> None:
        for holder, slot in self.place.holders(ref):
            holder.edit(slot, tensor)


def place_of(execution: object) -> Place:
    """The place behind the `execution` or the `innermost` of a graph's frame."""
    assert isinstance(execution, FrameView)
    return execution.place


def _is_bypassed_by_loss(ref: Ref, place: Place) -> bool:
    """Whether a tensor is the probabilities of a Keras loss that reads their logits, which an edit would miss."""
    calls = (call for each in place.chain() for call in each.scope.function.source_map.setting_calls)
    return any(call.reads_past_activation and call.tensors.get("y_pred") == ref for call in calls)


def _fitted(old: tf.Tensor, value: Any, index: tuple[Any, ...]) -> tf.Tensor:
    if old.dtype in (tf.resource, tf.variant):
        raise Refused(f"it is a {old.dtype.name} handle, not a value")
    try:
        new = tf.convert_to_tensor(value, dtype_hint=old.dtype)
    except (TypeError, ValueError) as error:
        raise Refused(f"the new value is not a tensor: {error}") from None
    if new.dtype != old.dtype:
        raise Refused(f"the graph needs dtype {old.dtype.name}, not {new.dtype.name}")
    if index:
        new = _with_elements(old, index, new)
    if new.shape != old.shape:
        raise Refused(f"the graph needs shape {old.shape.as_list()}, not {new.shape.as_list()}")
    return new


def _with_elements(old: tf.Tensor, index: tuple[Any, ...], new: tf.Tensor) -> tf.Tensor:
    """A copy of `old` after `old[index[0]][index[1]]... = new`."""
    elements = old.numpy().copy()
    part = elements
    for key in index[:-1]:
        part = part[key]
    try:
        part[index[-1]] = new.numpy()
    except (IndexError, ValueError) as error:
        raise Refused(str(error)) from None
    return tf.constant(elements, old.dtype)
