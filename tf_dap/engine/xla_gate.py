"""Holds a segment's writes back under XLA, which has no Switch op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from tf_dap.engine import variables
from tf_dap.engine.gate import CannotGate
from tf_dap.engine.subgraph import Input, Subgraph
from tf_dap.graph.definition import Node
from tf_dap.graph.writer import FunctionWriter


class XlaGate:
    """XLA stores a function's variables only when that ends. So a last write can give each its old value on a halt."""

    def __init__(self, writer: FunctionWriter, subgraph: Subgraph, argument: Callable[[Input], str]) -> None:
        self._writer, self._argument = writer, argument
        writes, sources = subgraph.plan.state.writes, subgraph.sources
        inputs = ((key, node) for node in subgraph.nodes if node in writes for key in subgraph.inputs_of(node))
        written = sorted({key for key, node in inputs if isinstance(key, Input) and key.slot in writes[node]})
        if any(variables.read(sources.handle(key)) is None for key in written):
            raise CannotGate("a variable is not initialized")
        self._dtypes = {key: variables.describe(sources.handle(key)).dtype for key in written}
        self._old = {key: writer.node("ReadVariableOp", [argument(key)], dtype=self._dtypes[key]) for key in written}

    def control_inputs(self, inputs: Sequence[object]) -> list[str]:
        """What a node with these inputs must wait for."""
        return [
            f"^{self._old[key].name}" for key in dict.fromkeys(inputs) if isinstance(key, Input) and key in self._old
        ]

    def finish(self, flags: Sequence[str], last_users: Mapping[Input, Sequence[Node]]) -> None:
        writer = self._writer
        halts = functools.reduce(lambda first, second: writer.op("LogicalOr", [first, second]), flags)
        for key, old in self._old.items():
            handle, dtype = self._argument(key), self._dtypes[key]
            new = writer.op(
                "ReadVariableOp", [handle, *(f"^{node.proto.name}" for node in last_users[key])], dtype=dtype
            )
            kept = writer.op("SelectV2", [halts, f"{old.name}:value:0", new], T=dtype)
            writer.require(writer.node("AssignVariableOp", [handle, kept], dtype=dtype))
