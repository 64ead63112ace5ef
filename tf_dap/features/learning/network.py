"""The Keras layers of a plan: where each call's ops are, what goes in and what comes out."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dap.engine.api import CallEdge, Plan, with_ancestors
from tf_dap.graph.definition import Node, Slot
from tf_dap.graph.inlining import Scope
from tf_dap.graph.writer import RESOURCE, VARIANT
from tf_dap.source_map.snapshots import Ref
from tf_dap.tf_internals import keras_parts

_NOT_NUMBERS = (RESOURCE, VARIANT, tf.string.as_datatype_enum)
_NON_LINEAR = frozenset(
    {"Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Sigmoid", "Tanh", "Softplus", "Softsign", "Softmax", "Erf", "Erfc"}
    | {"Exp", "Log", "Sin", "Cos", "Square", "Pow", "Sqrt", "Abs", "Maximum", "Minimum", "Max", "MaxPool", "MaxPool3D"}
)


class PlannedCall(NamedTuple):
    """One call of a layer."""

    name: str
    positions: range  # of its ops in the plan
    output: Slot
    input: Slot | None  # None unless it holds numbers
    reference: weakref.ref[Any] | None

    @property
    def layer(self) -> Any:
        """None once the program has freed it."""
        return self.reference() if self.reference else None

    def is_a(self, *class_names: str) -> bool:
        """Whether the layer is one of these layers of Keras', such as "Dropout", or of a subclass."""
        return any(keras_parts.has_base(self.layer, name) for name in class_names)

    @property
    def kernel(self) -> Any:
        """The layer's first weight that is a matrix, if it has any."""
        weights = getattr(self.layer, "weights", ())
        return next((weight for weight in weights if len(weight.shape) > 1), None)


class Network(NamedTuple):
    """The layers that a plan calls before some position. It holds no layer alive."""

    model: PlannedCall  # the first of the outermost calls
    leaves: list[PlannedCall]  # those with no layer inside, in order
    weighted: list[PlannedCall]  # the leaves that have a kernel
    is_linear: bool  # no activation lies between the first kernel and the last

    @classmethod
    def of(cls, plan: Plan, end: int) -> Network | None:
        return plan.function.cached((plan, "network", end), lambda: _network(plan, end))

    def begins_with(self, class_name: str) -> bool:
        """Whether the first kernel is that of such a layer."""
        return bool(self.weighted) and self.weighted[0].is_a(class_name)

    @property
    def features(self) -> Slot | None:
        """What the first kernel is given: the inputs, after any layers that rescale them or look them up."""
        return self.weighted[0].input if self.weighted else None


def end_of_effects_before(plan: Plan, nodes: Iterable[Node]) -> int:
    """The first position from which a dry run can compute these nodes, which may need a batch from an iterator."""
    effects = with_ancestors(plan, nodes) & plan.state.effects & plan.live
    return max((plan.index[node] + 1 for node in effects), default=0)


def _network(plan: Plan, end: int) -> Network | None:
    calls = calls_before(plan, end)
    if not calls:
        return None
    # Keras gives a loss the logits of a softmax, so the last layer's own output may be unused.
    last_position = max(call.positions.stop for call in calls)
    running = [call for call in calls if call.output in plan.used or call.positions.stop == last_position]
    leaves = []
    for call, following in zip(running, [*running[1:], None], strict=True):
        if not following or following.positions.start >= call.positions.stop:
            leaves.append(call)
    weighted = [call for call in leaves if call.kernel is not None]
    return Network(calls[0], leaves, weighted, _is_linear(plan, weighted))


def _is_linear(plan: Plan, weighted: list[PlannedCall]) -> bool:
    if not weighted:
        return False
    hidden = nodes_at(plan, range(weighted[0].positions.start, weighted[-1].positions.start))
    return not any(node.op in _NON_LINEAR or node.bodies for node in hidden)


def numeric_slot(plan: Plan, scope: Scope, ref: Ref | None) -> Slot | None:
    """The slot of a recorded tensor, if it holds numbers."""
    slot = scope.slot_of(ref) if ref else None
    return None if slot is None or plan.definition.dtypes[slot] in _NOT_NUMBERS else slot


def variables_of(plan: Plan, call: PlannedCall) -> frozenset[Slot]:
    return frozenset(slot for node in nodes_at(plan, call.positions) for slot in plan.state.uses.get(node, ()))


def calls_before(plan: Plan, end: int) -> list[PlannedCall]:
    """The layer calls that begin before a position, in order, each before the calls inside it."""
    calls = []
    for scope in plan.root.with_callees():
        calls += [call for call in _calls_in(plan, scope) if call.positions.start < end]
    return sorted(calls, key=lambda call: (call.positions.start, -call.positions.stop))


def _calls_in(plan: Plan, scope: Scope) -> Iterator[PlannedCall]:
    """The layer calls of one function that give numbers, outer ones first.

    The source map has the numbers of a layer's ops in the traced graph. These become positions in the plan.
    """
    nodes = sorted(scope.nodes.values(), key=lambda node: plan.op_numbers[node])
    op_numbers = [plan.op_numbers[node] for node in nodes]
    ends_of_inlined_calls = {
        entry.call: position
        for position, entry in enumerate(plan.entries)
        if isinstance(entry, CallEdge) and entry.is_end
    }
    for call in reversed(scope.function.source_map.layer_calls):
        start = bisect.bisect_left(op_numbers, call.op_numbers.start)
        stop = bisect.bisect_left(op_numbers, call.op_numbers.stop)
        output = numeric_slot(plan, scope, call.output)
        if start >= stop or output is None:
            continue
        first_position = plan.index[nodes[start]]
        last_node = nodes[stop - 1]
        last_position = ends_of_inlined_calls.get(last_node, plan.index[last_node])
        positions = range(first_position, last_position + 1)
        yield PlannedCall(call.name, positions, output, numeric_slot(plan, scope, call.input), call.layer)


def nodes_at(plan: Plan, positions: range) -> list[Node]:
    return [entry for entry in plan.entries[positions.start : positions.stop] if isinstance(entry, Node)]
