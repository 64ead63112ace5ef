"""The ops that mean something else under XLA, which an armed function otherwise runs without."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_RANDOM = (
    "StatelessRandom",
    "StatelessTruncated",
    "StatelessParameterized",
    "StatelessMultinomial",
    "StatelessShuffle",
)
_WRITES_AT_INDICES = ("ResourceScatter", "ResourceSparseApply")
_USES_INDICES = (
    *("Gather", "ResourceGather", "ScatterNd", "TensorScatter", "UnsortedSegment", "InTopK"),
    *("SparseSoftmaxCrossEntropyWithLogits", "SparseToDense"),
)
IGNORED = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
"""XLA drops these checks and passes their first input on."""


def needs_xla(op: str) -> bool:
    """Only XLA draws XLA's random bits, or skips a bad index in the middle of an update."""
    return op.startswith(_RANDOM + _WRITES_AT_INDICES)


def uses_indices(op: str) -> bool:
    return op.startswith(_USES_INDICES + _WRITES_AT_INDICES)


def differing_nodes(nodes: Sequence[Any]) -> frozenset[str]:
    """By name. Most differ only on a bad index, where the plain kernel raises and XLA goes on."""
    constants = {node.name for node in nodes if node.op == "Const"}

    def differs(node: Any) -> bool:
        if node.op == "StridedSlice":
            return bool(node.attr["shrink_axis_mask"].i) and node.input[1].partition(":")[0] not in constants
        return needs_xla(node.op) or node.op in IGNORED or node.op.startswith(_USES_INDICES)

    return frozenset(node.name for node in nodes if differs(node))


def clamp_subscripts(node: Any, inputs: Sequence[Any]) -> list[Any]:
    """XLA clamps the `i` of `x[i]`, but only when it is not a constant, which the argument of a lone op would be."""
    value, begin, end, strides = inputs
    starts, stops = begin.numpy().copy(), end.numpy().copy()
    shrunk, added, ellipsis = (node.attr[f"{name}_mask"].i for name in ("shrink_axis", "new_axis", "ellipsis"))
    axis = 0
    for at in range(len(starts)):
        if ellipsis >> at & 1:
            axis = value.shape.rank - sum(not added >> later & 1 for later in range(at + 1, len(starts)))
        elif not added >> at & 1:
            if shrunk >> at & 1:
                size = value.shape[axis]
                starts[at] = min(max(starts[at] + size * (starts[at] < 0), 0), size - 1)
                stops[at] = starts[at] + 1
            axis += 1
    return [value, tf.constant(starts), tf.constant(stops), strides]


def notice(function_name: str) -> str:
    return (
        f"While a breakpoint or a step is inside it, {function_name} runs outside XLA, except for its stateless "
        "random ops and any op that meets a bad index. Assertions stay ignored. Rounding, speed, memory use and "
        "draws from stateful random ops may differ from the compiled run."
    )
