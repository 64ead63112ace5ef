"""A symptom: the output, the loss and the labels contradict each other. One batch shows it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tf_dap.engine.api import Plan
from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.findings import Diagnosis, format_number
from tf_dap.features.learning.losses import Family
from tf_dap.features.learning.network import Network, PlannedCall
from tf_dap.features.learning.reducers import Floats
from tf_dap.features.learning.tasks import LossInputs, Task, setting_calls
from tf_dap.source_map.events import PartRole
from tf_dap.tf_internals import keras_parts

METRIC = "metric"
_KIND = "contradiction"
_RANGES = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1), "Relu": (0, math.inf), "Relu6": (0, 6)}
_LEAST_ROWS = 4  # from which a share of the rows means something
_SHARE_OUT_OF_REACH = 0.2  # of the labels. Noise puts fewer outside the range that the true values have.
_SHARE_OF_MULTI_LABEL = 0.2


class Contradictions(NamedTuple):
    """One task in one step."""

    plan: Plan
    network: Network | None
    task: Task
    answers: LossInputs
    blamer: Blamer

    def find(self) -> Iterator[Diagnosis]:
        """The most basic contradiction, and a metric that cannot apply."""
        checks = (self._constant_output, self._labels_outside_domain, self._output_outside_domain, self._out_of_reach)
        for check in checks:
            if diagnosis := check():
                yield diagnosis
                return
        yield from self._accuracy_of_regression()
        yield from self._exact_accuracy()

    # The output cannot vary

    def _constant_output(self) -> Diagnosis | None:
        task = self.task
        if task.width != 1:
            return None
        if task.activation == "Softmax":
            fix = _last_layer_for(self.answers.labels)
            return self._on_last_layer(
                f"{self._last_name()} ends with a softmax over one unit, which is always 1, so the model gives every "
                f"example the same answer. Use {fix}."
            )
        if task.family in (Family.CATEGORICAL, Family.SPARSE):
            return self._on_loss(
                f"{task.loss_name} compares several classes, but the model has one output, so the loss is always 0 and "
                "nothing is learnt. Use binary_crossentropy, or give the last layer one unit for each class."
            )
        return None

    # The loss is given values that it is not made for

    def _labels_outside_domain(self) -> Diagnosis | None:
        task = self.task
        labels = self.answers.labels
        if task.family is Family.BINARY and _share_outside(labels, 0, 1, margin=0.1):
            if not _are_whole(labels) or labels.max() - labels.min() > 100:
                fix = "Scale them to that range, or use mse with no last activation"
            elif np.unique(labels).size > 2:
                fix = "For several classes, use one softmax unit for each, with sparse_categorical_crossentropy"
            else:
                fix = "Code the two classes as 0 and 1"
            return self._on_loss(
                f"{task.loss_name} needs labels from 0 to 1, but in one batch they go from {_range_of(labels)}. The "
                f"loss then means nothing, and can fall below 0. {fix}."
            )
        if task.family is Family.CATEGORICAL and task.label_width == 1:
            return self._on_loss(
                f"{task.loss_name} needs a one-hot row for each label, but these are single numbers from "
                f"{_range_of(labels)}. Use sparse_categorical_crossentropy."
            )
        return None

    def _output_outside_domain(self) -> Diagnosis | None:
        task = self.task
        predictions = self.answers.predictions
        if task.family.is_regression or task.call.takes_logits:
            return None
        activation = "sigmoid" if task.family is Family.BINARY else "softmax"
        if _share_outside(predictions, 0, 1, margin=1e-3) > 0.02:
            gives = f"values from {_range_of(predictions)}"
        elif task.activation == "Relu":
            gives = "the output of a ReLU, which is often exactly 0"
        else:
            return None
        return self._on_last_layer(
            f"{task.loss_name} needs probabilities, but {self._last_name()} gives {gives}. Those outside 0 to 1 are "
            f'clipped, and get no gradient. Give it activation="{activation}", or the loss from_logits=True.'
        )

    # The output cannot reach the labels

    def _out_of_reach(self) -> Diagnosis | None:
        task = self.task
        labels = self.answers.labels
        if task.activation not in _RANGES or task.family is Family.SPARSE or len(labels) < _LEAST_ROWS:
            return None
        are_class_numbers = task.label_width == 1 < task.width and _are_whole(labels) and labels.max() > 1
        if task.family.is_regression and task.activation == "Softmax" and are_class_numbers:
            return self._on_loss(
                f"The labels are class numbers from {_range_of(labels)}, but {task.loss_name} compares them with "
                "probabilities, which can never reach them. Use sparse_categorical_crossentropy."
            )
        activation = task.activation.lower()
        low, high = _RANGES[task.activation]
        margin = 0.1 * min(high - low, max(abs(labels).max(), 1e-30))
        if task.family.is_regression and _share_outside(labels, low, high, margin) >= _SHARE_OUT_OF_REACH:
            reach = f"is never below {low}" if high == math.inf else f"stays between {low} and {high}"
            return self._on_last_layer(
                f"The {activation} of {self._last_name()} {reach}, but a batch's labels go from {_range_of(labels)}, "
                "so the model can never give them. Take that activation out, or scale the labels."
            )
        has_several_classes = np.isin(labels, (0, 1)).all(1) & (labels.sum(1) > 1)
        if task.activation == "Softmax" and has_several_classes.mean() >= _SHARE_OF_MULTI_LABEL:
            return self._on_last_layer(
                f"The softmax of {self._last_name()} adds up to 1, but an example has up to "
                f'{format_number(labels.sum(1).max())} labels at once. Use activation="sigmoid" with '
                "binary_crossentropy."
            )
        return None

    # A metric cannot apply

    def _accuracy_of_regression(self) -> Iterator[Diagnosis]:
        labels = self.answers.labels
        is_classification = self.task.activation == "Softmax" or np.isin(labels, (0, 1)).all()
        if not self.task.family.is_regression or is_classification or len(labels) < _LEAST_ROWS:
            return
        for _, metrics in setting_calls(self.plan, PartRole.METRIC):
            if {"accuracy", "acc", "binary_accuracy"} & set(metrics.names):  # of several outputs, each has a prefix
                text = (
                    f"Accuracy counts answers that are exactly right, but these labels are quantities from "
                    f"{_range_of(labels)}. So it says nothing about how well the model does, and a callback that "
                    'watches it is misled. Use metrics=["mae"], or for classes a softmax with a cross-entropy.'
                )
                yield self.blamer.compile(METRIC, text, metrics.part())

    def _exact_accuracy(self) -> Iterator[Diagnosis]:
        """`keras.metrics.Accuracy()` is not what the name "accuracy" gives, which picks a kind that suits the loss."""
        if self.task.family.is_regression or self.task.activation not in ("Sigmoid", "Softmax"):
            return
        for _, metrics in setting_calls(self.plan, PartRole.METRIC):
            model = metrics.part()
            if any(keras_parts.has_base(each, "Accuracy") for each in keras_parts.metrics_given_to(model)):
                text = (
                    "keras.metrics.Accuracy counts predictions that equal their labels exactly, which probabilities "
                    'hardly ever do, so it stays near 0. Use metrics=["accuracy"], which picks the likeliest class.'
                )
                yield self.blamer.compile(METRIC, text, model)

    # Lines

    def _last_layer(self) -> PlannedCall | None:
        """The layer that gives the predictions."""
        producer = self.plan.definition.producers[self.task.predictions]
        if not (self.network and producer):
            return None
        earlier = [call for call in self.network.leaves if call.positions.start <= self.plan.index[producer]]
        return earlier[-1] if earlier else None

    def _last_name(self) -> str:
        last = self._last_layer()
        return f"the last layer, {last.name}," if last else "the model"

    def _on_last_layer(self, text: str) -> Diagnosis:
        sentence = text[0].upper() + text[1:] if text.startswith("the ") else text
        return self.blamer.layer(_KIND, sentence, self._last_layer())

    def _on_loss(self, text: str) -> Diagnosis:
        model = self.network.model.layer if self.network else None
        return self.blamer.loss(_KIND, text, self.task.call.part(), model)


def _last_layer_for(labels: Floats) -> str:
    if np.isin(labels, (0, 1)).all():
        return 'activation="sigmoid" with binary_crossentropy'
    if _are_whole(labels) and labels.min() >= 0 and labels.max() < 100:
        return "one unit for each class with sparse_categorical_crossentropy, or no activation to predict a quantity"
    return "no activation to predict a quantity"


def _share_outside(values: Floats, low: float, high: float, margin: float) -> float:
    return float(((values < low - margin) | (values > high + margin)).mean())


def _are_whole(values: Floats) -> bool:
    return bool((values == values.round()).all())


def _range_of(values: Floats) -> str:
    return f"{format_number(values.min())} to {format_number(values.max())}"
