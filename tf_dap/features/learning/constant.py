"""A symptom: the model does no better than always giving the best single answer.

Both are scored on the same sampled rows, so a hard batch counts against neither.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_dap.features.learning import losses
from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.causes import Causes, Explanation
from tf_dap.features.learning.evidence import Evidence, ScoredBatch
from tf_dap.features.learning.findings import Diagnosis, format_number
from tf_dap.features.learning.keras_loop import LEAST_STEPS
from tf_dap.features.learning.label_signal import Signal, SignalCache
from tf_dap.features.learning.losses import Family
from tf_dap.features.learning.tasks import Task

_NO_GAIN = 0.03  # over the constant, as a share of its loss
_SMALL_GAIN = 0.2  # which a model can reach by learning its examples by heart, or through heavy dropout
_STEPS_WITHOUT_STRONG_CAUSE = 150
_LEAST_BATCHES = 3
_MOST_BATCHES = 8
_EXPLOSION = 1000  # times the first loss and the constant's


class _Comparison(NamedTuple):
    """The mean losses of the model and of the constant, on some batches."""

    model: float
    constant: float
    error: float  # the standard error of `gain`

    @property
    def gain(self) -> float:
        return 1 - self.model / self.constant

    @property
    def is_level(self) -> bool:
        """Whether the two are the same to within 1%."""
        return abs(self.gain) + self.error < 0.01


def diagnose(evidence: Evidence, signals: SignalCache, blamer: Blamer, has_ended: bool) -> Diagnosis | None:
    """Judge the samples so far. Until the fit `has_ended`, that takes more patience."""
    if not (evidence.task and evidence.scored):
        return None
    causes = Causes(evidence, blamer)
    if symptom := _explosion(evidence.task, evidence.scored):
        cause = causes.of_jumping_weights()
        return cause.explaining(symptom) if cause else None

    run = _Run(evidence, evidence.task, has_ended)
    late = run.compare_late() if run.may_be_judged() else None
    if not late:
        return None
    if late.gain + late.error > _SMALL_GAIN:
        return _linear_stack(evidence, signals, causes) if has_ended else None
    signal = signals.of(evidence.scored, has_ended)
    cause = causes.of_constant_loss(signal)
    if not (_is_no_better(late, cause, signal) and run.is_sure_enough(late, cause, signal)):
        return None

    symptom = (
        f"After {run.steps:,} steps the {_measure_of(evidence.task)} is about {format_number(late.model)}, and always "
        f"giving the same answer would get {format_number(late.constant)}."
    )
    if cause:
        return cause.explaining(symptom)
    advice = "The cause is unclear. See whether it can learn 20 examples by heart, with other learning rates too."
    text = f"The model does no better than a constant. {symptom} {advice}"
    return blamer.calling_line("no better than a constant", text)


class _Run:
    """The steps of one fit so far, or of a loop of the user's."""

    def __init__(self, evidence: Evidence, task: Task, has_ended: bool) -> None:
        self._evidence = evidence
        self._family = task.family
        self._has_ended = has_ended
        fit = evidence.fit
        self.steps = fit.steps if fit else evidence.scored[-1].step
        self._planned_steps = fit.planned_steps if fit else None

    def may_be_judged(self) -> bool:
        """Whether it is long enough for any verdict."""
        least_steps = LEAST_STEPS if self._has_ended else _patience(self._planned_steps, has_strong_cause=True)
        return self.steps >= least_steps and not self._evidence.is_warming_up

    def compare_late(self) -> _Comparison | None:
        return self._compare_between(self.steps / 3, self.steps)

    def _compare_between(self, after: float, until: float) -> _Comparison | None:
        scored = self._evidence.scored
        batches = [each for each in scored if after < each.step <= until]
        return _compare(self._family, scored, batches[-_MOST_BATCHES:])

    def is_sure_enough(self, late: _Comparison, cause: Explanation | None, signal: Signal | None) -> bool:
        """Whether more steps, or the nature of the task, can be ruled out as the reason."""
        is_strong = bool(cause and cause.is_strong)
        if is_strong and self._has_ended:
            return True
        early = self._compare_between(self.steps / 10, self.steps / 2)
        is_gain_explained = self._has_ended and late.gain > 0 and bool(cause and cause.allows_small_gain)
        if _is_on_its_way(early, late) and not is_gain_explained:
            return False
        if is_strong:
            return True
        if not self._evidence.fit:  # it may be a GAN's loop or an agent's, whose loss is not meant to fall
            return False
        if signal and signal.is_faint:
            return False
        if self._has_ended and not (cause and cause.may_be_on_purpose):
            has_settled = bool(cause and early and early.is_level and late.is_level)
            return has_settled or self.steps >= _STEPS_WITHOUT_STRONG_CAUSE
        return self.steps >= _patience(self._planned_steps, has_strong_cause=False)


