"""The rules that give a tensor its blame: one for each way in which a NaN or Inf can get into it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Sequence

import numpy as np
import tensorflow as tf

from tf_dap.engine.api import Place
from tf_dap.features.faults import blame, writes
from tf_dap.features.faults.blame import DELIBERATE, Blame
from tf_dap.features.faults.origins import op_runs
from tf_dap.features.faults.origins.origin import FROM_OUTSIDE, Cause, Origin, OriginList
from tf_dap.features.faults.origins.store import BlameStore
from tf_dap.features.faults.writes import Variable, can_be_nan
from tf_dap.graph import ops
from tf_dap.graph.definition import Node, Slot
from tf_dap.graph.writer import VARIANT

# These are the beginnings of op types.
_BATCH_READS = ("Iterator", "MultiDeviceIterator", "OptionalGetValue", "QueueDequeue", "DatasetToSingleElement")
_VARIABLE_READS = ("ReadVariableOp", "ResourceGather")
_CONTAINER_READS = ("TensorArray", "StackPop", "TensorList", "OptionalGetValue")
_DIVISIONS = ("Div", "RealDiv", "FloorDiv", "Reciprocal", "Inv", "Pow")

_LOOP_ENTRIES = ("Enter", "NextIteration")
"""The endings of the op types that only hand their input to an iteration of a TensorFlow 1 loop."""
_IS_MASK = "_tf_dap_is_mask"
"""Our attribute on a result whose Infs were all meant."""


class BlameRules:
    """Works out the blame of one tensor at a time, and adds the origins that it comes upon."""

    def __init__(self, origins: OriginList, store: BlameStore, damaged: Container[Variable]) -> None:
        """An Inf in one of the `damaged` variables is a fault. In any other variable it may be meant."""
        self._origins = origins
        self._store = store
        self._damaged = damaged
        self.has_passed_masks = False
        """Whether a branch or a loop's pass has been let through with a mask, unexamined. It may have filled a list."""

    # Tensors that an op reads

    def of_tensor(self, place: Place, slot: Slot) -> Blame | None:
        """The blame of a tensor as it is at a place.

        An op's output has a blame only after the op was examined. Arguments, constants and values that the user has
        set get theirs here, when they are first read.
        """
        source = place.source_of(slot)
        if isinstance(source, tf.Tensor):
            return self._of_edit(place, slot, source)
        if self._store.has_slot(place, source):
            return self._store.of_slot(place, source)
        producer = place.plan.definition.producers[source]
        if not producer:
            found = self._of_argument(place, source)
        elif producer.op == "Const":
            found = self._of_constant(place, source)
        elif producer.op.endswith(_LOOP_ENTRIES):
            return self.of_tensor(place, producer.inputs[0])
        else:
            return None
        self._store.note_slot(place, source, found)
        return found

    def _of_edit(self, place: Place, slot: Slot, tensor: tf.Tensor) -> Blame | None:
        """For a value that the user has set. After `y = x` in the console, `y` has the blame of `x`."""
        if not is_bad(tensor):
            return None
        found = self._store.of_tensor(tensor)
        if not found:
            found = self._from_outside(Cause.EDIT, place, slot, inf_is_meant=_is_mask(tensor))
        self._store.note_tensor(tensor, found)
        return found

    def _of_constant(self, place: Place, slot: Slot) -> Blame | None:
        """Whoever writes `tf.constant(-np.inf)` means it. A constant NaN is an origin."""
        if not can_be_nan(place.plan.definition.dtypes[slot]) or blame.is_finite(op_runs.array_of(place, slot)):
            return None
        return self._from_outside(Cause.CONSTANT, place, slot, inf_is_meant=True)

    def _of_argument(self, place: Place, slot: Slot) -> Blame | None:
        """For an argument of the call from Python, or of a branch, loop or call inside it."""
        if place.plan.is_deferred_list(slot):
            return self._of_xla_list(place, slot)
        tensor = place.cached_value(slot)
        if tensor is None:
            return None
        if known := self._store.of_tensor(tensor):
            return known
        if not is_bad(tensor):
            return None
        if place.run.parent:
            inherited = self._from_caller(place)
            if inherited:
                return inherited
        is_captured_constant = place.plan.name_of(slot) in place.plan.function.trace.constants
        if is_captured_constant:
            return self._from_outside(Cause.CONSTANT, place, slot, inf_is_meant=True)
        return self._from_outside(Cause.INPUT, place, slot, inf_is_meant=_is_mask(tensor))

    def _of_xla_list(self, place: Place, argument: Slot) -> Blame | None:
        """A tensor list under XLA has what the caller has passed in, and what a loop's earlier iterations added."""
        caller = place.in_parent()
        if not caller:
            return None
        node = caller.node
        added = None
        if node.op in ops.WHILES:
            added = self._store.of_xla_list(caller, node.outputs[argument])
        passed_in = self.of_tensor(caller, node.inputs[ops.first_argument(node.op) + argument])
        return blame.joined([passed_in, added])

    def _from_caller(self, place: Place) -> Blame | None:
        """For a bad argument of an inner function that is not known as a tensor object, as in a `Session.run`.

        It gets the blame of the calling op's inputs. If those have no origin, the call's first origin is preferred.
        """
        caller = place.in_parent()
        given = None
        if caller:
            given = blame.joined([self.of_tensor(caller, slot) for slot in caller.node.operands])
        if given and given.origins():
            return given
        return self._first_origin() or given

    def _first_origin(self) -> Blame | None:
        """The best guess for a value that has been where a session's probes cannot see, such as in a TensorArray."""
        return Blame(np.int32(0), np.int32(0)) if self._origins else None

    # Tensors that an op gives

    def of_output(self, place: Place, node: Node, slot: Slot, inputs: Sequence[Blame | None]) -> Blame | None:
        """The blame of one of an op's outputs, given the blames of its inputs."""
        found = self._inherited_or_new(place, node, slot, inputs)
        return self._with_consumer(found, place, node) if found else None

    def _inherited_or_new(self, place: Place, node: Node, slot: Slot, inputs: Sequence[Blame | None]) -> Blame | None:
        tensor = place.cached_value(slot)
        is_container = place.plan.definition.dtypes[slot] == VARIANT  # a tensor list, an optional or a dataset
        if is_container or (tensor is None and node.op.endswith(_LOOP_ENTRIES)):
            # Its elements cannot be seen, so it has all that went into it.
            return self._store.of_tensor(tensor) or blame.joined(inputs)
        if tensor is None or not is_bad(tensor):
            return None
        if known := self._store.of_tensor(tensor):
            return known
        if node.op == "Neg" and self._store.is_computed_constant(place, slot) and _is_mask(tensor):
            return blame.all_from(tensor, DELIBERATE)  # as in `-tf.constant(np.inf)`
        if not any(inputs):
            brought_in = self._brought_in(place, node, slot, tensor)
            if brought_in:
                return brought_in
        cause = _cause_of_new_elements(place, node, inputs)
        run = op_runs.op_run(place, node, slot, inputs)
        return blame.through(run, tensor, lambda: self._origins.new(cause, place, slot).number)

    def _brought_in(self, place: Place, node: Node, slot: Slot, tensor: tf.Tensor) -> Blame | None:
        """For an op that gives bad elements, but was given none. None if the op has made them by mistake."""
        has_reference_input = not place.plan.definition.references.isdisjoint(node.inputs)  # a TensorFlow 1 variable
        if node.op.startswith(_VARIABLE_READS) or has_reference_input:
            return self._of_variable_read(place, node, slot, tensor)
        if node.bodies and _IS_MASK in vars(tensor):  # a call that has checked its own mask
            return blame.all_from(tensor, DELIBERATE)
        if self._origins and (node.bodies or node.op.startswith(_CONTAINER_READS)):
            return self._first_origin()
        if self.has_passed_masks and node.op.startswith("TensorList") and _has_only_negative_infs(tensor):
            return blame.all_from(tensor, DELIBERATE)
        if node.op.startswith(_BATCH_READS):
            return self._from_outside(Cause.INPUT, place, slot, inf_is_meant=_is_mask(tensor))
        if self._builds_constant_mask(place, node, slot, tensor):
            return blame.all_from(tensor, DELIBERATE)
        return None

    def _of_variable_read(self, place: Place, node: Node, slot: Slot, tensor: tf.Tensor) -> Blame:
        """The bad elements are from an earlier write in this call, or else the variable held them before the call."""
        handle = writes.handles(place.plan.definition, node)[0]
        variable = writes.variable_behind(place, handle)
        written = self._store.origin_in(variable)
        if written is not None:
            return blame.all_from(tensor, written)
        inf_is_meant = variable not in self._damaged
        return self._from_outside(Cause.VARIABLE, place, slot, inf_is_meant=inf_is_meant, variable=variable)

    def _builds_constant_mask(self, place: Place, node: Node, slot: Slot, tensor: tf.Tensor) -> bool:
        """Whether an op makes only -Infs, from constants, as `log(mask)` does, or a cast of -1e9 to float16.

        A division by zero is a fault even among constants.
        """
        if not self._store.is_computed_constant(place, slot) or node.op.startswith(_DIVISIONS):
            return False
        return _has_only_negative_infs(tensor)

    # Values from outside: inputs, constants, variables and edits

    def _from_outside(
        self, cause: Cause, place: Place, slot: Slot, *, inf_is_meant: bool, variable: Variable | None = None
    ) -> Blame:
        """Add the origins of a tensor that no op of the call has made.

        A NaN is always a fault. If Infs are meant, a -Inf is a mask's, and a +Inf may become one when it
        is negated. If they are not, only an input's -Inf may still be a mask's, as in padded logits.
        """
        tensor = place.value(slot)

        def new_origin(may_be_mask: bool) -> int:
            origin = Origin(
                0, cause, place.keep_readable(), slot, variable=variable, may_be_mask=may_be_mask, tensor=tensor
            )
            return self._origins.add(origin).number

        sure_fault = functools.cache(lambda: new_origin(may_be_mask=False))
        if inf_is_meant:
            return blame.of_source(
                tensor,
                nans=sure_fault,
                negative_infs=lambda: DELIBERATE,
                other_infs=lambda: new_origin(may_be_mask=True),
            )
        return blame.of_source(
            tensor,
            nans=sure_fault,
            negative_infs=lambda: new_origin(may_be_mask=cause is Cause.INPUT),
            other_infs=sure_fault,
        )

    def _with_consumer(self, found: Blame, place: Place, node: Node) -> Blame:
        """An output's blame, with each value from outside put down to this op if it is the first to carry it."""
        only_fetches = node.op.startswith(_VARIABLE_READS) or node.op == "Identity" or not node.inputs
        if only_fetches:
            return found
        for number in found.origins():
            consumed = self.consumed_by(self._origins[number], place, node)
            if consumed.number != number:
                found = found.renumbered(number, consumed.number)
        return found

    def consumed_by(self, origin: Origin, place: Place, node: Node) -> Origin:
        """The origin that a value from outside has once it is through an op. Any other origin is given back.

        Each op that is the first to carry such a value gets an origin of its own, since some lead nowhere: a batch's
        NaN may go both to a summary and to the loss. An op on a line of the user's takes over from one in library code.
        """
        if origin.cause not in FROM_OUTSIDE or node not in place.plan.scopes or node.op.startswith(_BATCH_READS):
            return origin
        consumer = place.before(node)
        if origin.consumer and (origin.consumer.blamed_line() or not consumer.blamed_line()):
            return origin
        consumed = self._origins.add(dataclasses.replace(origin, consumer=consumer.keep_readable()))
        if consumed.is_accepted:
            origin.is_accepted = True
        return consumed


def is_bad(tensor: tf.Tensor) -> bool:
    """Whether a tensor of any dtype has a NaN or Inf."""
    return can_be_nan(tensor.dtype) and not blame.is_finite(tensor)


def _has_only_negative_infs(tensor: tf.Tensor) -> bool:
    """Whether each element is finite or -Inf."""
    array = blame.elements(tensor)
    return bool((np.isfinite(array) | (array == -np.inf)).all())


def mark_as_mask(tensor: tf.Tensor) -> None:
    """Let a later call, which is given this tensor, know that its Infs are meant."""
    vars(tensor)[_IS_MASK] = True


def _is_mask(tensor: tf.Tensor) -> bool:
    """Whether a tensor was marked as a mask, or has only zeros and -Infs."""
    if _IS_MASK in vars(tensor):
        return True
    array = blame.elements(tensor)
    return bool(((array == 0) | (array == -np.inf)).all())


def _cause_of_new_elements(place: Place, node: Node, inputs: Sequence[Blame | None]) -> Cause:
    """The cause of those bad elements of an op's output that no input accounts for."""
    if op_runs.has_lost_inputs(place, node):
        return Cause.UNTRACED
    if blame.any_has_mask(inputs):
        return Cause.MASK
    return Cause.OP
