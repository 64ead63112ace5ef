"""The built-in losses in NumPy, so that a model's predictions can be compared with the best constant answer.

Labels and predictions are tables with a row for each prediction. Sparse labels have one column.
"""

from __future__ import annotations

import enum

import numpy as np

from tf_dap.features.learning.reducers import Floats

_LEAST_PROBABILITY = 1e-7  # as in Keras


class Family(enum.Enum):
    """Losses that have the same best answer, and take the same labels."""

    BINARY = enum.auto()
    CATEGORICAL = enum.auto()
    SPARSE = enum.auto()
    SQUARED = enum.auto()
    ABSOLUTE = enum.auto()

    @property
    def is_regression(self) -> bool:
        return self in (Family.SQUARED, Family.ABSOLUTE)


FAMILIES = {
    "binary_crossentropy": Family.BINARY,
    "categorical_crossentropy": Family.CATEGORICAL,
    "sparse_categorical_crossentropy": Family.SPARSE,
    "mean_squared_error": Family.SQUARED,
    "mean_absolute_error": Family.ABSOLUTE,
    "huber": Family.ABSOLUTE,
    "log_cosh": Family.ABSOLUTE,
}


def as_probabilities(family: Family, logits: Floats) -> Floats:
    if family is Family.BINARY:
        return np.asarray(1 / (1 + np.exp(-logits)))
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def as_targets(family: Family, labels: Floats, width: int) -> Floats:
    """The labels in the form of a perfect prediction: sparse ones become one-hot rows."""
    if family is Family.SPARSE:
        return np.asarray(labels == np.arange(width), np.float64)
    return labels


def of_rows(family: Family, targets: Floats, predictions: Floats) -> Floats:
    """The loss of each row."""
    if family is Family.SQUARED:
        return np.asarray(((targets - predictions) ** 2).mean(1))
    if family is Family.ABSOLUTE:
        return np.asarray(abs(targets - predictions).mean(1))
    if family is Family.BINARY:
        return np.asarray(-(targets * _log(predictions) + (1 - targets) * _log(1 - predictions)).mean(1))
    totals = np.maximum(predictions.sum(1, keepdims=True), _LEAST_PROBABILITY)
    return np.asarray(-(targets * _log(predictions / totals)).sum(1))


def best_constant(family: Family, targets: Floats, weights: Floats) -> Floats:
    """The one row that predicts these targets best. A class that they lack still gets a little probability."""
    if family is Family.ABSOLUTE:
        return np.asarray(np.median(targets, 0, keepdims=True))
    mean = np.average(targets, 0, weights, keepdims=True)
    if family is Family.SQUARED:
        return np.asarray(mean)
    classes = 2 if family is Family.BINARY else targets.shape[1]
    return np.asarray((mean * len(targets) + 0.5) / (len(targets) + 0.5 * classes))


def classes_of(family: Family, targets: Floats) -> Floats | None:
    """The class of each row, or None unless each row has exactly one."""
    if family.is_regression or not np.isin(targets, (0, 1)).all():
        return None
    if targets.shape[1] == 1:
        return targets[:, 0]
    return targets.argmax(1).astype(np.float64) if (targets.sum(1) == 1).all() else None


def _log(probabilities: Floats) -> Floats:
    return np.log(np.clip(probabilities, _LEAST_PROBABILITY, 1))