def _is_no_better(late: _Comparison, cause: Explanation | None, signal: Signal | None) -> bool:
    """For a gain that is known to be small. With labels that are mostly noise, a small gain is all that there is."""
    is_small_gain_a_sign = bool(cause and cause.allows_small_gain) and not (signal and signal.is_faint)
    return is_small_gain_a_sign or late.gain + 2 * late.error <= _NO_GAIN


def _linear_stack(evidence: Evidence, signals: SignalCache, causes: Causes) -> Diagnosis | None:
    """Diagnose several layers with no activation that beat the constant, but only as far as a straight line can."""
    network = evidence.network
    if not (network and network.is_linear and len(network.weighted) > 1 and causes.has_table_of_inputs()):
        return None
    signal = signals.of(evidence.scored, has_ended=True)
    cause = causes.no_non_linearity(signal)
    if not (cause and signal and signal.is_mostly_curved):
        return None
    return cause.explaining(
        f"A straight line explains {max(signal.linear, 0):.0%} of these labels, and a curve {signal.curved:.0%}."
    )


def _measure_of(task: Task) -> str:
    """Huber and log-cosh are compared as the mean absolute error."""
    return "mean absolute error" if task.family is Family.ABSOLUTE else "loss"


def _patience(planned_steps: int | None, has_strong_cause: bool) -> float:
    """The steps to wait in a run that goes on. Many a model sits on a plateau at first."""
    if has_strong_cause:
        return max(300, min((planned_steps or 0) / 3, 3000))
    return max(1000, min((planned_steps or math.inf) / 2, 20_000))


def _compare(family: Family, every: Sequence[ScoredBatch], batches: Sequence[ScoredBatch]) -> _Comparison | None:
    """None if the batches are too few, or if their labels are all the same."""
    if len(batches) < _LEAST_BATCHES:
        return None
    of_model = [float(np.average(batch.losses, weights=batch.weights)) for batch in batches]
    of_constant = [_loss_of_constant(family, every, batch) for batch in batches]
    constant = statistics.fmean(of_constant)
    targets = np.concatenate([batch.targets for batch in batches])
    if constant <= 0 or not np.ptp(targets, axis=0).any() or not math.isfinite(sum(of_model)):
        return None
    gains = np.subtract(of_constant, of_model) / constant
    return _Comparison(statistics.fmean(of_model), constant, float(gains.std(ddof=1) / math.sqrt(len(gains))))


def _loss_of_constant(family: Family, every: Sequence[ScoredBatch], batch: ScoredBatch) -> float:
    """The constant is chosen on the other batches, or it would know this one's labels."""
    others = [each for each in every if each is not batch]
    targets = np.concatenate([each.targets for each in others])
    weights = np.concatenate([each.weights for each in others])
    row_losses = losses.of_rows(family, batch.targets, losses.best_constant(family, targets, weights))
    return float(np.average(row_losses, weights=batch.weights))


def _explosion(task: Task, scored: Sequence[ScoredBatch]) -> str | None:
    """The symptom of a loss that has grown a thousandfold, which needs no patience. A NaN would soon follow."""
    if len(scored) < 2 or not task.family.is_regression:
        return None
    first = float(scored[0].losses.mean())
    latest = float(scored[-1].losses.mean())
    usual = max(first, _loss_of_constant(task.family, scored, scored[-1]))
    if latest < _EXPLOSION * usual or not usual:
        return None
    growth = f"from {format_number(first)} to {format_number(latest)}"
    return f"In {scored[-1].step:,} steps the {_measure_of(task)} has grown {growth}."


def _is_on_its_way(early: _Comparison | None, late: _Comparison) -> bool:
    """Whether the loss is falling fast enough to pass the constant's within a few such runs.

    From 9 times the constant's loss to 4 times is on its way. From 1.2 times to 1.0 is not: that is how a model which
    can learn nothing settles, so near the constant only a fall from over 1.5 times counts.
    """
    if not early:
        return False
    progress = late.gain - early.gain
    is_settling_at_constant = abs(late.gain) < 0.05 and early.gain > -0.5
    is_falling = progress > math.hypot(early.error, late.error)
    return is_falling and 3 * progress > -late.gain and not is_settling_at_constant
