"""The model table: a row for each layer of a training step."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from tf_dap.engine.api import Plan
from tf_dap.features.learning import network, summaries
from tf_dap.features.learning.flow import trained
from tf_dap.features.learning.measuring import measure_each
from tf_dap.features.learning.network import PlannedCall
from tf_dap.features.learning.places import source_line
from tf_dap.features.learning.reducers import Floats
from tf_dap.features.learning.step import TrainingStep, Weight
from tf_dap.graph.definition import Slot
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.tracing.variable_log import SourceLine, VariableLog

HEADINGS = ("layer", "mean", "spread", "zeros", "gradient norm", "update/weight")
_MAX_MODELS_IN_NAME = 2  # as a GAN has


class Row(NamedTuple):
    """A layer, or a weight that is in no layer. A number is None where there is nothing to measure."""

    name: str  # with the names of the layers around it, as in `block/dense`
    depth: int  # how many layers are around it
    line: SourceLine | None
    positions: range  # of its ops in the plan
    mean: float | None = None  # of the output
    spread: float | None = None  # the output's standard deviation
    zeros: float | None = None  # the share of the output that is 0
    gradient_norm: float | Literal["None"] | None = None  # "None" if the gradient of each of its weights is None
    update_ratio: float | None = None  # the norm of the weights' update, divided by the norm of the weights

    def cells(self) -> list[str]:
        """The texts under `HEADINGS`."""
        own_name = self.name.split("/", self.depth)[-1]
        return [
            "  " * self.depth + own_name,
            _cell(self.mean, ".3g"),
            _cell(self.spread, ".3g"),
            _cell(self.zeros, ".0%"),
            _cell(self.gradient_norm, ".3g"),
            _cell(self.update_ratio, ".1e"),
        ]


class _Layer(NamedTuple):
    """A layer, as its first call in a plan shows it."""

    name: str  # with the names of the layers around it
    depth: int
    positions: range
    output: Slot
    variables: frozenset[Slot]


def rows(step: TrainingStep, log: VariableLog) -> list[Row]:
    """A row for each layer in the order of their calls, and then one for each weight that no layer uses."""
    layers, outputs = _layers_with_outputs(step)
    asked_for = {handle.slot for backward in step.passes for handle in trained(backward)}
    table = []
    for layer in layers:
        row = Row(layer.name, layer.depth, _line_of(step, layer, log), layer.positions)
        row = _with_output_statistics(row, outputs[layer.output])
        weights = [weight for weight in step.weights.values() if weight.slot in layer.variables]
        if weights:
            row = _with_training_statistics(row, weights)
        elif not layer.variables.isdisjoint(asked_for):
            row = row._replace(gradient_norm="None")
        table.append(row)

    in_layers = {slot for layer in layers for slot in layer.variables}
    for variable, weight in step.weights.items():
        if weight.slot not in in_layers:
            info = log.find(variable)
            row = Row(info.label, depth=0, line=info.at, positions=range(0))
            table.append(_with_training_statistics(row, [weight]))
    return table


def name_of_model(step: TrainingStep) -> str:
    """The names of the outermost layers that the step trains, if they are few. Otherwise the function's name."""
    plan = step.place.plan
    trained_slots = {weight.slot for weight in step.weights.values()}

    def find() -> str:
        outermost: list[PlannedCall] = []
        for call in network.calls_before(plan, step.backward_start):
            if not outermost or call.positions.stop > outermost[-1].positions.stop:
                outermost.append(call)
        names = dict.fromkeys(call.name for call in outermost if trained_slots & network.variables_of(plan, call))
        is_model = 0 < len(names) <= _MAX_MODELS_IN_NAME
        return " and ".join(names) if is_model else step.passes[0].owner.scope.function.source_map.name

    return plan.function.cached((plan, name_of_model), find)


def _cell(number: float | str | None, format_spec: str) -> str:
    if isinstance(number, float):
        return format(number, format_spec)
    return number or "-"


def _layers_with_outputs(step: TrainingStep) -> tuple[list[_Layer], dict[Slot, Floats]]:
    """The layers, and the `summaries.distribution` of each output."""
    plan = step.place.plan
    end = step.backward_start
    layers = plan.function.cached((plan, _Layer, end), lambda: _layers(plan, end))
    try:
        return layers, measure_each(step.place, summaries.distribution, (layer.output for layer in layers))
    except NotAvailable:  # an output that the step has no use for may depend on an effect
        used_layers = [layer for layer in layers if layer.output in plan.used]
        return used_layers, measure_each(step.place, summaries.distribution, (layer.output for layer in used_layers))


def _with_output_statistics(row: Row, distribution: Floats) -> Row:
    count, mean, spread, zeros = distribution.tolist()
    return row._replace(mean=mean, spread=spread, zeros=zeros) if count else row


def _with_training_statistics(row: Row, weights: list[Weight]) -> Row:
    """Each norm is that of all the weights together, such as a kernel and its bias."""
    gradient_norm = math.hypot(*(weight.gradient_norm for weight in weights))
    weight_norm = math.hypot(*(weight.norm for weight in weights))
    update_norms = [weight.update_norm for weight in weights if weight.update_norm is not None]
    update_ratio = math.hypot(*update_norms) / weight_norm if update_norms and weight_norm else None
    return row._replace(gradient_norm=gradient_norm, update_ratio=update_ratio)


def _line_of(step: TrainingStep, layer: _Layer, log: VariableLog) -> SourceLine | None:
    """The line that computes a layer's output, or else the line that made its weights."""
    plan = step.place.plan
    nodes = [node for node in network.nodes_at(plan, layer.positions) if node in plan.scopes]
    line = source_line(step.place.before(nodes[-1])) if nodes else None
    if line:
        return line
    for variable, weight in step.weights.items():
        if weight.slot in layer.variables and log.find(variable).at:
            return log.find(variable).at
    return None


def _layers(plan: Plan, end: int) -> list[_Layer]:
    """The layers that are called before the position `end`, in the order of their first calls."""
    layers: dict[str, _Layer] = {}
    open_calls: list[PlannedCall] = []  # the current call and the calls around it, outermost first
    for call in _calls_before(plan, end):
        open_calls = [outer for outer in open_calls if outer.positions.stop >= call.positions.stop]
        open_calls.append(call)
        depth = len(open_calls) - 1
        if depth and call.output not in plan.used:  # such as the call of a cell by which an RNN learns its shapes
            continue
        variables = network.variables_of(plan, call)
        path = "/".join(open_call.name for open_call in open_calls)
        while path in layers and layers[path].variables != variables:  # another layer has the same name
            path += "'"
        layers.setdefault(path, _Layer(path, depth, call.positions, call.output, variables))
    return list(layers.values())


def _calls_before(plan: Plan, end: int) -> list[PlannedCall]:
    """Like `network.calls_before`, but a model that holds all the others is left out."""
    calls = network.calls_before(plan, end)
    if len(calls) > 1 and all(call.positions.stop <= calls[0].positions.stop for call in calls):
        return calls[1:]
    return calls
