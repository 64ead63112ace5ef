"""Judges one model: a few certain symptoms, then the evidence, and then the best-supported cause."""

from __future__ import annotations

from collections.abc import Iterable

from tf_dap.features.learning import constant, contradictions, mistakes, no_effect, sorted_data, tasks, trends
from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.causes import Causes
from tf_dap.features.learning.contradictions import Contradictions
from tf_dap.features.learning.evidence import Evidence
from tf_dap.features.learning.findings import Diagnosis
from tf_dap.features.learning.keras_loop import Fit
from tf_dap.features.learning.label_signal import SignalCache
from tf_dap.features.learning.network import Network
from tf_dap.features.learning.step import TrainingStep
from tf_dap.features.learning.tasks import Batch
from tf_dap.features.learning.trends import Trends
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.tracing.variable_log import VariableLog

_SIDE_ISSUES = (mistakes.UNUSED, contradictions.METRIC, no_effect.STALE)
"""The kinds of diagnosis that do not explain why a model fails to learn."""


class Judge:
    """One cause gives one diagnosis, however many symptoms it has.

    A *root cause*, such as unscaled inputs, explains whatever else goes wrong. Another mistake explains only the loss:
    after a cut gradient, a flat loss is no news, but a dead ReLU is.
    """

    def __init__(self, model_number: int, log: VariableLog) -> None:
        self.model_number = model_number
        self.evidence = Evidence()
        self._signals = SignalCache()
        self._trends = Trends(log)
        self._has_root_cause = False
        self._is_loss_explained = False

    def start_afresh(self) -> None:
        self._has_root_cause = False
        self._is_loss_explained = False

    def add(self, step: TrainingStep, number: int, fit: Fit | None, blamer: Blamer, found: list[Diagnosis]) -> None:
        """Add a sample, and add what it shows to the diagnoses that have been `found` in the step's structure."""
        plan = step.place.plan
        network = Network.of(plan, step.backward_start)
        try:
            batch = tasks.fetch(step.place, network, tasks.tasks_of(plan))
        except NotAvailable:  # the weights and the activations can still be judged
            batch = Batch(None, None, [])
        self.evidence.add(step, number, network, batch, fit)

        if not self._has_root_cause:
            for task, answers in batch.answers:
                found += self._record_root_causes(Contradictions(plan, network, task, answers, blamer).find())
        self._record_explanations(found)
        found += self._of_trends(step, number, blamer)
        self._record_explanations(found)
        found += self.judge_loss(blamer, has_ended=bool(fit and fit.is_in_last_step))

    def judge_loss(self, blamer: Blamer, has_ended: bool) -> list[Diagnosis]:
        if self._is_loss_explained:
            return []
        diagnosis = sorted_data.diagnose(self.evidence, blamer)
        if not diagnosis:
            diagnosis = constant.diagnose(self.evidence, self._signals, blamer, has_ended)
        return self._record_root_causes([diagnosis] if diagnosis else [])

    def _of_trends(self, step: TrainingStep, number: int, blamer: Blamer) -> list[Diagnosis]:
        causes = Causes(self.evidence, blamer)
        diagnoses = []
        for symptom in self._trends.add(step, number):
            if self._has_root_cause or (symptom.is_about_updates and self._is_loss_explained):
                continue
            if symptom.kind == trends.SMALL_UPDATES and self.evidence.is_warming_up:
                continue
            if cause := symptom.find_cause(causes):
                diagnoses += self._record_root_causes([cause.explaining(symptom.facts)])
            else:
                diagnoses.append(symptom.diagnosis)
        return diagnoses

    def _record_root_causes(self, diagnoses: Iterable[Diagnosis]) -> list[Diagnosis]:
        listed = list(diagnoses)
        if any(diagnosis.kind not in _SIDE_ISSUES for diagnosis in listed):
            self._has_root_cause = True
            self._is_loss_explained = True
        return listed

    def _record_explanations(self, diagnoses: list[Diagnosis]) -> None:
        self._is_loss_explained |= any(diagnosis.kind not in _SIDE_ISSUES for diagnosis in diagnoses)
