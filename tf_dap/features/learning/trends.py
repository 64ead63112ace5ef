"""The mistakes that take several sampled steps to show.

A false alarm costs more than a miss, so each threshold is high.
"""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_dap.engine.api import Place, Plan
from tf_dap.features.learning import mistakes, summaries
from tf_dap.features.learning.causes import Causes, Explanation
from tf_dap.features.learning.findings import Diagnosis, format_number, listed
from tf_dap.features.learning.flow import Edge, Flow, Tensor, carries_gradient, has_weights_after, trained
from tf_dap.features.learning.measuring import Query, Summary, measure, measure_each
from tf_dap.features.learning.passes import Pass
from tf_dap.features.learning.reducers import ON_HOST, Floats
from tf_dap.features.learning.step import TrainingStep
from tf_dap.graph import ops
from tf_dap.graph.definition import Slot
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.tf_internals.variables import Description
from tf_dap.tracing.variable_log import VariableLog

SMALL_UPDATES = "small updates"
_SAMPLES_IN_A_ROW = 4  # that must show a symptom
_STUCK_STEPS = 10  # for which an activation must be flat, or the gradients must overflow
_SLOW_STEPS = 60  # before updates can count as too small
_ACCUMULATION_STEPS = 1000  # for which an optimizer may add gradients up without applying them
_TOO_SMALL = 1e-6  # a weight's change in one step, as a share of its norm
_TOO_LARGE = 0.3
_NEGLIGIBLE_LOSS = 1e-3
_SATURATED_SHARE = 0.99  # of an activation's outputs
_PENALTIES = frozenset({"L2Loss", "Square", "Abs", "Pow"})


class _Flatness(NamedTuple):
    """How to tell that an activation's outputs are where its slope is about 0, so that it passes no gradient."""

    flat_share: Summary
    least_share: float


_FLATNESS = {
    "Relu": _Flatness(summaries.share_of_zeros, 1.0),
    "Relu6": _Flatness(summaries.flat_share_of_relu6, 1.0),
    "Sigmoid": _Flatness(summaries.flat_share_of_sigmoid, _SATURATED_SHARE),
    "Tanh": _Flatness(summaries.flat_share_of_tanh, _SATURATED_SHARE),
}


class _FlatActivation(NamedTuple):
    """An activation that passes no gradient in one step."""

    op: Place
    backward: Pass
    is_dead: bool  # a ReLU whose outputs are all 0. Any other is saturated.

    @property
    def name(self) -> str:
        """Identifies the op from one step to the next."""
        return self.op.node.proto.name


class _Sample(NamedTuple):
    """What is kept of a sampled step."""

    number: int  # of the step
    loss: float
    flat_activations: frozenset[str]
    overflowed_at: float | None  # the loss scale, if there is one and a gradient is not finite
    drifts: dict[Description, float]  # each weight's mean change per step since the last sample, as a share of its norm
    updates: dict[Description, float]  # its change in this very step, or its drift if another function updates it


class Symptom(NamedTuple):
    """What several samples have shown, and how to look for its cause."""

    kind: str
    facts: str
    advice: str  # if no cause is found
    op: Place
    find_cause: Callable[[Causes], Explanation | None] = lambda _: None
    is_about_updates: bool = False  # which any other mistake can make too small or too large

    @property
    def diagnosis(self) -> Diagnosis:
        return Diagnosis(self.kind, f"{self.facts} {self.advice}", self.op)


