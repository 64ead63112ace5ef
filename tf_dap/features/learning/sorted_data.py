"""A symptom: the batches of a fit have one class after another."""

from __future__ import annotations

import math

import numpy as np

from tf_dap.features.learning import losses
from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.evidence import Evidence
from tf_dap.features.learning.findings import Diagnosis


def diagnose(evidence: Evidence, blamer: Blamer) -> Diagnosis | None:
    """The loss of such a fit looks good, but only for the latest class. Imbalanced classes are no finding."""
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
    return blamer.calling_line("sorted data", text)
