"""What the walk must know about kinds of op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})

READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
    | {"LookupTableFindV2", "LookupTableSizeV2", "Assert", "CheckNumerics", "CheckNumericsV2"}
)
"""Stateful, but without effect."""

DATAFLOW_CONTROL = frozenset(
    prefix + op for op in ("Switch", "Merge", "Enter", "Exit", "NextIteration") for prefix in ("", "Ref")
)
"""TensorFlow 1 control flow. Its dead tensors cannot leave a function, so it cannot be cut."""

CLUSTER_MARKS = frozenset({"XlaClusterOutput", "TPUReplicateMetadata"})


def bodies(node: Any) -> list[str]:
    """The functions that a node runs and that the walk can enter."""
    if node.op in CALLS or node.op == "ReduceDataset" or is_dataset_loop(node):
        return [node.attr["f"].func.name]
    if node.op in IFS:
        return [node.attr["then_branch"].func.name, node.attr["else_branch"].func.name]
    if node.op in WHILES:
        return [node.attr["cond"].func.name, node.attr["body"].func.name]
    if node.op in CASES:
        return [branch.name for branch in node.attr["branches"].list.func]
    return []


def is_dataset_loop(node: Any) -> bool:
    """AutoGraph turns `for x in dataset` into a scan of this kind, which a ReduceDataset op then drains."""
    return node.op == "ScanDataset" and "use_default_device" in node.attr and not node.attr["use_default_device"].b


def function_attributes(node: Any) -> list[Any]:
    """Every place where a node names a function, in a fixed order."""
    return [f for _, value in sorted(node.attr.items()) for f in (value.func, *value.list.func) if f.name]


def rename_functions(node: Any, names: Mapping[str, str]) -> None:
    for function in function_attributes(node):
        function.name = names.get(function.name, function.name)


def structure(node: Any) -> dict[str, Any]:
    """Of the elements of the dataset that a node makes."""
    return {
        "output_types": list(node.attr["output_types"].list.type),
        "output_shapes": list(node.attr["output_shapes"].list.shape),
    }


def is_pipeline(op: str) -> bool:
    """tf.data calls the functions of such an op itself, later and on its own threads."""
    return "Dataset" in op or op == "OneShotIterator"


def is_seeded(node: Any) -> bool:
    """Such an op keeps its place in the random stream inside its kernel, so a copy would start over."""
    has_seed = "seed2" in node.attr and any(node.attr[name].i for name in ("seed", "seed2") if name in node.attr)
    return has_seed and "shared_name" not in node.attr


def writes_variable(op: str) -> bool:
    plain = op.removeprefix("Resource")
    is_update = plain.startswith(("Assign", "Apply", "SparseApply", "StridedSliceAssign"))
    return is_update or (plain.startswith("Scatter") and plain not in ("ScatterNd", "ScatterNdNonAliasingAdd"))


def is_collective(op: str) -> bool:
    return op.startswith(("Collective", "Nccl"))