class Trends:
    """The sampled steps of one model."""

    def __init__(self, log: VariableLog) -> None:
        self._log = log
        self._samples: list[_Sample] = []
        self._excerpts: dict[Description, Floats] = {}  # of the weights at the latest sample

    def add(self, step: TrainingStep, number: int) -> list[Symptom]:
        """Add a sample, and tell what the samples now show."""
        if not all(map(math.isfinite, step.losses)):  # that is for the NaN filter to report
            return []
        flat = _flat_activations(step)
        self._add_sample(step, number, flat)
        symptoms = [*self._stuck_activations(flat), *self._skipped_steps(step)]
        if not symptoms:  # either of those would explain small updates
            symptoms += self._small_updates(step)
        symptoms += self._large_updates(step)
        return symptoms

    def _add_sample(self, step: TrainingStep, number: int, flat: list[_FlatActivation]) -> None:
        drifts = self._drifts(step, number)
        updates = dict(drifts)
        for variable, weight in step.weights.items():
            if weight.update_norm is not None and weight.norm:
                updates[variable] = weight.update_norm / weight.norm
        are_gradients_finite = all(math.isfinite(weight.gradient_norm) for weight in step.weights.values())
        overflowed_at = None if are_gradients_finite else min(step.scales.values(), default=None)
        flat_names = frozenset(activation.name for activation in flat)
        self._samples.append(_Sample(number, sum(step.losses), flat_names, overflowed_at, drifts, updates))
        self._excerpts = {variable: weight.excerpt for variable, weight in step.weights.items()}

    def _drifts(self, step: TrainingStep, number: int) -> dict[Description, float]:
        """How far each weight has moved per step since the latest sample, as a share of its norm."""
        steps_between = number - self._samples[-1].number if self._samples else 0
        if not steps_between:
            return {}
        drifts = {}
        for variable, weight in step.weights.items():
            old = self._excerpts.get(variable)
            if old is not None and old.shape == weight.excerpt.shape and old.any():
                drifts[variable] = ON_HOST.norm(weight.excerpt - old) / ON_HOST.norm(old) / steps_between
        return drifts

    def _has_lasted(self, shows_symptom: Callable[[_Sample], bool]) -> bool:
        """Whether enough of the latest samples in a row show a symptom, and they span enough steps."""
        numbers = []  # the latest first
        for sample in reversed(self._samples):
            if not shows_symptom(sample):
                break
            numbers.append(sample.number)
        return len(numbers) >= _SAMPLES_IN_A_ROW and numbers[0] - numbers[-1] >= _STUCK_STEPS

    def _has_loss_fallen(self, share: float) -> bool:
        """Whether the loss has fallen by this share since the first sample, or is so near 0 that it need not."""
        first = self._samples[0].loss
        now = statistics.median(sample.loss for sample in self._samples[-3:])
        return first - now > share * abs(first) or abs(now) < _NEGLIGIBLE_LOSS

    # Dead and saturated activations

    def _stuck_activations(self, flat: list[_FlatActivation]) -> Iterator[Symptom]:
        """Diagnose each activation that has stayed flat, and is on every path from some weight to the loss.

        Of a chain of them only the first is blamed, since a dead layer can kill the next.
        """
        flat_ops = {activation.op for activation in flat}
        blamed_outputs: list[Tensor] = []
        for activation in flat:
            if not self._has_stayed_flat(activation):
                continue
            op = activation.op
            flow = Flow.of(activation.backward)
            earlier = flow.before([Tensor(op.run, op.node.inputs[0])], carries_gradient)
            starved = earlier & _starved_weights(activation.backward, flat_ops)
            if starved and earlier.isdisjoint(blamed_outputs) and self._does_harm(activation, flat_ops):
                blamed_outputs.append(Tensor(op.run, op.node.outputs[0]))
                was_flat_at_start = activation.name in self._samples[0].flat_activations
                yield _flat_symptom(activation, self._samples[-1].number, was_flat_at_start)

    def _has_stayed_flat(self, activation: _FlatActivation) -> bool:
        return self._has_lasted(lambda sample: activation.name in sample.flat_activations)

    def _does_harm(self, activation: _FlatActivation, flat_ops: Collection[Place]) -> bool:
        """Whether a flat activation keeps the model from learning, and is no sign that it has learnt."""
        backward = activation.backward
        if has_weights_after(backward, activation.op):
            return activation.is_dead or not self._has_loss_fallen(0.5)
        # At the model's end, flat outputs may be those of a sure classifier, or of a hinge loss that has reached 0.
        flow = Flow.of(backward)
        with_gradient = flow.before(flow.losses, lambda edge: carries_gradient(edge) and edge.op not in flat_ops)
        is_nothing_trained = with_gradient.isdisjoint(trained(backward))
        return is_nothing_trained and not self._has_loss_fallen(0.1)

    # Loss scaling

    def _skipped_steps(self, step: TrainingStep) -> Iterator[Symptom]:
        """Diagnose gradients that keep overflowing, so that a loss scale optimizer skips every update.

        It is normal for a dynamic scale to halve until the gradients fit. So the scale must have stayed the same, or
        have come down to 1, where it is no longer the cause.
        """
        scale = self._samples[-1].overflowed_at
        if scale is None or not self._has_lasted(lambda sample: sample.overflowed_at is not None):
            return
        if scale <= 1:
            advice = "Keep its input away from where its slope is infinite"
        elif self._has_lasted(lambda sample: sample.overflowed_at == scale):
            advice = "Lower the scale"
        else:
            return
        op = _forward_op_of(_first_op_to_overflow(step))
        facts = (
            f"Loss scaling keeps skipping steps: the gradient of {op.node.op} ({op.node.name}) is not finite, "
            f"at a scale of {scale:g}."
        )
        yield Symptom("skipped steps", facts, f"{advice}, or compute it in float32.", op)

    # The size of the updates

    def _small_updates(self, step: TrainingStep) -> Iterator[Symptom]:
        """Diagnose a model whose first weight, and at least half of all its weights, hardly change."""
        latest = self._samples[-1]
        if len(self._samples) < _SAMPLES_IN_A_ROW or latest.number < _SLOW_STEPS:
            return
        judged = _weights_to_judge(step)
        if _is_at_optimum(step, latest.loss) or self._has_learnt(judged):
            return
        slow = [variable for variable in judged if self._is_slow(variable)]
        if not _is_half_or_more(slow, judged) or slow[0] != judged[0]:
            return
        largest_drift = max(latest.drifts[variable] for variable in slow)
        update = _update_of(step, slow[0])
        if not largest_drift and update.node.bodies and latest.number < _ACCUMULATION_STEPS:
            return  # an update in a branch may be waiting for more gradients
        how = f"changed by at most {largest_drift:.0e} of their size in a step" if largest_drift else "did not change"
        facts = f"After {latest.number} steps nothing is being learnt: {self._names(slow)} {how}."
        advice = (
            "Check that the gradients are applied and that no schedule has taken the learning rate to 0. Or see in the "
            "Model view where the gradient vanishes."
        )
        yield Symptom(SMALL_UPDATES, facts, advice, update, Causes.of_resting_weights, is_about_updates=True)

    def _has_learnt(self, weights: list[Description]) -> bool:
        """Whether the loss has fallen and a weight has moved. If none has, only the batches made the loss differ."""
        drifts = (sample.drifts.get(variable, 0) for sample in self._samples for variable in weights)
        has_moved = any(drift >= _TOO_SMALL for drift in drifts)
        return has_moved and self._has_loss_fallen(0.02)

    def _is_slow(self, variable: Description) -> bool:
        """Whether a weight has hardly moved in the latest samples, and is not speeding up as under a warm-up."""
        drifts = [sample.drifts.get(variable, math.inf) for sample in self._samples[-_SAMPLES_IN_A_ROW:]]
        is_warming_up = drifts[-1] > 1.5 * drifts[0]
        return max(drifts) < _TOO_SMALL and not is_warming_up

    def _large_updates(self, step: TrainingStep) -> Iterator[Symptom]:
        """Diagnose a model whose loss does not fall, while at least half of its weights jump in every step.

        Weights that start near zero change by much of their size at first. So unless the loss has exploded, this takes
        more samples than the other findings.
        """
        first = self._samples[0]
        latest = self._samples[-1]
        has_loss_exploded = latest.loss > 10 * abs(first.loss)
        samples_needed = 3 if has_loss_exploded else _SAMPLES_IN_A_ROW + 2
        if len(self._samples) < samples_needed or self._has_loss_fallen(0.1):
            return
        recent = self._samples[-samples_needed:]
        judged = _weights_to_judge(step)
        jumping = []
        for variable in judged:
            if all(sample.updates.get(variable, 0) >= _TOO_LARGE for sample in recent):
                jumping.append(variable)
        if not _is_half_or_more(jumping, judged):
            return
        facts = (
            f"By step {latest.number} the loss has gone from {format_number(first.loss)} to "
            f"{format_number(latest.loss)}, and {self._names(jumping)} still jump by about "
            f"{latest.updates[jumping[0]]:,.0%} of their size in each step."
        )
        advice = "Under 1% is usual. Lower the learning rate, normalize the inputs, or clip the gradients."
        update = _update_of(step, jumping[0])
        yield Symptom("large updates", facts, advice, update, Causes.of_jumping_weights, is_about_updates=True)

    def _names(self, weights: list[Description]) -> str:
        return listed([self._log.find(variable).label for variable in weights])


