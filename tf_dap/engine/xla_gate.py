"""Holds a segment's writes back under XLA, which has no Switch op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from tf_dap.engine import variables
from tf_dap.engine.gate import CannotGate
from tf_dap.engine.subgraph import Input, Subgraph
from tf_dap.graph.definition import Node
from tf_dap.graph.writer import BOOL, FunctionWriter


class XlaGate:
    """XLA stores a function's variables only when that ends. So a last write can give each its old value on a halt."""

    def __init__(self, writer: FunctionWriter, subgraph: Subgraph, argument: Callable[[Input], str]) -> None:
        self._writer, self._argument, self._function = writer, argument, subgraph.plan.function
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
        """Add the last writes. Unlike a conditional, a select would be fused, and change how ops round."""
        writer, dtypes = self._writer, tuple(self._dtypes.values())
        if not dtypes:
            return
        halts = functools.reduce(lambda first, second: writer.op("LogicalOr", [first, second]), flags)
        values = [f"{old.name}:value:0" for old in self._old.values()]
        for key, dtype in self._dtypes.items():
            after = (f"^{node.proto.name}" for node in last_users[key])
            values.append(writer.op("ReadVariableOp", [self._argument(key), *after], dtype=dtype))
        first, second = (self._taking_half(dtypes, is_second) for is_second in (False, True))
        kept = writer.node(
            "If", [halts, *values], Tcond=BOOL, Tin=dtypes * 2, Tout=dtypes, then_branch=first, else_branch=second
        )
        for at, (key, dtype) in enumerate(self._dtypes.items()):
            writer.require(
                writer.node("AssignVariableOp", [self._argument(key), f"{kept.name}:output:{at}"], dtype=dtype)
            )

    def _taking_half(self, dtypes: tuple[int, ...], is_second: bool) -> str:
        """A function that takes two rows of tensors, and gives one of them."""

        def write() -> str:
            writer = FunctionWriter.part_of(self._function.definition)
            rows = [[writer.argument(dtype) for dtype in dtypes] for _ in range(2)]
            for tensor, dtype in zip(rows[is_second], dtypes, strict=True):
                writer.result(writer.op("Identity", [tensor], T=dtype), dtype)
            return self._function.register(writer.proto)

        return self._function.cached(("half", dtypes, is_second), write)
