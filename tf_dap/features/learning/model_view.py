"""A sampled step as the body of a `modelSample` event."""

from __future__ import annotations

import math
from collections.abc import Hashable

from tf_dap.features.learning import health
from tf_dap.features.learning.findings import Diagnosis
from tf_dap.features.learning.step import TrainingStep
from tf_dap.tracing.variable_log import SourceLine, VariableLog
from tf_dap.util.json_types import Json


class Samples:
    """Describes the sampled steps of one model. Each description has all the findings so far."""

    def __init__(self, model_number: int, log: VariableLog) -> None:
        self._model_number = model_number
        self._log = log
        self._findings: dict[Hashable, Json] = {}

    def describe(self, step: TrainingStep, number: int, diagnoses: list[Diagnosis]) -> Json:
        rows = health.rows(step, self._log)
        for diagnosis in diagnoses:
            finding = {
                "text": diagnosis.text,
                "step": number,
                "layer": _innermost_layer(diagnosis, rows),
                **_line_as_json(diagnosis.place()),
            }
            self._findings.setdefault(diagnosis.key(), finding)
        return {
            "model": self._model_number,
            "function": step.passes[0].owner.scope.function.source_map.name,
            "name": health.name_of_model(step),
            "step": number,
            "losses": [_number_as_json(loss) for loss in step.losses],
            "layers": [_row_as_json(row) for row in rows],
            "findings": list(self._findings.values()),
        }


def _innermost_layer(diagnosis: Diagnosis, rows: list[health.Row]) -> str | None:
    """The name of the layer that has the op of a diagnosis. A layer's row comes after those of the layers around it."""
    if not diagnosis.op:
        return None
    position = diagnosis.op.root.position
    return next((row.name for row in reversed(rows) if position in row.positions), None)


def _row_as_json(row: health.Row) -> Json:
    return {
        "name": row.name,
        "depth": row.depth,
        "mean": _number_as_json(row.mean),
        "spread": _number_as_json(row.spread),
        "zeros": _number_as_json(row.zeros),
        "gradientNorm": _number_as_json(row.gradient_norm),
        "updateRatio": _number_as_json(row.update_ratio),
        **_line_as_json(row.line),
    }


def _line_as_json(line: SourceLine | None) -> Json:
    return {"path": line.path, "line": line.line} if line else {}


def _number_as_json(number: float | str | None) -> float | str | None:
    """JSON has no NaN or Inf, so those become strings."""
    if isinstance(number, float) and not math.isfinite(number):
        return str(number)
    return number