def _flat_activations(step: TrainingStep) -> list[_FlatActivation]:
    """The activations that pass no gradient in this step, in the order of execution."""
    pass_of = {op: backward for backward in step.passes for op in _activations(backward)}
    flat_shares = {op: Query(_FLATNESS[op.node.op].flat_share, (op.node.outputs[0],)) for op in pass_of}
    relus = [op for op in pass_of if op.node.op in ("Relu", "Relu6")]
    zero_shares = {op: Query(summaries.share_of_zeros, (op.node.outputs[0],)) for op in relus}
    shares = measure(step.place, [*flat_shares.values(), *zero_shares.values()])
    flat = []
    for op, backward in pass_of.items():
        if shares[flat_shares[op]][0] >= _FLATNESS[op.node.op].least_share:
            is_dead = op in zero_shares and bool(shares[zero_shares[op]][0] == 1)
            flat.append(_FlatActivation(op, backward, is_dead))
    return flat


def _activations(backward: Pass) -> list[Place]:
    """The activations on the way to the loss that can be flat, but for those inside a branch or loop."""
    flow = Flow.of(backward)

    def find() -> list[Place]:
        return [op for op in flow.differentiable_ops() if op.run is flow.root and op.node.op in _FLATNESS]

    return flow.root.plan.function.cached((flow, "activations"), find)


