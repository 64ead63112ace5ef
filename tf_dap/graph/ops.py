"""What is known about kinds of op."""

from __future__ import annotations

from collections.abc import Mapping

from tf_dap.tf_internals.execution import NameAttrList, NodeDef, must_compile

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})

READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
    | {"LookupTableFindV2", "LookupTableSizeV2"}
)
"""They read a resource and leave it as it is."""

ASSERTIONS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
"""Stateful, but all that they can do is fail."""

PRINT = "PrintV2"

PYTHON_CALLS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
"""They run the user's Python, which must happen once, whatever they claim."""

SHAPE_QUERIES = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
"""They need no element of their input, so the optimizer may cut them off from it."""

DATAFLOW_CONTROL = frozenset(
    prefix + op for op in ("Switch", "Merge", "Enter", "Exit", "NextIteration") for prefix in ("", "Ref")
)
"""TensorFlow 1 control flow. Its dead tensors cannot leave a function."""

CLUSTER_MARKS = frozenset({"XlaClusterOutput", "TPUReplicateMetadata"})

DRAWS_FROM_VARIABLE = {
    "RandomUniform": "StatefulUniform",
    "RandomUniformInt": "StatefulUniformInt",
    "RandomStandardNormal": "StatefulStandardNormalV2",
    "TruncatedNormal": "StatefulTruncatedNormal",
}
"""For a random op that counts in its kernel, the op that draws the same numbers from a counter in a variable."""

ARITHMETIC = frozenset(
    {"AddV2", "Sub", "Mul", "RealDiv", "DivNoNan", "Pow", "Maximum", "Minimum"}
    | {"Neg", "Abs", "Sign", "Square", "Sqrt", "Rsqrt", "Cast"}
)
"""The elementwise ops that optimizers and metrics compute with."""

_OTHER_WRITES = frozenset({"RngSkip", "RngReadAndSkip", "StatefulUniformFullInt", "CountUpTo", "ResourceCountUpTo"})


def bodies(node: NodeDef) -> list[str]:
    """The functions of a call, branch or loop."""
    if node.op in CALLS or node.op == "ReduceDataset" or is_dataset_loop(node):
        return [node.attr["f"].func.name]
    if node.op in IFS:
        return [node.attr["then_branch"].func.name, node.attr["else_branch"].func.name]
    if node.op in WHILES:
        return [node.attr["cond"].func.name, node.attr["body"].func.name]
    if node.op in CASES:
        return [branch.name for branch in node.attr["branches"].list.func]
    return []


def first_argument(op: str) -> int:
    """Which input of a call, branch or loop becomes the first argument of its functions."""
    return int(op in IFS or op in CASES)


def is_dataset_loop(node: NodeDef) -> bool:
    """Whether this is the scan that AutoGraph makes of `for x in dataset`. A ReduceDataset op then drains it."""
    return node.op == "ScanDataset" and "use_default_device" in node.attr and not node.attr["use_default_device"].b


def function_attributes(node: NodeDef) -> list[NameAttrList]:
    """Every place where a node names a function, in a fixed order."""
    return [f for _, value in sorted(node.attr.items()) for f in (value.func, *value.list.func) if f.name]


def rename_functions(node: NodeDef, names: Mapping[str, str]) -> None:
    for function in function_attributes(node):
        function.name = names.get(function.name, function.name)


def is_pipeline(op: str) -> bool:
    """Whether tf.data calls this op's functions itself, later and on its own threads."""
    return "Dataset" in op or op == "OneShotIterator"


def is_draw(node: NodeDef) -> bool:
    """Whether a node is a random op that keeps its place in the stream inside its kernel."""
    return ("seed2" in node.attr and "shared_name" not in node.attr) or node.op in DRAWS_FROM_VARIABLE


def is_random(op: str) -> bool:
    """Whether an op makes random numbers, from a kernel, a variable or a seed."""
    has_state_in_name = op.startswith(("Stateless", "Stateful")) and op not in CALLS | IFS | CASES | WHILES
    return has_state_in_name or op.startswith(("Random", "Rng")) or op in DRAWS_FROM_VARIABLE


def is_seeded(node: NodeDef) -> bool:
    """Whether a node is such a draw with a seed. A copy of it would repeat the stream from its start."""
    return is_draw(node) and any(node.attr[name].i for name in ("seed", "seed2") if name in node.attr)


def writes_variable(op: str) -> bool:
    plain = op.removeprefix("Resource")
    is_update = plain.startswith(("Assign", "Apply", "SparseApply", "StridedSliceAssign"))
    return is_update or (plain.startswith("Scatter") and plain not in ("ScatterNd", "ScatterNdNonAliasingAdd"))


def changes_only_variables(op: str) -> bool:
    """Whether running a stateful op on copies of its variables leaves no trace."""
    return writes_variable(op) or op in _OTHER_WRITES or op in DRAWS_FROM_VARIABLE.values()


def touches_only_variables(op: str, is_stateful: bool) -> bool:
    """Whether running an op again, on copies of its variables, leaves no trace."""
    is_per_run = op.startswith(("TensorArray", "Stack", "Ref")) or op in ASSERTIONS | CALLS | IFS | CASES | WHILES
    is_read = (op in READS and not op.startswith("Lookup")) or op == "IsVariableInitialized"
    return op not in PYTHON_CALLS and (not is_stateful or is_per_run or is_read or changes_only_variables(op))


def hides_shapes(node: NodeDef) -> bool:
    """Whether the optimizer cannot tell the shapes of a node's outputs, although tracing may have known them."""
    return node.op in PYTHON_CALLS or must_compile(node)


def spares_variables(node: NodeDef) -> bool:
    """Whether an effect is known to neither read nor write any variable or table."""
    return node.op == PRINT or is_draw(node) or is_collective(node.op)


def is_collective(op: str) -> bool:
    return op.startswith(("Collective", "Nccl"))
