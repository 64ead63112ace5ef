"""A graph function as a listing of instructions. Each function gets an address range of its own."""

from __future__ import annotations

import bisect
import itertools
import weakref
from typing import Any

from tf_dap.frames.graph_frame import GraphFrame
from tf_dap.ops_view import place
from tf_dap.walk.definition import Node
from tf_dap.walk.plan import Plan
from tf_dap.walk.scope import Scope

_RANGE_BITS = 28
_FIRST = 1 << (_RANGE_BITS - 4)  # clients read on before the first instruction
MAX_INSTRUCTIONS = 100_000


class Disassembler:
    def __init__(self) -> None:
        self._numbers: weakref.WeakKeyDictionary[Plan, int] = weakref.WeakKeyDictionary()
        self._next_number = itertools.count(1)

    def pointer(self, frame: GraphFrame) -> str:
        """The op that runs next, or that the stop is about. In a caller's graph, that is the call."""
        scope = frame.innermost
        assert isinstance(scope, Scope)
        plan, node = scope.plan, place.stopped_op(frame)
        at = bisect.bisect_left(
            place.instructions(plan), plan.index[node] if node else scope.position, key=plan.index.__getitem__
        )
        if plan not in self._numbers:
            self._numbers[plan] = next(self._next_number)
        return _address((self._numbers[plan] << _RANGE_BITS) + _FIRST + at)

    def listing(self, reference: int, offset: int, count: int) -> list[dict[str, Any]]:
        """DAP wants exactly `count` rows, so those outside the function are filler. Paths are the program's."""
        number, first = divmod(reference, 1 << _RANGE_BITS)
        plan = next((plan for plan, known in self._numbers.items() if known == number), None)
        if plan is None:
            raise LookupError("that address is in no graph that a stop has shown")
        if not 0 <= count <= MAX_INSTRUCTIONS:
            raise ValueError(f"instructionCount must be from 0 to {MAX_INSTRUCTIONS}")
        nodes = place.instructions(plan)
        rows = []
        for step in range(offset, offset + count):
            at = first - _FIRST + step
            if 0 <= at < len(nodes):
                row = _row(plan, nodes[at])
            elif at == len(nodes):
                row = {"instruction": "return " + ", ".join(map(plan.name_of, plan.definition.results))}
            else:
                row = {"instruction": "", "presentationHint": "invalid"}
            rows.append({"address": _address(max(reference + step, 0)), **row})
        return rows


def _address(number: int) -> str:
    return f"{number:#012x}"


def _row(plan: Plan, node: Node) -> dict[str, Any]:
    operands = ", ".join(plan.name_of(slot).removesuffix(":0") for slot in node.inputs)
    row: dict[str, Any] = {
        "instruction": f"{node.name} = {node.op}({operands})",
        "symbol": plan.function.trace.source_map.name,
    }
    if site := plan.sites[node]:
        row.update(location={"path": site.call.function.code.co_filename}, line=site.statement.line)
    return row
