"""A symptom: evaluation is not like training. The first batch of an `evaluate` or a `predict` shows it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from tf_dap.engine.api import Place, Plan
from tf_dap.features.learning import losses, tasks
from tf_dap.features.learning.evidence import Evidence
from tf_dap.features.learning.findings import Diagnosis, format_number
from tf_dap.features.learning.network import Network, end_of_effects_before
from tf_dap.features.learning.reducers import Floats
from tf_dap.features.learning.tasks import Batch
from tf_dap.graph.functions import Function
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.stops.observer import CallObserver

_OTHER_SCALE = 20  # times larger or smaller
_LEAST_VALUES = 64  # fewer may be a guess far outside the data, on purpose
RESHUFFLED = Diagnosis(
    "reshuffled",
    "This data is shuffled anew in each pass, so the predictions come in another order than the labels that a second "
    "pass gives, and comparing them looks like guessing. Predict on data with no shuffle.",
    op=None,
)


class FirstBatchWatcher:
    """The `Watcher` of the first call of an `evaluate` or a `predict`."""

    def __init__(self, trained: Evidence, model_number: int, observer: CallObserver, name_of_data: str) -> None:
        self._trained = trained
        self._model_number = model_number
        self._observer = observer
        self._name_of_data = name_of_data
        self._is_done = False

    def positions(self, place: Place) -> list[int]:
        network = Network.of(place.plan, place.plan.end)
        trained = self._trained.network
        if self._is_done or not (network and trained) or network.model.layer is not trained.model.layer:
            return []
        return [max(place.position, _end_of_needed_effects(place.plan))]

    def enters(self, op: Place) -> bool:
        has_layers_here = Network.of(op.plan, op.plan.end)
        return not (self._is_done or has_layers_here) and any(map(calls_layers, op.plan.enterable(op.node)))

    def pause(self, place: Place) -> None:
        self._is_done = True
        found: list[Diagnosis] = []
        with self._observer.contained("comparing a batch with the training data"), np.errstate(all="ignore"):
            try:
                batch = tasks.fetch(place, Network.of(place.plan, place.plan.end), tasks.tasks_of(place.plan))
            except NotAvailable:
                return
            found += _differences(self._trained, batch, self._name_of_data)
        for diagnosis in found[:1]:
            self._observer.report(diagnosis._replace(model=self._model_number).as_finding())


def calls_layers(function: Function) -> bool:
    return any(member.source_map.layer_calls for member in function.family)


def _end_of_needed_effects(plan: Plan) -> int:
    """The first position from which a dry run can compute the batch, which may have to be read from an iterator."""
    slots = tasks.slots_of(Network.of(plan, plan.end), tasks.tasks_of(plan))
    producers = [node for node in map(plan.definition.producers.__getitem__, slots) if node]
    return end_of_effects_before(plan, producers)


def _differences(trained: Evidence, batch: Batch, name_of_data: str) -> Iterator[Diagnosis]:
    if trained.network and trained.network.begins_with("Embedding"):
        yield from _unknown_words(trained.features, batch.features, name_of_data)
    else:
        yield from _other_scale(trained.inputs, batch.inputs, name_of_data)
    yield from _missing_class(trained, batch, name_of_data)


def _other_scale(trained: Sequence[Floats], inputs: Floats | None, name_of_data: str) -> Iterator[Diagnosis]:
    if inputs is None or inputs.size < _LEAST_VALUES or len(trained) < 3 or not inputs.any():
        return
    sizes = [abs(table).max() for table in trained]
    typical = np.median(abs(inputs).max(1))  # of an example, so that one outlier does not count
    if typical > _OTHER_SCALE * max(sizes) or _OTHER_SCALE * abs(inputs).max() < _least_typical_size(trained):
        low = min(table.min() for table in trained)
        high = max(table.max() for table in trained)
        text = (
            f"The model was trained on inputs from {format_number(low)} to {format_number(high)}, but the "
            f"{name_of_data} inputs go from {format_number(inputs.min())} to {format_number(inputs.max())}, so its "
            "answers mean little. Scale both in the same way."
        )
        yield Diagnosis("another scale", text, op=None)


def _least_typical_size(trained: Sequence[Floats]) -> float:
    """The size that nine in ten training examples reach. A sorted test set may begin with the smallest."""
    return float(np.quantile(np.concatenate([abs(table).max(1) for table in trained]), 0.1))


def _unknown_words(trained: Sequence[Floats], indices: Floats | None, name_of_data: str) -> Iterator[Diagnosis]:
    """One of the first few indices stands for every word that the vocabulary lacks. 0 is padding in a sequence."""
    if indices is None or not trained:
        return
    least_word = 1 if indices.shape[1] > 1 else 0
    words = indices[indices >= least_word]
    trained_words = np.concatenate([table[table >= least_word] for table in trained])
    if min(words.size, trained_words.size) < _LEAST_VALUES or np.unique(trained_words).size < 20:
        return
    for unknown in range(least_word, least_word + 2):
        share = (words == unknown).mean()
        trained_share = (trained_words == unknown).mean()
        if share >= 0.5 and share > 5 * trained_share:
            text = (
                f"{share:.0%} of the words in the {name_of_data} inputs have the index {unknown}, against "
                f"{trained_share:.0%} in training. That index usually stands for a word outside the vocabulary, so the "
                "model can tell little from them. Prepare both texts in the same way, with one vocabulary."
            )
            yield Diagnosis("unknown words", text, op=None)


def _missing_class(trained: Evidence, batch: Batch, name_of_data: str) -> Iterator[Diagnosis]:
    """Only labels that `fit` was given as an array are known in full."""
    known = trained.fit.classes if trained.fit else None
    if not known or trained.fit_count > 1 or len(batch.answers) != 1:
        return
    [(task, answers)] = batch.answers
    classes = losses.classes_of(task.family, answers.targets(task))
    if classes is None or not task.has_row_for_each_example:
        return
    missing = classes[~np.isin(classes, list(known))]
    if missing.size >= max(2, 0.1 * classes.size):
        text = (
            f"Class {missing[0]:.0f} is in the {name_of_data} data, but in none of the training data, so the model "
            "cannot learn it. If the rows are sorted, shuffle them before you split: validation_split takes the last."
        )
        yield Diagnosis("missing class", text, op=None)
