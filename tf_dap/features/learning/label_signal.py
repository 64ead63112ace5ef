"""Tells whether the sampled inputs say anything about their labels, by fitting two simple models on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tf_dap.features.learning.evidence import ScoredBatch
from tf_dap.features.learning.reducers import Floats

_LEAST_ROWS = 200
_MOST_ROWS = 700
_PENALTIES = (0.1, 1.0, 10.0, 100.0)
_SHARPNESSES = (1, 20)  # of the Gaussian kernel. The second follows a spiral.
_MOST_OF_ONE_LABEL = 0.85
_CLEAR_LINK = 0.15
_NOISE = 0.015  # the share that chance can explain with so many rows


class Signal(NamedTuple):
    """The shares of the labels' variance that simple models explain, on rows that they were not fitted to."""

    linear: float
    curved: float
    row_count: int
    is_one_sided: bool  # nearly all the labels are the same, so the few others can hide a link

    @property
    def is_absent(self) -> bool:
        return max(self.linear, self.curved) < _NOISE and not self.is_one_sided

    @property
    def is_faint(self) -> bool:
        """Whether the labels are mostly noise or mostly the same, so that a model gains little on a constant."""
        return not (self.is_absent or self.has_linear_link or self.has_curved_link)

    @property
    def has_linear_link(self) -> bool:
        return self.linear >= _CLEAR_LINK

    @property
    def is_mostly_linear(self) -> bool:
        return self.has_linear_link and not self.is_mostly_curved

    @property
    def is_mostly_curved(self) -> bool:
        """Whether a straight line misses much that a curve explains."""
        return self.curved - self.linear >= 2 * _CLEAR_LINK

    @property
    def has_curved_link(self) -> bool:
        return self.curved >= _CLEAR_LINK


class SignalCache:
    """Measuring takes a good part of a second, so a run that goes on is measured again at twice its length."""

    def __init__(self) -> None:
        self._scored: Sequence[ScoredBatch] = ()
        self._step = 0
        self._signal: Signal | None = None

    def of(self, scored: Sequence[ScoredBatch], has_ended: bool) -> Signal | None:
        """`scored` is the one list of a run, which grows."""
        if has_ended or scored is not self._scored or scored[-1].step >= 2 * self._step:
            self._scored = scored
            self._step = scored[-1].step
            self._signal = _in_samples(scored)
        return self._signal


def _in_samples(scored: Sequence[ScoredBatch]) -> Signal | None:
    """None if there are too few rows to tell."""
    tables = [each.features for each in scored if each.features is not None]
    if len(tables) < len(scored) or len({table.shape[1] for table in tables}) != 1:
        return None
    features = np.concatenate(tables).astype(np.float64)
    targets = np.concatenate([each.targets for each in scored])
    _, distinct = np.unique(features, axis=0, return_index=True)  # a row that came in two epochs would predict itself
    distinct = np.sort(distinct)[-_MOST_ROWS:]
    if len(distinct) < _LEAST_ROWS or not np.isfinite(features).all():
        return None
    features = _standardized(features[distinct]) / np.sqrt(features.shape[1])
    _, label_counts = np.unique(targets[distinct], axis=0, return_counts=True)
    is_one_sided = bool(label_counts.max() > _MOST_OF_ONE_LABEL * len(distinct))
    targets = targets[distinct] - targets[distinct].mean(0)
    if not targets.any():
        return None
    products = features @ features.T
    squares = np.diag(products)
    distances = squares[:, None] + squares - 2 * products
    curved = max(_explained(np.exp(-sharpness * distances), targets) for sharpness in _SHARPNESSES)
    return Signal(_explained(products, targets), curved, len(distinct), is_one_sided)


def _standardized(table: Floats) -> Floats:
    spreads = table.std(0)
    return np.asarray((table - table.mean(0)) / np.where(spreads > 0, spreads, 1))


def _explained(kernel: Floats, targets: Floats) -> float:
    """The best R² of kernel ridge regression, with each row left out in turn."""
    values, vectors = np.linalg.eigh(kernel + 1)  # the 1 is for an intercept
    projected = vectors.T @ targets
    shares = []
    for penalty in _PENALTIES:
        inverse_values = 1 / (values + penalty)
        errors = vectors @ (inverse_values[:, None] * projected) / (vectors**2 @ inverse_values)[:, None]
        shares.append(1 - (errors**2).sum() / (targets**2).sum())
    return float(max(shares))
