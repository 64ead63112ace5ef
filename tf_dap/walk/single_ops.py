"""Runs one node as a function of its own."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_dap.tf_internals import Tensors, execution, pipelines
from tf_dap.walk import ops, xla
from tf_dap.walk.definition import Node
from tf_dap.walk.scope import Scope
from tf_dap.walk.stretch import compile_alone


def run_node(node: Node, inputs: Tensors, scope: Scope) -> Tensors:
    function = scope.plan.function
    return scope.run(function.cached(("alone", node), lambda: compile_alone(function.definition, node)), inputs)


def run_as_xla_would(node: Node, inputs: Tensors, scope: Scope) -> Tensors:
    function = scope.plan.function
    if node.op in xla.IGNORED:
        return inputs[: len(node.outputs)]
    if node.proto.name not in function.outline.differing_under_xla:
        return run_node(node, inputs, scope)
    if node.op == "StridedSlice":
        return run_node(node, xla.clamp_subscripts(node.proto, inputs), scope)
    if not xla.needs_xla(node.op):
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            return run_node(node, inputs, scope)
    key = "under XLA", node
    return scope.run(
        function.cached(key, lambda: compile_alone(function.definition, node, execution.compile_with_xla)), inputs
    )


def run_with_twins(node: Node, inputs: Tensors, scope: Scope, twins: Mapping[str, str]) -> Tensors:
    """For a dataset op. `twins` go by the names of the functions that they stand in for."""
    function = scope.plan.function

    def swap(proto: Any) -> None:
        ops.rename_functions(proto.node_def[0], twins)

    alone = function.cached(("twinned", node, *twins.values()), lambda: compile_alone(function.definition, node, swap))
    return [pipelines.with_own_threads(made, ops.structure(node.proto)) for made in scope.run(alone, inputs)]
