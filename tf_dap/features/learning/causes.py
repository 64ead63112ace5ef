"""Why a model does not learn. A cause counts only once a symptom has shown: large inputs alone are no mistake."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.evidence import Evidence
from tf_dap.features.learning.findings import Diagnosis, listed, number
from tf_dap.features.learning.label_signal import Signal
from tf_dap.features.learning.network import PlannedCall
from tf_dap.features.learning.reducers import Floats
from tf_dap.tf_internals import graphs, variables

_LARGE = 30  # for inputs and for targets, which Keras' initial weights expect to be about 1
_LEAST_SPREAD = 0.01  # between examples
_HIGH_DROPOUT = 0.8
_LARGE_UPDATE = 0.3  # as a share of a matrix's norm, in one step
_LEAST_GAIN = 1e-2  # by which an initial kernel scales its input
_MOST_GAIN = 6


class Explanation(NamedTuple):
    """A diagnosis whose text has the numbers and one thing to try, but not yet the symptom."""

    diagnosis: Diagnosis
    is_strong: bool = True
    """Whether more training would not get over it."""

    def explaining(self, symptom: str) -> Diagnosis:
        return self.diagnosis._replace(text=f"{self.diagnosis.text}\n{symptom}")


class Causes:
    """Each method gives its cause if the evidence supports it."""

    def __init__(self, evidence: Evidence, blamer: Blamer) -> None:
        self._evidence = evidence
        self._blamer = blamer
        self._network = evidence.network

    def of_stuck_activation(self, was_stuck_at_start: bool) -> Explanation | None:
        if was_stuck_at_start:
            return _first(self._initializer, self._unscaled_inputs)
        return self.of_jumping_weights()

    def of_jumping_weights(self) -> Explanation | None:
        return _first(self._unscaled_inputs, self._unscaled_targets, self._initializer, self._high_rate)

    def of_resting_weights(self) -> Explanation | None:
        return _first(self._initializer, self._inputs_that_hardly_differ, self._low_rate)

    def of_constant_loss(self, signal: Signal | None) -> Explanation | None:
        return _first(
            self._dropout,  # first, since it scales up what it keeps
            self.of_jumping_weights,
            self._inputs_that_hardly_differ,
            self._low_rate,
            lambda: self._no_non_linearity(signal),
            lambda: self._unrelated_labels(signal),
        )

    # The data

    def _features(self) -> Floats | None:
        """The sampled rows that the first kernel was given. An embedding's are indices, which have no scale."""
        tables = self._evidence.features
        if not (tables and self._network) or "Embedding" in type(self._network.weighted[0].layer).__name__:
            return None
        return np.concatenate([table for table in tables if table.shape[1] == tables[-1].shape[1]])

    def _unscaled_inputs(self) -> Explanation | None:
        features = self._features()
        if features is None or abs(features).max() < _LARGE:
            return None
        largest = abs(features).max(0)
        column = int(largest.argmax())
        others = np.delete(largest, column)
        if others.size and largest[column] > 10 * others.max() and others.size < 100:
            facts = f"Inputs reach {number(largest[column])} in column {column}, and the others stay under "
            facts += f"{number(math.floor(others.max()) + 1)}, so that column drowns them."
        else:
            facts = f"Inputs reach {number(largest[column])}, but a new model expects them to be about 1."
        are_pixels = features.min() >= 0 and 200 < largest[column] <= 255
        fix = "Divide the pixels by 255" if are_pixels else "Subtract each column's mean and divide by its spread"
        return Explanation(self._blamer.data("unscaled inputs", f"{facts} {fix}."))

    def _inputs_that_hardly_differ(self) -> Explanation | None:
        features = self._features()
        if features is None or len(features) < 8 or not self._network:
            return None
        spread = features.std(0).max()
        if spread >= _LEAST_SPREAD:
            return None
        first = self._network.weighted[0]
        text = (
            f"The examples hardly differ when they reach {first.name}: by about {number(spread)}, where 1 is usual. "
            "They may have been scaled twice, such as by / 255 and by a Rescaling layer. Scale them only once."
        )
        rescalers = [call.name for call in self._leaves_before(first) if type(call.layer).__name__ == "Rescaling"]
        if rescalers and self._evidence.inputs:
            size = number(abs(self._evidence.inputs[-1]).max())
            text += f" The model is given values up to {size}, and then rescales them itself, in {listed(rescalers)}."
        return Explanation(self._blamer.data("scaled twice", text))

    def _leaves_before(self, call: PlannedCall) -> list[PlannedCall]:
        leaves = self._network.leaves if self._network else []
        return [leaf for leaf in leaves if leaf.positions.start < call.positions.start]

    def _unscaled_targets(self) -> Explanation | None:
        evidence = self._evidence
        if not (evidence.task and evidence.task.family.is_regression and evidence.scored):
            return None
        targets = np.concatenate([each.targets for each in evidence.scored])
        size = abs(targets).mean()
        first_outputs = evidence.scored[0].prediction_size
        if size < _LARGE or size < 10 * first_outputs:
            return None
        text = (
            f"The targets are about {number(size)}, but the model's outputs began under {number(first_outputs)}, "
            "which is too far for it to go. Subtract the targets' mean and divide by their spread."
        )
        is_far_off = evidence.scored[-1].prediction_size < size / 10 or evidence.early_update > _LARGE_UPDATE
        return Explanation(self._blamer.data("unscaled targets", text), is_strong=is_far_off)

    def _unrelated_labels(self, signal: Signal | None) -> Explanation | None:
        if not (signal and signal.is_absent and self.has_table_of_inputs()):
            return None
        text = (
            f"The labels do not seem to go with their inputs: in {signal.row_count} examples, two simple methods found "
            "no link between them either. Check that both were shuffled, sorted and cut in the same way."
        )
        return Explanation(self._blamer.data("unrelated labels", text), is_strong=False)

    def has_table_of_inputs(self) -> bool:
        """Whether an example is one row of a few numbers, in which simple methods find most of what there is."""
        features = self._features()
        if features is None or not self._network:
            return False
        return features.shape[1] <= 64 and type(self._network.weighted[0].layer).__name__ == "Dense"

    # The optimizer

    def _high_rate(self) -> Explanation | None:
        evidence = self._evidence
        if evidence.early_update < _LARGE_UPDATE or not evidence.rates:
            return None
        rate = max(evidence.rates)
        suggested = _power_of_ten(rate * 0.01 / min(evidence.early_update, 10))
        text = (
            f"The learning rate of {rate:.3g} is too high: one step changed the weights by {evidence.early_update:.0%} "
            f"of their size, where under 1% is usual. Try {suggested:g}."
        )
        return Explanation(self._blamer.optimizer("high rate", text, evidence.optimizer))

    def _low_rate(self) -> Explanation | None:
        evidence = self._evidence
        if evidence.moved > 0.03 or not evidence.rates or max(evidence.rates) >= 1e-3:
            return None
        text = (
            f"The learning rate of {evidence.rates[-1]:.3g} is too low: the weights have moved by only "
            f"{100 * evidence.moved:.2g}% of their size so far. Try 0.001 with Adam, or 0.01 with SGD."
        )
        return Explanation(
            self._blamer.optimizer("low rate", text, evidence.optimizer), is_strong=evidence.moved < 3e-3
        )

    # The layers

    def _initializer(self) -> Explanation | None:
        """The last kernel may start at zero, and so may one in a residual branch, which then moves."""
        if not (self._network and self._evidence.has_first_step):
            return None
        for call in self._network.weighted:
            is_last = call is self._network.weighted[-1]
            if facts := self._facts_of_first_kernel(call, is_last):
                text = f"{facts} Leave kernel_initializer out, so that Keras chooses small random weights."
                return Explanation(self._blamer.layer("initializer", text, call))
        return None

    def _facts_of_first_kernel(self, call: PlannedCall, is_last: bool) -> str | None:
        kernel = call.kernel
        variable = graphs.tf_variable(kernel)
        description = variables.description_of(variable) if variable is not None else None
        first = self._evidence.first_weights.get(description) if description else None
        if first is None or first.size < 2 or "Embedding" in type(call.layer).__name__:
            return None
        if not is_last and first.min() == first.max():
            return f"All the weights of {call.name} start at {number(first[0])}, so its units can never differ."
        size = math.sqrt((first**2).mean())
        usual = 1 / math.sqrt(math.prod(kernel.shape[:-1]))
        if size > _MOST_GAIN * usual or (size < _LEAST_GAIN * usual and not is_last):
            return f"The weights of {call.name} start at about {number(size)}, where {usual:.1g} would suit its inputs."
        return None

    def _dropout(self) -> Explanation | None:
        leaves = self._network.leaves if self._network else []
        for call in leaves:
            rate = getattr(call.layer, "rate", None)
            if "Dropout" in type(call.layer).__name__ and isinstance(rate, float) and rate >= _HIGH_DROPOUT:
                text = (
                    f"{call.name} drops {rate:.0%} of its inputs, which leaves too little to learn from. Its rate is "
                    f"the share to drop, not the share to keep. Try {1 - rate:.2g}."
                )
                return Explanation(self._blamer.layer("dropout", text, call))
        return None

    def _no_non_linearity(self, signal: Signal | None) -> Explanation | None:
        """Labels that simple methods cannot predict either are more likely to be the cause."""
        network = self._network
        if not (network and network.is_linear):
            return None
        if signal and (signal.linear > 0.15 or (signal.is_absent and self.has_table_of_inputs())):
            return None
        hidden = network.weighted[:-1]
        if hidden:
            facts = (
                f"No activation follows {listed([call.name for call in hidden])}, so the model is linear, however many "
            )
            text = facts + 'layers it has, and can only draw straight lines. Give each hidden layer activation="relu".'
        elif signal and signal.curved > 0.15:
            text = (
                "The model is linear, but the labels depend on the inputs in a way that no straight line fits. "
                'Put a Dense layer with activation="relu" before this one.'
            )
        else:
            return None
        return Explanation(self._blamer.layer("linear", text, network.weighted[0]), is_strong=False)


def _first(*candidates: Callable[[], Explanation | None]) -> Explanation | None:
    return next(filter(None, (candidate() for candidate in candidates)), None)


def _power_of_ten(value: float) -> float:
    return float(10.0 ** math.floor(math.log10(value)))
