"""The mistakes that a single step shows, because they are in how the graph is put together."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tf_dap.engine.api import Place
from tf_dap.features.learning import reasons, summaries
from tf_dap.features.learning.findings import Diagnosis, listed
from tf_dap.features.learning.flow import (
    SAME_NUMBERS,
    Edge,
    Flow,
    Tensor,
    any_edge,
    carries_gradient,
    execution_order,
    has_weights_after,
    trained,
)
from tf_dap.features.learning.measuring import measure_each
from tf_dap.features.learning.passes import Pass
from tf_dap.features.learning.places import address_of, where
from tf_dap.features.learning.reasons import Reason
from tf_dap.features.learning.step import TrainingStep
from tf_dap.graph import ops
from tf_dap.graph.definition import Node, Slot
from tf_dap.graph.functions import Function
from tf_dap.graph.writer import RESOURCE
from tf_dap.source_map.backward import BackwardPass, Derivative, PassKind, refs_of
from tf_dap.tf_internals import backprop, graph_names
from tf_dap.tf_internals.variables import Description
from tf_dap.tracing.variable_log import VariableLog

UNUSED = "unused weight"
_COMPARING = frozenset({"Sub", "SquaredDifference", "Mul", "RealDiv"})
_SUMMING_UP = SAME_NUMBERS | {"Sum", "Mean", "Add", "AddV2", "AddN"}
_CROSS_ENTROPIES = frozenset({"SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"})


# Variables that get no gradient


def missing_gradients(backward: Pass, log: VariableLog, trained_elsewhere: Collection[object]) -> Iterator[Diagnosis]:
    """Diagnose the variables whose gradient the program asks for, and gets as None.

    A variable is let off if its gradient is stopped on purpose, or if another loss trains it. Neither excuse counts
    when every gradient is None.
    """
    traced = backward.traced
    if traced.wants_zeros:
        return
    missing = [variable for variable, key in backward.sources().items() if not traced.gradients.get(key)]
    are_all_missing = len(missing) == len(traced.sources)
    blamed = {}
    for variable in missing:
        reason = reasons.for_variable(backward, variable, log.find(variable))
        is_excused = reason.is_deliberate or variable in trained_elsewhere
        if are_all_missing or not is_excused:
            blamed[variable] = reason
    yield from _one_for_each_cause(backward, log, blamed, are_all_missing)


def zero_gradients(
    backward: Pass, log: VariableLog, step: TrainingStep, trained_elsewhere: Collection[object]
) -> Iterator[Diagnosis]:
    """Diagnose the variables whose gradient is all zeros because an op blocks it, as a cast inside a loop does."""
    blamed = {}
    for variable in backward.sources():
        weight = step.weights.get(variable)
        if not weight or weight.gradient_norm != 0 or variable in trained_elsewhere:
            continue
        reason = reasons.for_zeros(backward, weight.slot)
        if reason and reason.op and not reason.is_deliberate:
            blamed[variable] = reason
    return _one_for_each_cause(backward, log, blamed, are_all_missing=False)


def _one_for_each_cause(
    backward: Pass, log: VariableLog, blamed: Mapping[Description, Reason], are_all_missing: bool
) -> Iterator[Diagnosis]:
    """Variables share a diagnosis if one op is to blame, or if one line made them and their reason is the same."""
    by_cause: dict[object, list[Description]] = {}
    for variable, reason in blamed.items():
        cause = reason.op or (reason.text, log.find(variable).at)
        by_cause.setdefault(cause, []).append(variable)

    for group in by_cause.values():
        reason = blamed[group[0]]
        made_at = log.find(group[0]).at
        names = listed([log.find(variable).label for variable in group])
        text = f"No gradient reaches {names}, because {reason.text}. {reason.advice}"
        kind = UNUSED if reason.is_unused and not are_all_missing else "no gradient"
        if reason.op:
            yield Diagnosis(kind, text, reason.op)
        elif made_at:
            yield Diagnosis(kind, text, op=None, line=made_at)
        else:
            yield Diagnosis(kind, text, first_backward_op(backward))


def first_backward_op(backward: Pass) -> Place:
    """The op to blame when no other is. If the backward pass has made no op, that is the function's last."""
    plan = backward.owner.plan
    start = backward.start
    nodes = [node for node in plan.nodes if node in plan.scopes]
    first = next((node for node in nodes if plan.index[node] >= start), nodes[-1])
    return Place.of_op(Flow.of(backward).root, first)


# A loss that broadcasts


class _Broadcast(NamedTuple):
    """An op whose inputs may have the shapes [N] and [N, 1]."""

    op: Place
    row: Slot
    column: Slot


