"""The ops that mean something else under XLA, which an armed function otherwise runs without."""

from __future__ import annotations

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


def differs(op: str) -> bool:
    """The others differ only on a bad index, where the plain kernel raises and XLA goes on."""
    return needs_xla(op) or op in IGNORED or op.startswith(_USES_INDICES)


def notice(function_name: str) -> str:
    return (
        f"While a breakpoint or a step is inside it, {function_name} runs outside XLA, except for its stateless "
        "random ops and any op that meets a bad index. Assertions stay ignored. Rounding, speed, memory use and "
        "draws from stateful random ops may differ from the compiled run."
    )
