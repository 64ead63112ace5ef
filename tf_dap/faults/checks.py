"""The two fault filters as checks that the graph makes before it writes."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_dap.engine.checks import Check, CheckInputs
from tf_dap.engine.plan import Plan
from tf_dap.faults import norms
from tf_dap.graph import ops
from tf_dap.graph.definition import Node, Slot
from tf_dap.graph.writer import FLOAT32, INT32, VARIANT, FunctionWriter


def can_be_nan(dtype: int | tf.DType) -> bool:
    kind = tf.as_dtype(dtype)
    return bool(kind.is_complex or (kind.is_floating and kind.size > 1))


def written_values(plan: Plan, node: Node) -> list[Slot]:
    """The floating-point tensors that an op would put into a variable."""
    definition, operands = plan.definition, node.inputs if ops.writes_variable(node.op) else []
    return [slot for slot in operands if can_be_nan(definition.dtypes[slot]) and slot not in definition.references]


def _results(plan: Plan, until: int) -> list[tuple[Slot, int]]:
    return [(plan.definition.results[index], until) for index in sorted(plan.used_results) if until == plan.end]


def _written_inside(plan: Plan, nodes: Sequence[Node]) -> list[Slot]:
    """The variables that calls, branches and loops write. What they write can be seen only afterwards."""
    return sorted({variable for node in nodes if node.bodies for variable in plan.state.writes.get(node, ())})


class _AllFinite(Check):
    """Halts if a NaN or Inf is about to be written or returned. It tests one sum, which may also just overflow."""

    def inputs(self, plan: Plan, start: int, until: int) -> CheckInputs:
        definition, nodes = plan.definition, list(plan.between(start, until))
        divisors, tensors = set(norms.divided_by(plan)), _results(plan, until)
        for node in nodes:
            # Inside a list or an optional, a value can no longer be tested.
            packs = not node.bodies and any(definition.dtypes[slot] == VARIANT for slot in node.outputs)
            read = node.inputs if packs else [*written_values(plan, node), *divisors.intersection(node.outputs)]
            tensors += [(slot, plan.index[node]) for slot in read]
        floats = (pair for pair in tensors if can_be_nan(definition.dtypes[pair[0]]))
        return CheckInputs(
            [pair for pair in floats if not definition.is_constant(pair[0])], _written_inside(plan, nodes)
        )

    def write(self, writer: FunctionWriter, tensors: Sequence[tuple[str, int]]) -> str | None:
        flat, axis, sums = writer.constant([-1], INT32), writer.constant(0, INT32), []
        for tensor, dtype in dict.fromkeys(pair for pair in tensors if can_be_nan(pair[1])):
            if tf.as_dtype(dtype).is_complex:
                real = tf.as_dtype(dtype).real_dtype.as_datatype_enum
                tensor, dtype = writer.op("ComplexAbs", [tensor], T=dtype, Tout=real), real
            if dtype != FLOAT32:
                tensor = writer.op("Cast", [tensor], SrcT=dtype, DstT=FLOAT32)
            tensor = writer.op("Reshape", [tensor, flat], T=FLOAT32, Tshape=INT32)
            sums.append(writer.op("Sum", [tensor, axis], T=FLOAT32, Tidx=INT32))
        if not sums:
            return None
        total = writer.op("AddN", sums, T=FLOAT32, N=len(sums))
        return writer.op("LogicalNot", [writer.op("IsFinite", [total], T=FLOAT32)])


class _NothingFails(Check):
    """Holds writes and effects back until all else has run, so that a failing op can be found by running again."""

    def inputs(self, plan: Plan, start: int, until: int) -> CheckInputs:
        state, nodes = plan.state, list(plan.between(start, until))
        changing = [node for node in nodes if state.changes(node)]
        tensors = [(slot, plan.index[node]) for node in changing for slot in node.inputs if slot in plan.used]
        values = [pair for pair in (*tensors, *_results(plan, until)) if plan.state.argument_behind(pair[0]) is None]
        asserting = [node for node in nodes if plan.may_assert(node) and node not in changing]
        return CheckInputs(values, _written_inside(plan, nodes), asserting) if changing else CheckInputs()

    def write(self, writer: FunctionWriter, tensors: Sequence[tuple[str, int]]) -> None:
        return None


ALL_FINITE, NOTHING_FAILS = _AllFinite(), _NothingFails()
