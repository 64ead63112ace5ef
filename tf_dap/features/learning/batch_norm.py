"""Finds a BatchNormalization that was frozen while the model learnt, and that now uses each batch's statistics."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_dap.features.learning import passes, summaries
from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.findings import Diagnosis, format_number
from tf_dap.features.learning.measuring import Query, VariableAt, measure
from tf_dap.features.learning.network import Network, PlannedCall
from tf_dap.features.learning.step import TrainingStep
from tf_dap.graph.definition import Slot
from tf_dap.tf_internals import graphs, variables

_FAR = 0.75  # in stored standard deviations


class FrozenBatchNorms:
    """The layers of the process that have been part of a training step in inference mode."""

    def __init__(self) -> None:
        self._frozen: weakref.WeakSet[Any] = weakref.WeakSet()

    def examine(self, step: TrainingStep, network: Network, blamer: Blamer) -> Iterator[Diagnosis]:
        """For the first sample of a step function. Of the layers that have changed mode, the farthest off is blamed."""
        arguments = passes.arguments_by_variable(step.place)
        thawed: dict[PlannedCall, tuple[Slot, Slot]] = {}
        for call in network.leaves:
            layer = call.layer
            if not call.is_a("BatchNormalization"):
                continue
            stored = [graphs.tf_variable(each) for each in (layer.moving_mean, layer.moving_variance)]
            descriptions = [variables.description_of(each) for each in stored if each is not None]
            slots = [arguments[each] for each in descriptions if each and each in arguments]
            if len(slots) < 2:
                continue
            if slots[0] not in step.place.plan.writes:
                self._frozen.add(layer)
            elif layer in self._frozen and layer.momentum < 1:
                self._frozen.discard(layer)
                thawed[call] = (slots[0], slots[1])
        distances = _distances(step, thawed)
        farthest = max(distances, key=distances.__getitem__, default=None)
        if farthest and distances[farthest] > _FAR:
            text = (
                f"The BatchNormalization {farthest.name} was frozen while the model learnt, and now uses each batch's "
                f"own statistics, which are {format_number(distances[farthest])} standard deviations from the stored "
                "ones. The layers after it get other values than they learnt on, so the loss jumps. Keep it frozen, "
                "with layer.trainable = False for each BatchNormalization."
            )
            yield blamer.layer("batch norm mode", text, farthest)


def _distances(step: TrainingStep, thawed: dict[PlannedCall, tuple[Slot, Slot]]) -> dict[PlannedCall, float]:
    """How far each layer's output moves when it takes the batch's statistics in place of the stored ones."""

    def before_and_after(slot: Slot) -> list[Query]:
        positions = (step.place.position, step.place.plan.end)
        return [Query(summaries.excerpt, (VariableAt(slot, position),)) for position in positions]

    queries = {call: before_and_after(mean) + before_and_after(variance) for call, (mean, variance) in thawed.items()}
    answers = measure(step.place, (query for four in queries.values() for query in four))
    distances = {}
    for call, four in queries.items():
        old_mean, new_mean, old_variance, new_variance = (answers[query] for query in four)
        # A step moves each stored number towards the batch's, by a known share of the way.
        share = 1 - call.layer.momentum
        batch_variance = np.maximum(old_variance + (new_variance - old_variance) / share, 0)
        stored_spread = np.sqrt(old_variance + call.layer.epsilon)
        shift = (new_mean - old_mean) / share / stored_spread
        stretch = np.sqrt(batch_variance + call.layer.epsilon) / stored_spread - 1
        distances[call] = float(np.sqrt((shift**2 + stretch**2).mean()))
    return distances
