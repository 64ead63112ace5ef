"""What the walk must know about kinds of op."""

from __future__ import annotations

from typing import Any

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})

READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"})
"""Stateful, but without effect."""

DATAFLOW_CONTROL = frozenset({"Switch", "Merge", "Enter", "Exit", "NextIteration"})
"""TensorFlow 1 control flow. Its dead tensors cannot leave a function, so it cannot be cut."""


def bodies(node: Any) -> list[str]:
    """The functions that a node runs and that the walk can enter."""
    if node.op in CALLS:
        return [node.attr["f"].func.name]
    if node.op in IFS:
        return [node.attr["then_branch"].func.name, node.attr["else_branch"].func.name]
    if node.op in WHILES:
        return [node.attr["cond"].func.name, node.attr["body"].func.name]
    if node.op in CASES:
        return [branch.name for branch in node.attr["branches"].list.func]
    return []


def functions(node: Any) -> list[str]:
    """Every function that a node names."""
    named = (f for value in node.attr.values() for f in (value.func, *value.list.func))
    return [function.name for function in named if function.name]


def is_seeded(node: Any) -> bool:
    """Such an op keeps its place in the random stream inside its kernel, so a copy would start over."""
    return "seed2" in node.attr and any(node.attr[name].i for name in ("seed", "seed2") if name in node.attr)


def is_collective(op: str) -> bool:
    return op.startswith(("Collective", "Nccl"))