def _starved_weights(backward: Pass, flat_ops: Collection[Place]) -> set[Tensor]:
    """The trained weights that reach the loss only through a flat activation or a weight penalty."""

    def teaches(edge: Edge) -> bool:
        return carries_gradient(edge) and edge.op not in flat_ops and not _is_weight_penalty(edge)

    flow = Flow.of(backward)
    return set(trained(backward)) - flow.before(flow.losses, teaches)


def _is_weight_penalty(edge: Edge) -> bool:
    """Whether an edge is a penalty such as `tf.square(weight)`, which gives a gradient but teaches nothing."""
    if edge.op_type not in _PENALTIES:
        return False
    producer = edge.source.before_identities().producer
    return producer is not None and producer.op in ops.READS


def _flat_symptom(activation: _FlatActivation, step_number: int, was_flat_at_start: bool) -> Symptom:
    line = activation.op.line
    name = activation.op.node.name
    if line and line.call.part:
        name = f"The {activation.op.node.op.lower()} of {line.call.part.name}"
    if activation.is_dead:
        state = "dead: every unit is 0 for every example"
        advice_at_start = "It was so from the first sample, so check the bias before it, and the sign of its inputs."
    else:
        state = "saturated: its outputs are at its limits"
        advice_at_start = "It was so from the first sample, so normalize its input, or start with smaller weights."
    facts = (
        f"{name} is {state}, in each of the latest samples up to step {step_number}. No gradient passes it, so what "
        "comes before does not learn."
    )
    advice = advice_at_start if was_flat_at_start else "Training has driven it there, so lower the learning rate."
    return Symptom(
        "flat activation", facts, advice, activation.op, lambda causes: causes.of_stuck_activation(was_flat_at_start)
    )


