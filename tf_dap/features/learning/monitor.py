"""Samples training steps, for the "not learning" filter and for the Model view."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from tf_dap.engine.api import Place
from tf_dap.features.learning import MODEL_SAMPLE, NOT_LEARNING, keras_loop, mistakes, no_effect, passes
from tf_dap.features.learning.batch_norm import FrozenBatchNorms
from tf_dap.features.learning.blame import Blamer
from tf_dap.features.learning.findings import Diagnosis
from tf_dap.features.learning.judge import Judge
from tf_dap.features.learning.keras_loop import Fit
from tf_dap.features.learning.model_view import Samples
from tf_dap.features.learning.network import Network
from tf_dap.features.learning.places import OpAddress
from tf_dap.features.learning.step import TrainingStep, training_passes
from tf_dap.graph.functions import Function
from tf_dap.source_map.backward import BackwardPass
from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.source_map.events import SourceMap
from tf_dap.stops.reported import ReportedFindings
from tf_dap.tf_internals.variables import Description
from tf_dap.tracing.constructions import ConstructionLog
from tf_dap.tracing.variable_log import SourceLine, VariableLog
from tf_dap.util.json_types import Json

_MAX_MISSES = 4  # calls that pass a finding's branch by, before it is shown at the branch itself


@dataclass
class _Schedule:
    """Which calls of a training function are sampled: most at first, 1 in 128 from step 512, and fewer after 6,400."""

    calls: int = 0
    due: int = 1

    def count(self) -> bool:
        """Count a call, and return whether it is to be sampled."""
        self.calls += 1
        if self.calls < self.due:
            return False
        growing_gap = max(self.calls // 2, 1)
        usual_gap = min(max(64, self.calls // 4), 128)
        widest_gap = max(usual_gap, self.calls // 50)
        self.due = self.calls + min(growing_gap, widest_gap)
        return True


@dataclass(eq=False)
class Pending:
    """A diagnosis that stops when a call next gets to its op. It holds no place, which would keep a call's tensors."""

    kind: str
    text: str
    route: OpAddress
    line: SourceLine | None  # of the op, or else the one to show for it
    misses: int = 0

    def is_in(self, function: Function) -> bool:
        serial, _ = self.route[0]
        return any(member.source_map.serial == serial for member in function.family)

    def count_call(self) -> None:
        """After several calls that have passed the op by, wait at the branch or loop around the op instead."""
        self.misses += 1
        if self.misses > _MAX_MISSES:
            self.misses = 0
            if len(self.route) > 1:
                self.route = self.route[1:]


class _ThreadState(threading.local):
    """The `fit` that a thread is in, and the judge of the model that it has sampled there."""

    fit: Fit | None = None
    judge: Judge | None = None