def broadcasts(backward: Pass, step: TrainingStep) -> Iterator[Diagnosis]:
    """Diagnose a loss that compares predictions and labels of the shapes [N] and [N, 1], which gives [N, N]."""
    suspects = list(_suspected_broadcasts(backward))
    slots = [slot for suspect in suspects for slot in (suspect.row, suspect.column)]
    shapes = measure_each(step.place, summaries.shape, slots)
    for op, row, column in suspects:
        n = int(shapes[row][0])
        if n > 1 and shapes[column].tolist() == [n, 1]:
            text = (
                f"{op.node.op} broadcasts [{n}] against [{n}, 1] and gives [{n}, {n}], so the loss compares each "
                "example with every other. Give both the same shape, with tf.squeeze or tf.reshape."
            )
            yield Diagnosis("broadcast", text, op)


def _suspected_broadcasts(backward: Pass) -> Iterator[_Broadcast]:
    """The ops of the loss that compare a prediction with something else, and whose static shapes allow the mistake."""
    flow = Flow.of(backward)
    from_weights = flow.after(trained(backward), carries_gradient)
    for op in flow.differentiable_ops():
        if op.run is not flow.root or op.node.op not in _COMPARING:
            continue
        suspect = _as_broadcast(op)
        if not suspect:
            continue
        row = Tensor(flow.root, suspect.row)
        column = Tensor(flow.root, suspect.column)
        predictions = [side for side in (row, column) if side in from_weights]
        if len(predictions) != 1 or not any(map(_is_input_data, flow.before(predictions, any_edge))):
            continue
        if not _has_axis_added_on_purpose(flow, column) and not has_weights_after(backward, op):
            yield suspect


def _as_broadcast(op: Place) -> _Broadcast | None:
    """None unless one of the op's two inputs has rank 1, and the other has the static shape [?, 1] or [?, ?]."""

    def static_shape(slot: Slot) -> tuple[int | None, ...]:
        return op.plan.shape_of(slot) or ()

    row, column = sorted(op.node.inputs, key=lambda slot: len(static_shape(slot)))
    match static_shape(row), static_shape(column):
        case (_,), (_, 1 | None):
            return _Broadcast(op, row, column)
    return None


def _is_input_data(tensor: Tensor) -> bool:
    """Whether a tensor is an argument of the step, or comes from an effect such as reading an iterator.

    What is computed from no such tensor is the same for each example, so it is no prediction.
    """
    plan = tensor.run.plan
    if plan.definition.dtypes[tensor.slot] == RESOURCE:
        return False
    if tensor.producer:
        return tensor.producer in plan.state.effects
    return not tensor.run.parent


def _has_axis_added_on_purpose(flow: Flow, tensor: Tensor) -> bool:
    """Whether a tensor comes from `x[:, None]` or `tf.expand_dims`. The program then means to compare every pair."""
    originals = flow.before([tensor], lambda edge: edge.op_type in (None, "Identity", "Cast"))
    return any(original.producer and _adds_axis(original.producer) for original in originals)


def _adds_axis(node: Node) -> bool:
    if node.op == "StridedSlice":
        return bool(node.proto.attr["new_axis_mask"].i)
    return node.op == "ExpandDims"


# A softmax or sigmoid that is applied twice


def probabilities_as_logits(backward: Pass) -> Iterator[Diagnosis]:
    """Diagnose a softmax or sigmoid whose output goes into another softmax, or into a loss with `from_logits=True`."""
    flow = Flow.of(backward)
    for first in flow.differentiable_ops():
        if first.node.op not in ("Softmax", "Sigmoid"):
            continue
        second = _first_to_take_as_logits(flow, first)
        if not second:
            continue
        second = _softmax_beside(second) or second
        kind = "a second softmax" if second.node.op.endswith("Softmax") else "a loss that takes logits"
        text = (
            f"The probabilities of the {first.node.op.lower()} at {where(first)} go into {kind}, "
            f"at {where(second)}. The result can never be confident, and the gradient is weak. Take the first one out."
        )
        only_first_has_line = first.line and not second.line
        yield Diagnosis("probabilities as logits", text, first if only_first_has_line else second)


def _first_to_take_as_logits(flow: Flow, activation: Place) -> Place | None:
    """The first op on the way to the loss that takes the output of a softmax or sigmoid for logits."""
    output = Tensor(activation.run, activation.node.outputs[0])
    probabilities = flow.after([output], _keeps_probabilities)
    for edge in sorted(flow.edges_leaving(probabilities), key=execution_order):
        if edge.result in flow.differentiable and _takes_logits(edge, activation.node.op):
            return edge.op
    return None