def _weights_to_judge(step: TrainingStep) -> list[Description]:
    """The weights whose relative change means something, in the order of their use.

    Those are the dense matrices, if there are any. A bias starts at 0, and most rows of an embedding rest in any step.
    """
    dense = [variable for variable, weight in step.weights.items() if not weight.is_sparse]
    matrices = [variable for variable in dense if step.weights[variable].rank > 1]
    return matrices or dense


def _is_half_or_more(some: list[Description], every: list[Description]) -> bool:
    return bool(some) and 2 * len(some) >= len(every)


def _is_at_optimum(step: TrainingStep, loss: float) -> bool:
    """Whether the gradients say that even changing a weight by its whole norm would hardly change the loss."""
    changes_of_loss = (weight.gradient_norm * (weight.norm or 1.0) for weight in step.weights.values())
    return max(changes_of_loss, default=0) < 1e-4 * max(abs(loss), _NEGLIGIBLE_LOSS)


def _update_of(step: TrainingStep, variable: Description) -> Place:
    """The last op that writes a weight, or else the start of the backward pass."""
    backward = next(backward for backward in step.passes if variable in backward.sources())
    writes = step.place.plan.writes.get(step.weights[variable].slot)
    if writes:
        return Place.of_op(Flow.of(backward).root, writes[-1])
    return mistakes.first_backward_op(backward)


def _first_op_to_overflow(step: TrainingStep) -> Place:
    """Follow a gradient that is not finite back through the backward pass, to an op whose inputs are all finite."""
    plan = step.place.plan
    weight = next(weight for weight in step.weights.values() if not math.isfinite(weight.gradient_norm))
    overflowed: set[Slot] = set()
    with contextlib.suppress(NotAvailable):  # the op that gives the weight its gradient is then blamed
        suspects = _floats_behind(plan, weight.gradient_slot, step.backward_start)
        are_finite = measure_each(step.place, summaries.is_finite, suspects, keeps_fusion=True)
        overflowed = {slot for slot, (is_finite,) in are_finite.items() if not is_finite}

    scaled_pass = next(iter(step.scales))
    root = Flow.of(scaled_pass).root
    op = mistakes.first_backward_op(scaled_pass)
    node = plan.definition.producers[weight.gradient_slot]
    while node:
        if node in plan.scopes:
            op = Place.of_op(root, node)
        bad_input = next((slot for slot in node.inputs if slot in overflowed), None)
        node = None if bad_input is None else plan.definition.producers[bad_input]
    return op


def _floats_behind(plan: Plan, gradient: Slot, backward_start: int) -> list[Slot]:
    """The floating-point tensors of the backward pass through which a NaN or an Inf can get into a gradient."""
    found: set[Slot] = set()
    todo = [gradient]
    while todo:
        node = plan.definition.producers[todo.pop()]
        if node is None:
            continue
        for slot in node.inputs:
            producer = plan.definition.producers[slot]
            is_backward = producer and plan.index[producer] >= backward_start and producer not in plan.state.writes
            if is_backward and slot not in found and tf.as_dtype(plan.definition.dtypes[slot]).is_floating:
                found.add(slot)
                todo.append(slot)
    return sorted(found)


def _forward_op_of(op: Place) -> Place:
    """The forward op that an op is the gradient of. If its plan has no such op, the result is the op itself."""
    forward = op.forward_op()
    if forward:
        for scope in op.plan.root.with_callees():
            if scope.function.source_map is forward.source_map:
                return Place.of_op(op.run, scope.nodes[forward.name])
    return op
