"""Says what a fault is: the op, the first bad element, and what the op was given there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_dap.engine.api import Place
from tf_dap.features.faults import blame, origins, writes
from tf_dap.features.faults.origins import Cause, Origin
from tf_dap.graph.definition import Node, Slot
from tf_dap.source_map.events import Gradient, PartRole
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.tf_internals import error_formats
from tf_dap.values import tensors
from tf_dap.values.text import Array

_MAX_INPUTS = 8

Index = tuple[int, ...]


def of_origin(origin: Origin, place: Place, gradient: Gradient | None, remark: str = "") -> str:
    """The text for a NaN or Inf. `place` is at the op that made it, or at the first op that it came through."""
    op = _op_text(place.node, gradient)
    inputs = _inputs_text(place)
    if origin.stored:
        before, after = origin.stored
        operands = [origins.array_of(place, slot) for slot in writes.operands(place.plan.definition, place.node)]
        headline = _headline(place, gradient, "would store a NaN or Inf")
        return "\n".join([headline + of_write(op, before, after, operands), *inputs])
    array = blame.elements(origin.place.value(origin.slot) if origin.tensor is None else origin.tensor)
    index = _first_bad_index(array, origin.cause)
    if origin.cause in origins.FROM_OUTSIDE:
        is_saved = bool(gradient and place.root.scope.function.trace.results.forward_name)
        source = _source_text(origin, element_text(array, index), is_saved)
        if gradient and origin.cause is Cause.INPUT and not is_saved:  # the forward pass took it first, and hid it
            return f"{source} The {_named(gradient.op, gradient.name)} takes it."
        return "\n".join([f"{source} {op} takes it.", *inputs])
    headline = _headline(place, gradient, f"made {'NaN' if np.isnan(array[index]) else 'Inf'}")
    lines = [headline + _making_text(origin.cause, place, op, array, index) + remark, *inputs]
    if index:  # a scalar output is in the first line already
        lines.append(f"output: {_tensor_text(origin.place, origin.slot)}")
    return "\n".join(lines)


def _first_bad_index(array: Array, cause: Cause) -> Index:
    """The element to show. After a mask that is a NaN if there is one, since the -Infs may still be meant."""
    if cause is Cause.MASK and np.isnan(array).any():
        return first_index(np.isnan(array))
    return first_index(~np.isfinite(array))


def _source_text(origin: Origin, element: str, is_saved: bool) -> str:
    """Where a value from outside came from. It `is_saved` if an eager tape hands it to the gradient's function."""
    name = origin.place.plan.name_of(origin.slot)
    if origin.cause is Cause.CONSTANT:
        return f"The constant {name} has {element}."
    if origin.cause is Cause.VARIABLE:
        return f"A variable already held {element} when {name} read it."
    if origin.cause is Cause.EDIT:
        return f"The value that you set for {name} has {element}."
    if is_saved:
        return f"The forward pass saved {element} in {name}."
    return f"The bad value came in with the batch: the input {name} has {element}."


def _making_text(cause: Cause, place: Place, op: str, output: Array, index: Index) -> str:
    """How an op made the bad element at an index of its output."""
    node = place.node
    element = element_text(output, index)
    text = {
        Cause.OP: f"{op} made {element} from finite inputs.",
        Cause.MASK: f"{op} turned a -inf that was meant, such as a mask's, into {element}.",
        Cause.UNTRACED: f"{op} gave {element}. Its inputs are gone, so the cause may lie earlier.",
    }[cause]
    if node.op in blame.ELEMENTWISE:
        operands = [origins.array_of(place, slot) for slot in node.operands]
        text += _given_there(operands, output.shape, index)
    if cause is Cause.MASK and "Softmax" in node.op:
        text += " Is a whole row masked?"
    return text


@dataclass(frozen=True)
class Damage:
    """The first element of a variable that a write turns into a NaN or Inf."""

    index: Index
    new: object
    old: object | None
    """None if the write changes the variable's shape."""
    given: str = ""
    """A sentence about what the op was given there."""


def of_write(op: str, before: Array, after: Array, operands: Sequence[Array | None]) -> str:
    """The text for a write that damages a variable. `before` and `after` are what the variable holds."""
    if before.shape == after.shape:
        index = first_index(~np.isfinite(after) & np.isfinite(before))
        old = before[index]
    else:
        index = first_index(~np.isfinite(after))
        old = None
    return of_damage(op, Damage(index, after[index], old, _given_there(operands, after.shape, index)))


