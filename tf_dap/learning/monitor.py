"""Samples training steps, for the "not learning" filter and for the Model view."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from tf_dap.engine.live_call import LiveCall
from tf_dap.engine.plan import Plan
from tf_dap.frames.observer import CallObserver
from tf_dap.graph.definition import Node
from tf_dap.graph.functions import Function
from tf_dap.learning import health, mistakes, passes
from tf_dap.learning.findings import TITLE, Finding
from tf_dap.learning.places import Op, Route
from tf_dap.learning.step import Step, training_passes
from tf_dap.learning.trends import Trends
from tf_dap.record.variable_log import SourceLine, VariableLog
from tf_dap.source_map.backward import BackwardPass
from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.tf_internals.variables import Description

Json = dict[str, object]
_MAX_MISSES = 4  # calls that pass a finding's branch by, before it is shown at the branch itself


@dataclass
class _Schedule:
    """Which calls of a training function are sampled: most at first, then 1 in 64, and fewer after 3,200."""

    calls: int = 0
    due: int = 1

    def count(self) -> bool:
        self.calls += 1
        if is_due := self.calls >= self.due:
            self.due = self.calls + min(max(self.calls // 2, 1), max(64, self.calls // 50))
        return is_due


@dataclass
class _Model:
    """The steps that train one set of variables."""

    number: int
    trends: Trends
    findings: dict[Hashable, Json] = field(default_factory=dict)


@dataclass(eq=False)
class _Pending:
    """A finding that stops when a call next gets to its op."""

    text: str
    route: Route
    misses: int = 0


class Monitor:
    """Belongs to the process. Threads that train at once take their samples one at a time."""

    def __init__(self, log: VariableLog, publish: Callable[[Json], None]) -> None:
        """`publish` is given each sample for the Model view."""
        self.log = log
        self._publish = publish
        self._lock = threading.RLock()
        self._schedules: dict[Hashable, _Schedule] = {}
        self._models: dict[frozenset[Description], _Model] = {}
        self._reported: set[Hashable] = set()
        self._trained: set[object] = set()  # the variables that any traced pass gives a gradient
        self.pending: list[_Pending] = []

    def last_words(self) -> list[str]:
        """What the user of the filter must still hear when the program ends."""
        if not (self._models or self._reported):
            return ['No graph took the gradient of a variable, so the "not learning" filter had nothing to check.']
        return [f"{TITLE}: {each.text}" for each in self.pending]

    def on_pass(self, record: BackwardPass) -> None:
        self._trained.update(key for key in record.sources if isinstance(key, Description) and key in record.gradients)

    def start_afresh(self) -> None:
        """Let findings stop again."""
        self._reported = set()
        self.sample_soon()

    def sample_soon(self) -> None:
        for schedule in list(self._schedules.values()):
            schedule.due = 0

    def follows(self, function: Function, armed: Breakpoints) -> bool:
        """Whether it must see each call of a function, if only to count it."""
        return (armed.faults.not_learning or armed.watches.model) and _training_key(function) is not None

    def watcher(self, function: Function, observer: CallObserver) -> Sampler | None:
        """For one call of a function that it follows. None if that has nothing for it."""
        schedule = self._schedules.setdefault(_training_key(function), _Schedule())
        is_due = schedule.count()
        waiting = [each for each in self.pending if _has(function, each.route)]
        for each in waiting:
            each.misses += 1
            if each.misses > _MAX_MISSES:
                each.route, each.misses = each.route[1:] or each.route, 0
        return Sampler(self, observer, schedule.calls if is_due else None) if is_due or waiting else None

    def sample(self, call: LiveCall, number: int, armed: Breakpoints) -> list[Finding]:
        """Look at a step. Gives the new findings that the user should stop for."""
        training = training_passes(call)
        with self._lock:
            key = frozenset(variable for found in training for variable in found.sources())
            model = self._models.setdefault(key, _Model(len(self._models) + 1, Trends(self.log)))
            found = [
                f for each in training for f in self._in_structure(each) if f.kind != mistakes.UNUSED or number > 1
            ]
            step = Step(call, training)
            found += [finding for each in training for finding in mistakes.broadcasts(each, step)]
            found += [finding for each in training for finding in mistakes.zero_gradients(each, self.log, step)]
            found += model.trends.add(step, number)
            self._publish(self._as_json(model, step, number, found))
            return self.news_among(found, armed)

    def news_among(self, found: list[Finding], armed: Breakpoints) -> list[Finding]:
        news = []
        for finding in found if armed.faults.not_learning else ():
            if finding.key() not in self._reported and not finding.is_excluded(armed.faults.not_learning_exclusions):
                self._reported.add(finding.key())
                news.append(finding)
        return news

    def _in_structure(self, found: passes.Pass) -> Iterator[Finding]:
        """An unused weight waits for the second step, since another function may turn out to train it."""
        yield from mistakes.missing_gradients(found, self.log, self._trained)
        plan = found.owner.activation.plan
        yield from plan.function.cached(
            (plan, found.owner.scope, found.record, Finding),
            lambda: [*mistakes.probabilities_as_logits(found), *mistakes.ignored_upstreams(found)],
        )

    def _as_json(self, model: _Model, step: Step, number: int, found: list[Finding]) -> Json:
        rows = health.rows(step, self.log)
        for finding in found:
            position = finding.op and _position_in_root(finding.op)
            layer = next((row.name for row in reversed(rows) if position in row.positions), None)
            described = {"text": finding.text, "step": number, "layer": layer, **_place(finding.place())}
            model.findings.setdefault(finding.key(), described)
        return {
            "model": model.number,
            "function": step.passes[0].owner.scope.function.source_map.name,
            "step": number,
            "losses": [*map(_finite, step.losses)],
            "layers": [*map(_row_as_json, rows)],
            "findings": list(model.findings.values()),
        }


class Sampler:
    """The `Watcher` of one call: it samples the step, and stops at the findings that are pending."""

    def __init__(self, monitor: Monitor, observer: CallObserver, number: int | None) -> None:
        """`number` is that of the step, if it is to be sampled."""
        self._monitor, self._observer, self._number = monitor, observer, number
        self._sampled: set[str] = set()  # the functions, of which a loop's body counts once

    def next_pause(self, call: LiveCall, start: int) -> int | None:
        positions = [call.plan.index[node] for _, node in self._pending_in(call)]
        if self._is_to_sample(call.plan.function):
            positions.append(max(start, _end_of_needed_effects(call)))
        positions += [call.plan.index[node] for node in _with_bodies(call.plan) if self.enters(node, call)]
        return min((position for position in positions if position >= start), default=None)

    def enters(self, node: Node, outer: LiveCall) -> bool:
        bodies = outer.plan.enterable(node)
        is_awaited = any(_has(body, each.route) for body in bodies for each in self._monitor.pending)
        return is_awaited or any(self._is_to_sample(member) for body in bodies for member in body.family)

    def pause(self, call: LiveCall) -> None:
        if self._is_to_sample(call.plan.function) and call.position >= _end_of_needed_effects(call):
            self._sampled.update(scope.function.name for scope in call.plan.root.with_callees())
            with self._observer.contained("sampling a training step"):
                self._sample(call)
        for pending, node in self._pending_in(call):
            if call.plan.index[node] == call.position and pending in self._monitor.pending:
                self._monitor.pending.remove(pending)
                if self._observer.breakpoints().faults.not_learning:
                    self._observer.stop_at_op(TITLE, pending.text, node, call.target_at(node))

    def _sample(self, call: LiveCall) -> None:
        if not (self._number and training_passes(call)):
            return
        try:
            news = self._monitor.sample(call, self._number, self._observer.breakpoints())
        except NotAvailable as reason:
            if call.fork().try_until(call.end):  # or else the program is about to get the error itself
                self._observer.warn(f"Steps of {call.plan.function.source_map.name} cannot be sampled: {reason}.")
            return
        for finding in news:
            if finding.op:
                self._monitor.pending.append(_Pending(finding.text, finding.op.route()))
            else:
                self._observer.stop_at_line(TITLE, finding.text, finding.line)

    def _is_to_sample(self, function: Function) -> bool:
        if not self._number or function.name in self._sampled:
            return False
        return any(passes.asked_in(scope.function) for scope in Plan.of(function).root.with_callees())

    def _pending_in(self, call: LiveCall) -> Iterator[tuple[_Pending, Node]]:
        for pending in list(self._monitor.pending):
            serial, name = pending.route[0]
            for scope in call.plan.root.with_callees():
                node = scope.nodes.get(name) if scope.function.source_map.serial == serial else None
                if node and Op(call, node).route()[: len(pending.route)] == pending.route:
                    yield pending, node


def _training_key(function: Function) -> Hashable:
    """What a function shares with its retraces. None if it takes no gradient."""

    def make() -> Hashable:
        records = [record for member in function.family for record in passes.asked_in(member)]
        sources = frozenset(key for record in records for key in record.sources if isinstance(key, Description))
        return (function.source_map.name, sources) if records else None

    return function.cached("training", make)


def _with_bodies(plan: Plan) -> list[Node]:
    return plan.function.cached((plan, "with bodies"), lambda: [node for node in plan.nodes if node.bodies])


def _has(function: Function, route: Route) -> bool:
    return any(member.source_map.serial == route[0][0] for member in function.family)


def _end_of_needed_effects(call: LiveCall) -> int:
    """The first position from which a call's gradients can be computed on the side."""
    plan = call.plan

    def find() -> int:
        last_ops = [(each.owner.scope, each.record.positions.stop) for each in passes.of_activation(call)]
        todo = [n for scope, stop in last_ops for n in scope.nodes.values() if plan.op_numbers[n] < stop]
        todo = [node for node in todo if node not in plan.state.effects]
        needed = set(todo)
        while todo:
            makers = {plan.definition.producers[slot] for slot in todo.pop().inputs} - needed
            needed.update(filter(None, makers))
            todo += filter(None, makers)
        return max((plan.index[node] + 1 for node in needed & plan.state.effects & plan.live), default=0)

    return plan.function.cached((plan, "effects before gradients"), find)


def _position_in_root(op: Op) -> int:
    parent, via = op.activation.parent, op.activation.via
    return _position_in_root(Op(parent, via)) if parent and via else op.activation.plan.index[op.node]


def _row_as_json(row: health.Row) -> Json:
    numbers = row.mean, row.spread, row.zeros, row.gradient_norm, row.update_ratio
    measures = zip(("mean", "spread", "zeros", "gradientNorm", "updateRatio"), map(_finite, numbers), strict=True)
    return {"name": row.name, "depth": row.depth, **dict(measures), **_place(row.line)}


def _place(line: SourceLine | None) -> Json:
    return {"path": line.path, "line": line.line} if line else {}


def _finite(number: float | None) -> float | str | None:
    """JSON has no NaN or Inf."""
    return number if number is None or math.isfinite(number) else str(number)
