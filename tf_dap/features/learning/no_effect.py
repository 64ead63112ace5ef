"""A symptom: something that the program sets up or changes never takes effect."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from tf_dap.engine.api import Place
from tf_dap.features.learning import mistakes, passes
from tf_dap.features.learning.findings import Diagnosis
from tf_dap.features.learning.flow import Flow, Tensor
from tf_dap.features.learning.passes import Pass
from tf_dap.graph.definition import Node
from tf_dap.source_map.events import Event
from tf_dap.source_map.history import History, Moment
from tf_dap.source_map.snapshots import live_or_snapshot
from tf_dap.tf_internals import graphs, keras_settings, variables
from tf_dap.tracing.source import source_of
from tf_dap.tracing.variable_log import VariableLog

STALE = "stale setting"
_NUMBERS = (bool, int, float)
_SETTINGS_OF_LAYERS = ("rate", "stddev", "momentum", "scale")  # of built-in layers, which programs put on a schedule


def untracked_variables(
    backward: Pass, log: VariableLog, model: Any, trained_elsewhere: Collection[object]
) -> Iterator[Diagnosis]:
    """Diagnose a trainable `tf.Variable` that the loss depends on, but that is none of the weights that `fit` trains.

    A scalar is let off: it is usually a setting that a callback assigns.
    """
    flow = Flow.of(backward)
    own_weights = map(graphs.tf_variable, model.weights)
    known: set[object] = {variables.description_of(weight) for weight in own_weights if weight is not None}
    known.update(backward.sources(), trained_elsewhere)
    for variable, slot in passes.arguments_by_variable(backward.owner).items():
        if variable in known or not variable.shape or slot in backward.owner.plan.writes:
            continue
        info = log.find(variable)
        if info.is_plain and info.is_trainable and Tensor(flow.root, slot) in flow.differentiable:
            text = (
                f"Nothing trains {info.label}: the loss depends on it, but it is not among the model's weights, since "
                "Keras does not track this tf.Variable. Make it with self.add_weight in a layer. If it is meant to "
                "stay as it is, give it trainable=False."
            )
            yield Diagnosis("untracked variable", text, op=None, line=info.at)


def unapplied_loss_scale(backward: Pass, log: VariableLog) -> Iterator[Diagnosis]:
    """Diagnose a step whose optimizer divides the gradients by a loss scale that the loss was never multiplied by."""
    flow = Flow.of(backward)
    for variable, slot in passes.arguments_by_variable(backward.owner).items():
        if variable.shape or not keras_settings.is_loss_scale(log.find(variable).name):
            continue
        if Tensor(flow.root, slot) not in flow.leading_to_loss:
            text = (
                "The optimizer divides each gradient by its loss scale, which starts at 32,768, but this loss was "
                "never multiplied by that scale. So the gradients come out far too small. Inside the tape, add "
                "loss = optimizer.scale_loss(loss)."
            )
            yield Diagnosis("loss scale", text, mistakes.first_backward_op(backward))


class _Setting(NamedTuple):
    """A Python number that a line of the forward pass has taken into the graph."""

    history: History
    name: str
    traced: object
    node: Node  # the line's first op


def stale_settings(backward: Pass) -> Iterator[Diagnosis]:
    """Diagnose each number that Python has changed since the graph took it in."""
    plan = backward.owner.plan
    for history, name, traced, node in plan.function.cached(
        (plan, backward.traced, _Setting), lambda: _settings(backward)
    ):
        now = (history.read() or {}).get(name)
        if isinstance(now, _NUMBERS) and now != traced:
            label = f"{history.label}.{name}".lstrip(".")
            text = (
                f"Python has changed {label} to {now:g}, but the graph still uses {traced:g}, which it had when "
                "the step was traced. Keep it in a tf.Variable with trainable=False, and change it with assign."
            )
            yield Diagnosis(STALE, text, Place.of_op(Flow.of(backward).root, node))


def _settings(backward: Pass) -> list[_Setting]:
    flow = Flow.of(backward)
    first_ops: dict[Event, Node] = {}
    for op in flow.differentiable_ops():
        if op.run is flow.root and op.site:
            first_ops.setdefault(op.site, op.node)
    found: dict[tuple[History, str], _Setting] = {}
    for line, node in first_ops.items():
        if not line.moment:
            continue
        for history, name in _named_on(line, line.moment):
            traced = history.states[0].attributes.get(name) if history and history.states else None
            if history and isinstance(traced, _NUMBERS) and history.was_constant(name):
                found.setdefault((history, name), _Setting(history, name, traced, node))
    return list(found.values())


def _named_on(line: Event, moment: Moment) -> Iterator[tuple[History | None, str]]:
    """The globals that a line reads, and the attributes such as `self.rate`, each with the history of its owner."""
    log = moment.log
    if line.call.part:
        history = log.of(live_or_snapshot(line.locals.get("layer")))
        yield from ((history, name) for name in _SETTINGS_OF_LAYERS)
        return
    code = line.call.function.code
    for node in source_of(code.co_filename).expressions(line.statement.line):
        match node:
            case ast.Attribute(value=ast.Name(id=owner), attr=name, ctx=ast.Load()):
                snapshot = line.locals.get(owner, line.globals.get(owner))
                yield log.of(live_or_snapshot(snapshot)), name
            case ast.Name(id=name, ctx=ast.Load()) if name not in code.co_varnames:
                yield log.functions.get(code), name