def of_damage(op: str, damage: Damage) -> str:
    where = f" at index {list(damage.index)}" if damage.index else ""
    replaced = "" if damage.old is None else f", in place of {damage.old!s}"
    return f"{op} would store {damage.new!s}{where} in a variable{replaced}.{damage.given}"


def of_error(error: tf.errors.OpError, place: Place, gradient: Gradient | None) -> str:
    details = f"{_op_text(place.node, gradient)} failed: {kernel_message(error)}"
    return "\n".join([_headline(place, gradient, "failed") + details, *_inputs_text(place)])


def of_lack_of_memory(error: tf.errors.OpError, place: Place, gradient: Gradient | None, is_named: bool) -> str:
    """It has no inputs, which would have to be computed. An op that the error has not named only holds the memory."""
    cause = kernel_message(error).partition("\n")[0].rstrip(". ")
    if is_named:
        return f"{_op_text(place.node, gradient)} ran out of memory: {cause}."
    return f"{cause}.\nThat error names no op, so this stop is where the largest share of the memory is made."


def of_index(place: Place, problem: str, outcome: str) -> str:
    headline = _headline(place, None, "was given a bad index")
    summary = f"{headline}{_op_text(place.node, None)} {problem}. {outcome}"
    return "\n".join([summary, *_inputs_text(place)])


def kernel_message(error: tf.errors.OpError) -> str:
    """An error's message without the names of functions and nodes."""
    return error_formats.without_names(error.message)


def first_index(mask: Array) -> Index:
    """The index of the first true element."""
    return tuple(int(each) for each in np.unravel_index(np.argmax(mask), mask.shape))


def element_text(array: Array, index: Index) -> str:
    return f"{array[index]!s} at index {list(index)}" if index else str(array[()])


def _given_there(operands: Sequence[Array | None], shape: tuple[int, ...], index: Index) -> str:
    """A sentence such as " It was given 1.0 and 0.0 there.", or "" if an operand's element cannot be told."""
    elements = []
    for operand in operands:
        if operand is None:
            return ""
        try:
            elements.append(str(np.broadcast_to(operand, shape)[index]))
        except ValueError:  # it does not line up with the output
            return ""
    return given(elements, index) if elements else ""


def given(elements: Sequence[str], index: Index) -> str:
    """A sentence about the elements from which an op made the element at an index."""
    *others, last = elements
    listed = f"{', '.join(others)} and {last}" if others else last
    return f" It was given {listed} there." if index else f" It was given {listed}."


def _headline(place: Place, gradient: Gradient | None, predicate: str) -> str:
    """A first sentence such as "dense_1 made Inf. ", if the op belongs to the line of a Keras layer or the like."""
    line = place.blamed_line()
    part = line.call.part if line else None
    if not part:
        return ""
    if part.role is PartRole.LAYER:
        subject = f"The gradient of {part.name}" if gradient else part.name
    else:
        subject = f"The gradient of the {part.noun}" if gradient else f"The {part.noun}"
    return f"{subject} {predicate}. "


def _op_text(node: Node, gradient: Gradient | None) -> str:
    """The subject of a sentence about an op."""
    op = _named(node.op, node.name)
    if gradient:
        return f"In the gradient of this line's {_named(gradient.op, gradient.name)}, the {op}"
    return f"The {op}"


def _named(op: str, name: str) -> str:
    return f"{op} op" if name == op else f"{op} op {name}"


def _inputs_text(place: Place) -> list[str]:
    """A line for each of an op's first few inputs. Variable handles and repeated inputs are left out."""
    node = place.node
    handles = writes.handles(place.plan.definition, node)
    lines = []
    for slot in dict.fromkeys(node.operands):
        if slot not in handles:
            lines.append(f"input {node.operands.index(slot)}: {_tensor_text(place, slot)}")
    if len(lines) <= _MAX_INPUTS:
        return lines
    return [*lines[:_MAX_INPUTS], f"and {len(lines) - _MAX_INPUTS} more inputs"]


def _tensor_text(place: Place, slot: Slot) -> str:
    try:
        return f"{place.plan.name_of(slot)} = {tensors.view_of(place.value(slot))!r}"
    except NotAvailable as reason:
        return f"{place.plan.name_of(slot)} is not available: {reason}"
