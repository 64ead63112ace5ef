"""The second symptom: the model does no better than always giving the best single answer.

Both are scored on the same sampled rows, so a hard batch counts against neither.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_dap.features.learning import label_signal, losses
from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.causes import Causes
from tf_dap.features.learning.evidence import Evidence, Scored
from tf_dap.features.learning.findings import Diagnosis, number
from tf_dap.features.learning.keras_loop import LEAST_STEPS
from tf_dap.features.learning.losses import Family

_NO_GAIN = 0.03  # over the constant, as a share of its loss
_SMALL_GAIN = 0.12  # which a model can reach by learning its examples by heart, or through heavy dropout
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


def diagnose(evidence: Evidence, blamer: Blamer, has_ended: bool) -> Diagnosis | None:
    """Judge the samples so far. Until the fit `has_ended`, that takes more patience."""
    if not (evidence.task and evidence.scored):
        return None
    scored = evidence.scored
    steps = evidence.fit.steps if evidence.fit else scored[-1].step
    causes = Causes(evidence, blamer)
    if symptom := _explosion(evidence.task.family, scored):
        cause = causes.of_jumping_weights()
        return cause.explaining(symptom) if cause else None
    planned = evidence.fit.planned_steps if evidence.fit else None
    if steps < (LEAST_STEPS if has_ended else _patience(planned, has_strong_cause=True)) or evidence.is_warming_up:
        return None
    late = _compare(evidence.task.family, scored, [each for each in scored if each.step > steps / 3][-_MOST_BATCHES:])
    if not late or late.gain + late.error > _SMALL_GAIN:
        return None

    found_signal = label_signal.in_samples(scored)
    cause = causes.of_constant_loss(found_signal)
    is_strong = bool(cause and cause.is_strong)
    if late.gain + 2 * late.error > _NO_GAIN and not _explains_small_gain(cause and cause.diagnosis, evidence):
        return None
    early = _compare(evidence.task.family, scored, [each for each in scored if steps / 10 < each.step <= steps / 2])
    if not (has_ended and is_strong) and _is_on_its_way(early, late):
        return None
    if not is_strong:
        is_slow = bool(cause and cause.diagnosis.kind == "low rate")  # as fine-tuning is on purpose
        least_steps = _STEPS_WITHOUT_STRONG_CAUSE if has_ended and not is_slow else _patience(planned, False)
        # A loop of the user's may be a GAN's or an agent's, whose loss is not meant to fall.
        if not evidence.fit or steps < least_steps or (found_signal and found_signal.is_faint):
            return None

    symptom = (
        f"After {steps:,} steps the loss is {number(late.model)}, and always giving the same answer would get "
        f"{number(late.constant)}."
    )
    if cause:
        return cause.explaining(symptom)
    advice = "The cause is unclear. Check that the model can learn 20 examples by heart, with a learning rate of 0.001."
    return blamer.data("no better than a constant", f"The model does no better than a constant. {symptom} {advice}")


def _patience(planned_steps: int | None, has_strong_cause: bool) -> float:
    """The steps to wait in a run that goes on. Many a model sits on a plateau at first."""
    if has_strong_cause:
        return max(300, min((planned_steps or 0) / 3, 3000))
    return max(1000, min((planned_steps or math.inf) / 2, 20_000))


def _compare(family: Family, every: Sequence[Scored], batches: Sequence[Scored]) -> _Comparison | None:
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


def _loss_of_constant(family: Family, every: Sequence[Scored], batch: Scored) -> float:
    """The constant is chosen on the other batches, or it would know this one's labels."""
    others = [each for each in every if each is not batch]
    targets = np.concatenate([each.targets for each in others])
    weights = np.concatenate([each.weights for each in others])
    row_losses = losses.of_rows(family, batch.targets, losses.best_constant(family, targets, weights))
    return float(np.average(row_losses, weights=batch.weights))


def _explosion(family: Family, scored: Sequence[Scored]) -> str | None:
    """The symptom of a loss that has grown a thousandfold, which needs no patience. A NaN would soon follow."""
    if len(scored) < 2 or not family.is_regression:
        return None
    first = float(scored[0].losses.mean())
    latest = float(scored[-1].losses.mean())
    usual = max(first, _loss_of_constant(family, scored, scored[-1]))
    if latest < _EXPLOSION * usual or not usual:
        return None
    return f"The loss has grown from {number(first)} to {number(latest)} in {scored[-1].step:,} steps."


def _explains_small_gain(diagnosis: Diagnosis | None, evidence: Evidence) -> bool:
    """With unrelated labels, a gain can only come from having seen the same examples several times."""
    if diagnosis and diagnosis.kind == "unrelated labels":
        fit = evidence.fit
        return bool(fit and fit.steps_per_epoch and fit.steps >= 3 * fit.steps_per_epoch)
    return bool(diagnosis and diagnosis.kind in ("dropout", "high rate"))


def _is_on_its_way(early: _Comparison | None, late: _Comparison) -> bool:
    """Whether the loss is falling fast enough to pass the constant's within a few such runs."""
    if not early:
        return False
    progress = late.gain - early.gain
    is_settling_at_constant = abs(late.gain) < 0.05 and early.gain > -0.5
    is_falling = progress > math.hypot(early.error, late.error)
    return is_falling and 3 * progress > -late.gain and not is_settling_at_constant


def sorted_data(evidence: Evidence, blamer: Blamer) -> Diagnosis | None:
    """Diagnose a fit whose batches have one class after another. Its loss looks good, but only for the latest class."""
    task = evidence.task
    fit = evidence.fit
    if not (task and fit and task.has_row_for_each_example) or (fit.steps_per_epoch or math.inf) < 10:
        return None
    in_epoch_order = sorted(evidence.scored, key=lambda each: (each.step - 1) % (fit.steps_per_epoch or math.inf))
    runs: list[float] = []  # the class of each stretch of batches
    pure_batches = 0
    for batch in in_epoch_order:
        classes = losses.classes_of(task.family, batch.targets)
        if classes is None:
            return None
        found, counts = np.unique(classes, return_counts=True)
        if len(classes) >= 8 and counts.max() >= 0.9 * len(classes):
            pure_batches += 1
            main_class = float(found[counts.argmax()])
            if runs[-1:] != [main_class]:
                runs.append(main_class)
    if len(runs) < 2 or len(set(runs)) < len(runs) or pure_batches < max(5, 0.8 * len(in_epoch_order)):
        return None
    text = (
        f"The examples come sorted by class: {pure_batches} of {len(in_epoch_order)} sampled batches held only one, "
        f"first class {runs[0]:.0f} and later class {runs[1]:.0f}. So the model learns to name the latest class, and "
        "forgets the others. Shuffle them: use shuffle=True, or for a dataset a buffer as large as the data."
    )
    return blamer.data("sorted data", text)
