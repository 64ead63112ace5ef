"""Why a model does not learn. A cause counts only once a symptom has shown: large inputs alone are no mistake."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.evidence import Evidence
from tf_dap.features.learning.findings import Diagnosis, format_number, listed
from tf_dap.features.learning.label_signal import Signal
from tf_dap.features.learning.network import PlannedCall
from tf_dap.features.learning.reducers import Floats
from tf_dap.tf_internals import graphs, keras_parts, variables

_LARGE = 30  # for inputs and for targets, which Keras' initial weights expect to be about 1
_LEAST_SPREAD = 0.01  # between examples
_HIGH_DROPOUT = 0.8
_LARGE_UPDATE = 0.3  # as a share of a matrix's norm, in one step
_LEAST_KERNEL_SCALE = 1e-2  # by which an initial kernel scales its input
_SMALL_KERNEL_SCALE = 0.3
_MOST_KERNEL_SCALE = 6


class Explanation(NamedTuple):
    """A diagnosis whose text has the numbers and one thing to try, but not yet the symptom."""

    diagnosis: Diagnosis
    is_strong: bool = True
    """Whether more training would not get over it."""
    allows_small_gain: bool = False
    """Whether the model can still do a little better than a constant, as it can through heavy dropout."""
    may_be_on_purpose: bool = False
    """As a tiny learning rate is in fine-tuning. It takes a longer run to count."""

    def explaining(self, symptom: str) -> Diagnosis:
        return self.diagnosis._replace(text=f"{self.diagnosis.text}\n{symptom}")


class _Kernel(NamedTuple):
    """Excerpts of a layer's matrix, at the first step and at the latest sample."""

    call: PlannedCall
    first: Floats
    latest: Floats
    is_last: bool

    @property
    def starts_equal(self) -> bool:
        return self.first.size > 1 and self.first.min() == self.first.max()

    @property
    def usual_size(self) -> float:
        """Of weights that keep the scale of the layer's input."""
        return 1 / math.sqrt(math.prod(self.call.kernel.shape[:-1]))

    @property
    def scale(self) -> float:
        return _size_of(self.first) / self.usual_size

    def facts(self) -> str:
        subject = f"weights of the layer {self.call.name} start at"
        if self.starts_equal:
            return f"All the {subject} {format_number(self.first[0])}, so its units can never differ."
        size = format_number(_size_of(self.first))
        return f"The {subject} about {size}, where {self.usual_size:.1g} would suit its inputs."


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
            self._weight_penalty,
            self._low_rate,
            lambda: self.no_non_linearity(signal),
            lambda: self._unrelated_labels(signal),
        )

    # The data

    def _features(self) -> Floats | None:
        """The sampled rows that the first kernel was given. An embedding's are indices, which have no scale."""
        tables = self._evidence.features
        if not (tables and self._network) or self._network.begins_with("Embedding"):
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
            facts = f"Inputs reach {format_number(largest[column])} in column {column}, and the others stay under "
            facts += f"{math.floor(others.max()) + 1:,}, so that column drowns them."
        else:
            where = f" in column {column}" if self.has_table_of_inputs() and others.size else ""
            facts = (
                f"Inputs reach {format_number(largest[column])}{where}, but a network learns best from about -1 to 1."
            )
        are_pixels = features.min() >= 0 and 200 < largest[column] <= 255
        fix = "Divide the pixels by 255" if are_pixels else "Subtract each column's mean and divide by its spread"
        if self._unscaled_targets():
            fix += ", and scale the targets too"
        return Explanation(self._blamer.calling_line("unscaled inputs", f"{facts} {fix}."))

    def _inputs_that_hardly_differ(self) -> Explanation | None:
        features = self._features()
        if features is None or len(features) < 8 or not self._network:
            return None
        spread = features.std(0).max()
        if spread >= _LEAST_SPREAD:
            return None
        first = self._network.weighted[0]
        text = (
            f"When the examples reach the layer {first.name}, they differ from each other by only about "
            f"{format_number(spread)}, where 1 is usual. They may have been scaled twice. "
        )
        rescalers = [call.name for call in self._leaves_before(first) if call.is_a("Rescaling")]
        if rescalers:
            text += f"The layer {listed(rescalers)} already scales them, so give the model the values as they came."
        else:
            text += "Scale them only once."
        return Explanation(self._blamer.calling_line("scaled twice", text))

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
            f"The targets are about {format_number(size)}, but the model's outputs began near "
            f"{format_number(first_outputs)}, which is too far for it to go. Subtract the targets' mean and divide by "
            "their spread."
        )
        is_far_off = evidence.scored[-1].prediction_size < size / 10 or evidence.early_update > _LARGE_UPDATE
        return Explanation(self._blamer.calling_line("unscaled targets", text), is_strong=is_far_off)

    def _unrelated_labels(self, signal: Signal | None) -> Explanation | None:
        if not (signal and signal.is_absent and self.has_table_of_inputs()):
            return None
        text = (
            f"The labels do not seem to go with their inputs: in {signal.row_count} examples, tf-dap found no link "
            "between the two. Check that both were shuffled, sorted and cut in the same way."
        )
        fit = self._evidence.fit
        may_know_by_heart = bool(fit and fit.steps_per_epoch and fit.steps >= 3 * fit.steps_per_epoch)
        diagnosis = self._blamer.calling_line("unrelated labels", text)
        return Explanation(diagnosis, is_strong=False, allows_small_gain=may_know_by_heart)

    def has_table_of_inputs(self) -> bool:
        """Whether an example is one row of a few numbers, in which simple methods find most of what there is."""
        features = self._features()
        if features is None or not self._network:
            return False
        return features.shape[1] <= 64 and self._network.begins_with("Dense")

    # The optimizer

    def _high_rate(self) -> Explanation | None:
        evidence = self._evidence
        if evidence.early_update < _LARGE_UPDATE or not evidence.early_rate:
            return None
        rate = evidence.early_rate
        text = (
            f"The learning rate of {rate:.3g} is too high: an early step changed the weights by "
            f"{evidence.early_update:,.0%} of their size, where under 1% is usual. "
            f"Try {min(self._usual_rate(), rate / 10):.1g}."
        )
        return Explanation(self._blamer.optimizer("high rate", text, evidence.optimizer), allows_small_gain=True)

    def _low_rate(self) -> Explanation | None:
        evidence = self._evidence
        rate = max(evidence.rates, default=math.inf)
        if evidence.moved > 0.1 or rate >= self._usual_rate():
            return None
        text = (
            f"The learning rate of {rate:.3g} is too low: the weights have moved by only {100 * evidence.moved:.2g}% "
            f"of their size so far. Try {self._usual_rate():g} or more."
        )
        diagnosis = self._blamer.optimizer("low rate", text, evidence.optimizer)
        return Explanation(diagnosis, is_strong=evidence.moved < 3e-3, may_be_on_purpose=rate <= 1e-4)

    def _usual_rate(self) -> float:
        """Keras' default for SGD and for the optimizers that adapt their steps. Adadelta is made for a rate of 1."""
        if keras_parts.has_base(self._evidence.optimizer, "Adadelta"):
            return 1.0
        return 0.01 if keras_parts.has_base(self._evidence.optimizer, "SGD") else 0.001

    # The layers

    def _kernels(self) -> list[_Kernel]:
        """The kernels that are trained. An embedding's rows are looked up, so their size follows other rules."""
        evidence = self._evidence
        if not (self._network and evidence.has_first_step):
            return []
        kernels = []
        for call in self._network.weighted:
            variable = graphs.tf_variable(call.kernel)
            description = None if variable is None else variables.description_of(variable)
            if description and description in evidence.first_weights and not call.is_a("Embedding"):
                first = evidence.first_weights[description]
                is_last = call is self._network.weighted[-1]
                kernels.append(_Kernel(call, first, evidence.latest_weights.get(description, first), is_last))
        return kernels

    def _initializer(self) -> Explanation | None:
        """The last kernel may start at zero. Hidden ones that are too small shrink the signal together."""
        kernels = self._kernels()
        hidden = [kernel for kernel in kernels if not kernel.is_last]
        blamed = [kernel for kernel in hidden if kernel.starts_equal]
        blamed += [kernel for kernel in kernels if kernel.scale > _MOST_KERNEL_SCALE]
        small = [kernel for kernel in hidden if kernel.scale < _SMALL_KERNEL_SCALE]
        if math.prod(kernel.scale for kernel in small) < _LEAST_KERNEL_SCALE:
            blamed += small
        if not blamed:
            return None
        text = f"{blamed[0].facts()} Leave kernel_initializer out, so that Keras chooses suitable random weights."
        return Explanation(self._blamer.layer("initializer", text, blamed[0].call))

    def _weight_penalty(self) -> Explanation | None:
        for kernel in self._kernels():
            is_penalized = getattr(kernel.call.layer, "kernel_regularizer", None) is not None
            if is_penalized and _size_of(kernel.latest) < _size_of(kernel.first) / 10:
                text = (
                    f"The regularizer of the layer {kernel.call.name} is too strong: it has shrunk the weights from "
                    f"about {format_number(_size_of(kernel.first))} to {format_number(_size_of(kernel.latest))}. "
                    "Try a factor of 0.0001."
                )
                return Explanation(self._blamer.layer("penalty", text, kernel.call), allows_small_gain=True)
        return None

    def _dropout(self) -> Explanation | None:
        leaves = self._network.leaves if self._network else []
        dropouts = [call for call in leaves if call.is_a("Dropout", "GaussianDropout", "AlphaDropout")]
        heavy = [call for call in dropouts if isinstance(call.layer.rate, float) and call.layer.rate >= _HIGH_DROPOUT]
        if not heavy:
            return None
        rate = heavy[0].layer.rate
        text = (
            f"This Dropout layer drops {rate:.0%} of its inputs, which leaves too little to learn from. Its rate is "
            f"the share to drop, not the share to keep. Try {1 - rate:.2g}"
        )
        text += f", in each of the {len(heavy)} such layers." if heavy[1:] else "."
        return Explanation(self._blamer.layer("dropout", text, heavy[0]), allows_small_gain=True)

    def no_non_linearity(self, signal: Signal | None) -> Explanation | None:
        """Labels that simple methods cannot predict either are more likely to be the cause."""
        network = self._network
        if not (network and network.is_linear):
            return None
        if signal and (signal.is_mostly_linear or (signal.is_absent and self.has_table_of_inputs())):
            return None
        hidden = network.weighted[:-1]
        if hidden:
            facts = (
                f"No activation follows {listed([call.name for call in hidden])}, so the model is linear, however many "
            )
            text = facts + 'layers it has, and can only draw straight lines. Give each hidden layer activation="relu".'
        elif signal and signal.has_curved_link:
            text = (
                "The model is linear, but the labels depend on the inputs in a way that no straight line fits. "
                'Put a Dense layer with activation="relu" before this one.'
            )
        else:
            return None
        is_sure = bool(signal and signal.has_curved_link)
        diagnosis = self._blamer.layer("linear", text, network.weighted[0])
        return Explanation(diagnosis, is_strong=False, allows_small_gain=is_sure)


def _first(*candidates: Callable[[], Explanation | None]) -> Explanation | None:
    return next(filter(None, (candidate() for candidate in candidates)), None)


def _size_of(weights: Floats) -> float:
    return math.sqrt((weights**2).mean())