class Monitor:
    """Belongs to the process. Threads that train at once take their samples one at a time."""

    def __init__(
        self,
        log: VariableLog,
        constructions: ConstructionLog,
        reported: ReportedFindings,
        publish: Callable[[Json], None],
    ) -> None:
        """`publish` is given each sample for the Model view."""
        self.log = log
        self._constructions = constructions
        self._reported = reported
        self._publish = publish
        self._lock = threading.RLock()
        self._schedules: dict[Hashable, _Schedule] = {}
        self._models: dict[tuple[Hashable, frozenset[Description]], tuple[Judge, Samples]] = {}
        self._model_numbers = itertools.count(1)
        self._batch_norms = FrozenBatchNorms()
        self._thread = _ThreadState()
        self._trained: dict[Hashable, set[object]] = {}  # the variables that get a gradient, by the line that asks
        self._is_on = False
        self.pending: list[Pending] = []

    def has_checked_anything(self) -> bool:
        return bool(self._models or self._reported.of([NOT_LEARNING.name]))

    def on_pass(self, source_map: SourceMap, record: BackwardPass) -> None:
        """Note which variables a newly traced backward pass gives a gradient."""
        given = (key for key in record.sources if isinstance(key, Description) and key in record.gradients)
        self._trained.setdefault(_line_of(source_map, record), set()).update(given)

    def switch(self, is_on: bool) -> None:
        """When the filter is turned on anew, the next steps are sampled."""
        if is_on and not self._is_on:
            self.sample_soon()
            for judge, _ in list(self._models.values()):
                judge.start_afresh()
        self._is_on = is_on

    def sample_soon(self) -> None:
        for schedule in list(self._schedules.values()):
            schedule.due = 0

    def follows(self, function: Function, armed: Breakpoints) -> bool:
        """Whether the monitor must see each call of a function, if only to count it."""
        is_wanted = armed.filters.is_on(NOT_LEARNING.name) or MODEL_SAMPLE in armed.watches.events
        return is_wanted and training_key(function) is not None

    def count_call(self, function: Function) -> tuple[int | None, bool]:
        """Gives the step's number if it is to be sampled, and whether a finding waits for this function."""
        schedule = self._schedules.setdefault(training_key(function), _Schedule())
        waiting = [each for each in self.pending if each.is_in(function)]
        for each in waiting:
            each.count_call()
        is_due = schedule.count()
        if fit := self._thread.fit:
            fit.count_call()
            is_due |= fit.is_in_last_calls
            if is_due and not keras_loop.is_in_fit():  # an error or Ctrl+C has ended it
                self._leave_fit()
        number = schedule.calls if is_due else None
        return number, bool(waiting)

    def sample(self, place: Place, number: int, found: list[Diagnosis]) -> TrainingStep:
        """Add a step's diagnoses to `found`. Those that need no values are there even if this raises NotAvailable."""
        training = training_passes(place)
        with self._lock:
            judge, samples = self._model_of(place.run.root.plan.function, training)
            try:
                step = self._diagnose(place, training, number, judge, found)
            finally:
                found[:] = [diagnosis._replace(model=judge.model_number) for diagnosis in found]
            self._publish(samples.describe(step, number, found))
        return step

    def _diagnose(
        self, place: Place, training: Sequence[passes.Pass], number: int, judge: Judge, found: list[Diagnosis]
    ) -> TrainingStep:
        for backward in training:
            for diagnosis in self._in_structure(backward):
                # An unused weight waits, since another function may turn out to train it.
                if diagnosis.kind != mistakes.UNUSED or number > 1:
                    found.append(diagnosis)
        step = TrainingStep(place, training)
        for backward in training:
            found.extend(mistakes.broadcasts(backward, step))
            found.extend(mistakes.zero_gradients(backward, self.log, step, self._trained_elsewhere(backward)))
        blamer = Blamer(self._constructions, place)
        network = Network.of(place.plan, step.backward_start)
        if network and judge.evidence.network is not network:  # the first sample of this function
            found.extend(self._batch_norms.examine(step, network, blamer))
        self._thread.judge = judge
        judge.add(step, number, self._thread.fit, blamer, found)
        return step

    def begin_fit(self, fit: Fit) -> None:
        self._thread.fit = fit
        self._thread.judge = None

    def _leave_fit(self) -> None:
        self._thread.fit = None
        self._thread.judge = None

    def end_fit(self) -> list[Diagnosis]:
        """Judge a fit that has ended early, or that did not know its length. Any other was judged in its last step."""
        fit = self._thread.fit
        judge = self._thread.judge
        self._leave_fit()
        if not (fit and judge) or fit.is_in_last_step:
            return []
        with self._lock:
            found = judge.judge_loss(Blamer(self._constructions, None), has_ended=True)
        return [diagnosis._replace(model=judge.model_number) for diagnosis in found]

    def judge_of(self, model: object) -> Judge | None:
        """The judge of the latest training of a Keras model."""
        for judge, _ in reversed(list(self._models.values())):
            network = judge.evidence.network
            if network and network.model.layer is model:
                return judge
        return None

    def _model_of(self, function: Function, training: Sequence[passes.Pass]) -> tuple[Judge, Samples]:
        """What is kept of the model that a step trains. A model is a training function with its variables."""
        trained = frozenset(source for backward in training for source in backward.sources())
        key = (training_key(function), trained)
        if key not in self._models:
            self._forget_freed_models()
            model_number = next(self._model_numbers)
            self._models[key] = (Judge(model_number, self.log), Samples(model_number, self.log))
        return self._models[key]

    def _forget_freed_models(self) -> None:
        """Let go of the evidence of each model whose variables are gone, so that a sweep does not pile it up."""
        if not self._models:
            return
        alive = self.log.by_description()
        self._models = {key: kept for key, kept in self._models.items() if not alive.keys().isdisjoint(key[1])}

    def _trained_elsewhere(self, backward: passes.Pass) -> set[object]:
        """The variables that a pass with another loss gives a gradient. A retrace has the same line."""
        own = _line_of(backward.owner.scope.function.source_map, backward.traced)
        elsewhere: set[object] = set()
        for line, trained in list(self._trained.items()):
            if line != own:
                elsewhere |= trained
        return elsewhere

    def _in_structure(self, backward: passes.Pass) -> Iterator[Diagnosis]:
        """Yield the diagnoses that need no values."""

        def find_once() -> list[Diagnosis]:
            return [*mistakes.probabilities_as_logits(backward), *mistakes.ignored_upstreams(backward)]

        yield from mistakes.missing_gradients(backward, self.log, self._trained_elsewhere(backward))
        plan = backward.owner.plan
        cache_key = (plan, backward.owner.scope, backward.traced, Diagnosis)
        yield from plan.function.cached(cache_key, find_once)
        yield from no_effect.unapplied_loss_scale(backward, self.log)
        yield from no_effect.stale_settings(backward)
        fit = self._thread.fit
        model = fit.model() if fit else None
        if model is not None:
            yield from no_effect.untracked_variables(backward, self.log, model, self._trained_elsewhere(backward))


def training_key(function: Function) -> Hashable:
    """What a function shares with its retraces. None if it takes no gradient."""

    def make() -> Hashable:
        records = passes.asked_within(function)
        sources = frozenset(key for record in records for key in record.sources if isinstance(key, Description))
        return (function.source_map.name, sources) if records else None

    return function.cached("training", make)


def _line_of(source_map: SourceMap, record: BackwardPass) -> Hashable:
    """The statement that asks for a gradient, or else the name of its function."""
    site = source_map.site_of(record.op_numbers.start)
    return (site.call.function, site.statement) if site else source_map.name
