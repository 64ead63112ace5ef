"""Finds the line to change: that of a layer, of the optimizer, of `compile`, or the one that hands over the data."""

from __future__ import annotations

from typing import Any

from tf_dap.engine.api import Place, Plan
from tf_dap.features.learning.findings import Diagnosis
from tf_dap.features.learning.network import PlannedCall
from tf_dap.graph.definition import Node
from tf_dap.tf_internals import graphs
from tf_dap.tracing.constructions import Construction, ConstructionLog
from tf_dap.tracing.variable_log import SourceLine


class Blamer:
    """Makes the diagnoses of one moment. During a step, a line that has ops in it stops with live values."""

    def __init__(self, constructions: ConstructionLog, step: Place | None) -> None:
        self._constructions = constructions
        self._step = step

    def calling_line(self, kind: str, text: str) -> Diagnosis:
        return Diagnosis(kind, text, op=None)

    def layer(self, kind: str, text: str, call: PlannedCall | None) -> Diagnosis:
        layer = call.layer if call else None
        made = self._constructions.parts.get(layer)
        return self._on_line(kind, text, made, call.name if call else "", {"layer": layer})

    def loss(self, kind: str, text: str, loss: object, model: object) -> Diagnosis:
        """On the line that constructed the loss, or else on `compile`."""
        if made := self._constructions.parts.get(loss):
            return self._on_line(kind, text, made, str(graphs.name_of(loss)), {"loss_fn": loss})
        return self.compile(kind, text, model)

    def compile(self, kind: str, text: str, model: object) -> Diagnosis:
        return self._on_line(kind, text, self._constructions.compiles.get(model), "loss", {"model": model})

    def optimizer(self, kind: str, text: str, optimizer: Any) -> Diagnosis:
        made = self._constructions.parts.get(optimizer) or self._constructions.compiles.get(optimizer)
        name = str(graphs.name_of(optimizer)) if optimizer is not None else ""
        return self._on_line(kind, text, made, name, {"optimizer": optimizer})

    def _on_line(
        self, kind: str, text: str, made: Construction | None, part_name: str, names: dict[str, object]
    ) -> Diagnosis:
        if made is None:
            return self.calling_line(kind, text)
        function = made.source.function
        line = SourceLine(function.path, made.statement.line, function.code.co_name)
        if self._step:
            node = _first_op_on(self._step.plan, made, part_name, self._step.position)
            if node:
                return Diagnosis(kind, text, self._step.before(node), line)
        return Diagnosis(kind, text, None, line, names)


def _first_op_on(plan: Plan, made: Construction, part_name: str, start: int) -> Node | None:
    """The first op from a position on that the part of this name makes on a line."""
    for node in plan.between(start, plan.end):
        site = plan.sites.get(node)
        if not site or site.call.function is not made.source.function or site.statement != made.statement:
            continue
        part = site.call.part
        if site.call.is_model_line and (part is None or part.name == part_name):
            return node
    return None