def _softmax_beside(loss: Place) -> Place | None:
    """The softmax whose input a cross-entropy has taken. Keras does that for a model that ends with a softmax."""
    logits = loss.plan.definition.through_identities(loss.node.inputs[0])
    for node in loss.plan.nodes:
        takes_same = node.op == "Softmax" and loss.plan.definition.through_identities(node.inputs[0]) == logits
        if takes_same and node in loss.plan.scopes and loss.plan.index[node] < loss.position:
            return loss.before(node)
    return None


def _keeps_probabilities(edge: Edge) -> bool:
    """Whether an edge only copies, reshapes or drops out its source."""
    if not edge.op:
        return True
    node = edge.op.node
    if graph_names.is_in_dropout(node.name):
        return True
    return node.op in SAME_NUMBERS and edge.source.slot == node.inputs[0]


def _takes_logits(edge: Edge, activation: str) -> bool:
    """Whether an edge's op takes its source for logits. `activation` is the type of the op that has made the source."""
    if not edge.op:
        return False
    node = edge.op.node
    if node.op in _CROSS_ENTROPIES:
        return edge.source.slot == node.inputs[0]
    # Of the ops that tf.nn.sigmoid_cross_entropy_with_logits makes, only Neg takes the logits and not the labels.
    if node.op == "Neg":
        return graph_names.is_in_logistic_loss(node.name)
    return activation == "Softmax" and node.op in ("Softmax", "LogSoftmax")


# A custom gradient that breaks the chain rule


def ignored_upstreams(backward: Pass) -> Iterator[Diagnosis]:
    """Diagnose each `tf.custom_gradient` whose gradient function does not use its argument.

    A custom gradient of the loss itself has an upstream gradient of 1, and so may ignore it.
    """
    flow = Flow.of(backward)
    custom_ops = {
        address_of(op)[0]: op for op in flow.differentiable_ops() if backprop.is_custom_gradient(op.node.proto)
    }
    if not custom_ops:
        return
    for function, traced in _with_passes_of_bodies(backward):
        for op_name, derivative in traced.derivatives.items():
            op = custom_ops.get((traced.forward, op_name))
            if not op or _gives_loss(flow, op):
                continue
            result_node = _result_that_ignores_upstream(function, derivative)
            if not result_node:
                continue
            text = (
                f"The custom gradient of the call at {where(op)} does not use its upstream gradient, so the "
                "loss has no say in what comes before. Multiply by the argument of the gradient function."
            )
            if traced is backward.traced and derivative.events:  # the stop can be in the gradient function itself
                op = Place.of_op(flow.root, backward.owner.scope.nodes[result_node.name])
            yield Diagnosis("upstream ignored", text, op)


def _with_passes_of_bodies(backward: Pass) -> Iterator[tuple[Function, BackwardPass]]:
    """A pass, and those that TensorFlow has made for calls, branches and loops, each with the function that has it."""
    for function in backward.owner.scope.function.family:
        for traced in function.source_map.backward_passes:
            if traced is backward.traced or traced.origin is PassKind.BODY:
                yield function, traced


def _gives_loss(flow: Flow, op: Place) -> bool:
    """Whether an op's output only has to be summed or averaged to become the loss."""
    output = Tensor(op.run, op.node.outputs[0])
    sums = flow.after([output], lambda edge: not edge.op or edge.op_type in _SUMMING_UP)
    return not sums.isdisjoint(flow.losses)


def _result_that_ignores_upstream(function: Function, derivative: Derivative) -> Node | None:
    """The op that gives a gradient function's result, if none of its results depends on an upstream gradient.

    If the function returns a tensor that it has not made, its last op stands in. Returning zeros is no mistake.
    """
    numbered_nodes = zip(function.definition.nodes, function.trace.nodes, strict=False)
    nodes = [node for node, (op_number, _) in numbered_nodes if op_number in derivative.op_numbers]
    results = {ref.name for term in derivative.results for ref in refs_of(term)}
    if not (results and nodes):
        return None
    upstream = {ref.name for term in derivative.upstream for ref in refs_of(term)}
    if not results.isdisjoint(_computed_from(upstream, function, nodes)):
        return None
    producers = [node for node in nodes if not results.isdisjoint(map(function.name_of, node.outputs))]
    if not producers:
        return nodes[-1]
    if all(graph_names.is_zeros(node.name) for node in producers):
        return None
    return producers[-1]


def _computed_from(tensor_names: set[str], function: Function, nodes: list[Node]) -> set[str]:
    """These tensors, and the outputs of `nodes` that depend on their values. Reading only a shape does not count."""
    dependent = set(tensor_names)
    for node in nodes:
        if node.op not in ops.SHAPE_QUERIES and not dependent.isdisjoint(map(function.name_of, node.inputs)):
            dependent.update(map(function.name_of, node.outputs))
    return dependent
