"""A fault, in words and with the place to show it at."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from tf_dap.engine.target import Activation, Target
from tf_dap.faults import blame, norms
from tf_dap.faults.origins import Cause, Origin, Origins
from tf_dap.graph.definition import Node, Slot
from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.source_map.events import Event, Gradient
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.values import tensors

_MAX_INPUTS = 8


@dataclass
class Fault:
    """An op that made a NaN or Inf, or that failed."""

    title: str
    activation: Activation
    node: Node
    describe: Callable[[], str]
    error: BaseException | None = None
    cause: Cause | None = None
    gradient: Gradient | None = None
    order: int = 0  # among the faults of one call
    forward: Target | None = None  # for a gradient, the function whose forward pass it belongs to

    @property
    def target(self) -> Target:
        return self.activation.target_at(self.node)

    @property
    def site(self) -> Event | None:
        own = self.activation.plan.sites[self.node]
        return (self.gradient and self.gradient.source_map.site_of(self.gradient.position)) or own

    def place(self) -> tuple[Target, Node]:
        """The op before which it is shown: its own, or for a gradient the forward one."""
        forward = self.forward.scope.nodes.get(self.gradient.name) if self.forward and self.gradient else None
        return (self.forward, forward) if self.forward and forward else (self.target, self.node)

    def line(self) -> Event | None:
        stack = (self.forward or self.target).stack(self.site)
        return stack[0][0] if stack else None

    def key(self) -> Hashable:
        """What makes two faults one. It is the same for each pass of a loop, and after a retrace."""
        if self.cause in (Cause.BATCH, Cause.VARIABLE):
            return self.cause
        line = self.line()
        return (line.call.function, line.statement.line) if line else self.node.name, self.node.op, bool(self.gradient)

    def is_excluded(self, exclusions: str) -> bool:
        """Whether it matches a list of `FILE:LINE`, `LINE`, `op:TYPE` and node names, in which globs are allowed."""
        line = self.line()
        nodes = [(self.node.name, self.node.op), *([(self.gradient.name, self.gradient.op)] if self.gradient else [])]
        for item in filter(None, map(str.strip, re.split(r"[,;]", exclusions))):
            path, _, number = item.rpartition(":")
            if line and number.isdecimal() and int(number) in line.statement.binds:
                file = line.call.function.path.replace(os.sep, "/")
                if path in ("", "line") or f"/{file}".endswith(f"/{os.path.normcase(path).replace(os.sep, '/')}"):
                    return True
            if any(Breakpoints({}, frozenset(item.split())).on_node(*node) for node in nodes):
                return True
        return False


def of_bad_values(
    origins: Origins, activation: Activation, sinks: Iterable[Slot], divisors: Iterable[Slot]
) -> Iterator[Fault]:
    yield from filter(None, map(_of_origin, origins.at(activation, sinks)))
    yield from filter(None, map(_of_hidden_overflow, origins.at(activation, divisors)))


def _of_origin(origin: Origin) -> Fault | None:
    activation, slot = origin.activation, origin.slot
    maker = activation.plan.definition.producers[slot]
    is_from_outside = origin.cause in (Cause.BATCH, Cause.VARIABLE)
    place = origin.user if is_from_outside and origin.user else (activation, maker) if maker else None
    if place is None:
        return None
    gradient = None if is_from_outside else gradient_of(*place)

    @functools.cache
    def describe() -> str:
        array, name = blame.elements(activation.value(slot)), activation.plan.name_of(slot)
        is_bad = np.isnan(array) if origin.cause is Cause.MASK else ~np.isfinite(array)
        index = tuple(np.argwhere(is_bad if is_bad.any() else ~np.isfinite(array))[0])
        first = f"{array[index]} at index {[int(at) for at in index]}" if index else f"{array[()]}"
        op = _op_text(place[1], gradient)
        summary = {
            Cause.OP: f"{op} made {first} from finite inputs.",
            Cause.MASK: f"{op} turned an Inf that was meant, such as a mask's, into {first}. Is a whole row masked?",
            Cause.UNTRACED: f"{op} gave {first}. Its inputs are gone, so the cause may lie earlier.",
            Cause.BATCH: f"The bad value came in with the batch: the input {name} has {first}. {op} takes it.",
            Cause.VARIABLE: f"A variable already held {first} when {name} read it. {op} takes it.",
        }[origin.cause]
        output = [] if is_from_outside else [f"output: {_tensor_text(activation, slot)}"]
        return "\n".join([summary, *_inputs_text(*place), *output])

    return Fault("NaN or Inf", *place, describe, cause=origin.cause, gradient=gradient, order=origin.number)


def _of_hidden_overflow(origin: Origin) -> Fault | None:
    """The fault behind a bad norm. One in a gradient may be for loss scaling to handle."""
    fault = _of_origin(origin)
    if not fault or fault.cause is not Cause.OP or fault.gradient or fault.node.op not in norms.OVERFLOWING:
        return None
    if not np.isinf(blame.elements(origin.activation.value(origin.slot))).any():
        return None
    consequence = "The overflow reaches a norm or variance, and what is divided by that becomes 0."
    return replace(fault, describe=lambda: fault.describe().replace("\n", f" {consequence}\n", 1))


def of_error(error: tf.errors.OpError, activation: Activation, node: Node) -> Fault:
    gradient = gradient_of(activation, node)

    @functools.cache
    def describe() -> str:
        message = re.sub(r"\{\{function_node \S+\}\} |\s*\[\[\{\{node .*", "", error.message, flags=re.DOTALL)
        return "\n".join([f"{_op_text(node, gradient)} failed: {message}", *_inputs_text(activation, node)])

    return Fault(type(error).__name__, activation, node, describe, error, gradient=gradient)


def gradient_of(activation: Activation, node: Node) -> Gradient | None:
    """The forward op that a node is the gradient of. An op of the user's own backward function has its own line."""
    plan, target = activation.plan, activation.target_at(node)
    site, found = plan.sites[node], target.scope.function.source_map.gradient_at(plan.op_numbers[node])
    if found and site and site.ops_before > found.positions.start:
        return None
    caller = None if found or site else target.caller()
    return gradient_of(caller[0].activation, caller[1]) if caller else found


def _op_text(node: Node, gradient: Gradient | None) -> str:
    op = f"{node.op} op {node.name}"
    return f"In the gradient of this line's {gradient.op} op {gradient.name}, the {op}" if gradient else f"The {op}"


def _inputs_text(activation: Activation, node: Node) -> list[str]:
    lines = [
        f"input {index}: {_tensor_text(activation, slot)}" for index, slot in enumerate(node.operands[:_MAX_INPUTS])
    ]
    return lines + [f"and {len(node.operands) - _MAX_INPUTS} more inputs"] * (len(node.operands) > _MAX_INPUTS)


def _tensor_text(activation: Activation, slot: Slot) -> str:
    try:
        return f"{activation.plan.name_of(slot)} = {tensors.view_of(activation.value(slot))!r}"
    except NotAvailable as reason:
        return f"{activation.plan.name_of(slot)} is not available: {reason}"


def failed_node_names(message: str) -> list[str]:
    """The nodes that an error names. TensorFlow puts the names of calls and loops before a node's own."""
    return re.findall(r"\{\{node (\S+?)\}\}", message) + re.findall(r"Detected at node '?([^\s']+)", message)


def is_named(node: Node, names: list[str]) -> bool:
    return any(name == node.proto.name or name.endswith(f"/{node.proto.name}") for name in names)
