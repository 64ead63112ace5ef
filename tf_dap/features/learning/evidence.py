"""What the sampled steps of one model have shown. The symptoms and the causes are read from it."""

from __future__ import annotations

import collections
import statistics
import weakref
from typing import Any, NamedTuple

import numpy as np

from tf_dap.features.learning import losses
from tf_dap.features.learning.keras_loop import Fit
from tf_dap.features.learning.network import Network
from tf_dap.features.learning.reducers import ON_HOST, Floats
from tf_dap.features.learning.step import TrainingStep
from tf_dap.features.learning.tasks import Batch, Task, setting_calls
from tf_dap.source_map.events import PartRole
from tf_dap.tf_internals import keras_settings
from tf_dap.tf_internals.variables import Description

_MOST_BATCHES = 32
_EARLY_STEPS = 6
_HARDLY_MOVED = 0.03


class ScoredBatch(NamedTuple):
    """The rows of one sampled step, with the model's loss on each."""

    step: int  # within its fit, or else since the start
    targets: Floats
    weights: Floats
    losses: Floats
    prediction_size: float  # the largest prediction
    features: Floats | None  # if there is a row for each row of targets


class Evidence:
    """It holds some rows of up to 32 steps, and no layer or tensor."""

    def __init__(self) -> None:
        self.network: Network | None = None
        self.task: Task | None = None
        """The one built-in loss that the model is trained on. A GAN has none."""
        self.fit: Fit | None = None
        self.fit_count = 0
        self.scored: list[ScoredBatch] = []
        """Of the latest fit, or of a loop of the user's."""
        self.inputs: collections.deque[Floats] = collections.deque(maxlen=_MOST_BATCHES)
        self.features: collections.deque[Floats] = collections.deque(maxlen=_MOST_BATCHES)
        self.first_weights: dict[Description, Floats] = {}
        """Excerpts of the matrices at the first sample."""
        self.latest_weights: dict[Description, Floats] = {}
        self.has_first_step = False
        self.moved = 0.0
        """How far the matrix that has moved most is from the first sample, as a share of its norm."""
        self.early_update = 0.0
        """The typical change of a matrix in one of the first steps, as a share of its norm."""
        self.early_rate: float | None = None
        """The learning rate of that step."""
        self.rates: list[float] = []
        self._optimizer: weakref.ref[Any] | None = None

    @property
    def optimizer(self) -> Any:
        return self._optimizer() if self._optimizer else None

    @property
    def is_warming_up(self) -> bool:
        """Whether the learning rate has lately risen to its highest so far, or a callback may yet raise it."""
        if self.fit and self.fit.may_yet_raise_rate and self.moved < _HARDLY_MOVED:
            return True
        recent = self.rates[-12:]
        return bool(recent) and recent[-1] == max(self.rates) > recent[0]

    def add(self, step: TrainingStep, number: int, network: Network | None, batch: Batch, fit: Fit | None) -> None:
        self.network = network
        self._add_rate(step)
        self._add_weights(step, number)
        if batch.inputs is not None:
            self.inputs.append(batch.inputs.astype(np.float32))
        if batch.features is not None:
            self.features.append(batch.features.astype(np.float32))
        if fit is not self.fit:
            self.fit = fit
            self.fit_count += 1
            self.scored = []
        if len(batch.answers) == 1 and len(step.passes) == 1:
            self._score(batch, fit.steps if fit else number)

    def _add_weights(self, step: TrainingStep, number: int) -> None:
        matrices = {variable: weight for variable, weight in step.weights.items() if weight.rank > 1}
        self.latest_weights = {variable: weight.excerpt for variable, weight in matrices.items()}
        if not self.first_weights:
            self.first_weights = self.latest_weights
            self.has_first_step = number == 1
        distances = []
        for variable, weight in matrices.items():
            first = self.first_weights.get(variable)
            if first is not None and first.shape == weight.excerpt.shape:
                distances.append(ON_HOST.norm(weight.excerpt - first) / (ON_HOST.norm(first) or 1.0))
        self.moved = max(distances, default=1.0)
        updates = [
            weight.update_norm / weight.norm for weight in matrices.values() if weight.update_norm and weight.norm
        ]
        if updates and number <= _EARLY_STEPS and statistics.median(updates) > self.early_update:
            self.early_update = statistics.median(updates)
            self.early_rate = self.rates[-1] if self.rates else None

    def _add_rate(self, step: TrainingStep) -> None:
        for _, call in setting_calls(step.place.plan, PartRole.OPTIMIZER):
            self._optimizer = call.part
            break
        compiled = getattr(self.network.model.layer, "optimizer", None) if self.network else None
        if self.optimizer is None and compiled is not None:  # its update is inside a branch, as with loss scaling
            self._optimizer = weakref.ref(compiled)
        rate = keras_settings.learning_rate_of(self.optimizer)
        if rate is not None:
            self.rates.append(rate)

    def _score(self, batch: Batch, step: int) -> None:
        [(task, answers)] = batch.answers
        self.task = task
        if answers.weights is None:
            return
        predictions = answers.predictions
        if task.call.takes_logits and task.activation not in ("Softmax", "Sigmoid"):
            predictions = losses.as_probabilities(task.family, predictions)
        targets = answers.targets(task)
        features = self.features[-1] if batch.features is not None and task.has_row_for_each_example else None
        if features is not None and len(features) != len(targets):
            features = None
        row_losses = losses.of_rows(task.family, targets, predictions)
        self.scored.append(
            ScoredBatch(step, targets, answers.weights, row_losses, float(abs(predictions).max()), features)
        )
        if len(self.scored) > _MOST_BATCHES:
            del self.scored[1 : _MOST_BATCHES // 2 : 2]  # thin out the older half
