"""The names in the frame of a Keras part's line: `layer`, `inputs`, `outputs`, `y_true`, `loss` and the like."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from tf_dap.tf_internals import graphs, keras_parts
from tf_dap.tf_internals.keras_parts import Callee
from tf_dap.tracing import weak_names

_MAX_NAMED_WEIGHTS = 16  # of one layer. A model's go only by `weights`.
_NAME_OF_PART = {
    Callee.LAYER: "layer",
    Callee.TOTAL_LOSS: "model",
    Callee.LOSS: "loss_fn",
    Callee.ALL_METRICS: "model",
    Callee.METRIC: "metric",
    Callee.OPTIMIZER: "optimizer",
}
_NAME_OF_RESULT = {Callee.LAYER: "outputs", Callee.TOTAL_LOSS: "loss", Callee.LOSS: "loss"}


def name_of(callee: Callee, part: object) -> str:
    """What a frame, a message and a function breakpoint call a part."""
    if callee is Callee.TOTAL_LOSS:
        return "loss"
    if callee is Callee.ALL_METRICS:
        return "metrics"
    return str(graphs.name_of(part) or type(part).__name__)


def is_symbolic(arguments: Mapping[str, object]) -> bool:
    """Whether a part is given KerasTensors, as when a Sequential model with no Input builds itself during a trace."""
    return weak_names.has_keras_tensors(dict(arguments))


def before(callee: Callee, part: object, arguments: Mapping[str, object]) -> dict[str, object]:
    """The names while a part runs."""
    names = {_NAME_OF_PART[callee]: part, **arguments}
    if callee is Callee.LAYER:
        return _weights_by_name(part) | names
    return names


def after(callee: Callee, part: object, arguments: Mapping[str, object], result: object) -> dict[str, object]:
    """The names once a part has returned."""
    names = before(callee, part, arguments)
    if callee in _NAME_OF_RESULT:
        names[_NAME_OF_RESULT[callee]] = result
    return names


def _weights_by_name(layer: object) -> dict[str, object]:
    """`weights`, and each weight that has a name of its own in the layer, such as `kernel`."""
    weights = keras_parts.weights_of(layer)
    if not weights:
        return {}
    by_name: dict[str, object] = {}
    if len(weights) <= _MAX_NAMED_WEIGHTS:
        names = [keras_parts.short_name_of(weight) for weight in weights]
        counts = collections.Counter(names)
        for name, weight in zip(names, weights, strict=True):
            if counts[name] == 1 and name.isidentifier():
                by_name[name] = weight
    return by_name | {"weights": weights}
