"""A substitute for a function that tf.data calls, which makes the NaN check itself, and calls Python if that halts.

Only a function without state qualifies, because Python then runs it a second time.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_dap.datasets import instrumented
from tf_dap.datasets.instrumented import BODY, Substitute
from tf_dap.engine.checks import Check
from tf_dap.engine.compiler import Job, compile_job
from tf_dap.engine.plan import Plan
from tf_dap.engine.subgraph import Sources
from tf_dap.graph import ops
from tf_dap.graph.definition import Definition
from tf_dap.graph.functions import Function
from tf_dap.graph.writer import BOOL, INT64, FunctionWriter
from tf_dap.tf_internals import Tensors, callbacks, execution
from tf_dap.tf_internals.execution import FunctionDef


def qualifies(function: Function) -> bool:
    """Whether a function can make the NaN check itself: it has no state, no XLA and no call that is not inlined."""
    plan = Plan.of(function)
    has_calls = any(node.op in ops.CALLS for node in plan.nodes)
    return not (plan.state.effects or plan.state.uses or function.pipelines or plan.under_xla or has_calls)


class CheckedFunction(Substitute):
    """Makes the NaN check, and calls Python on a halt or while it is switched on. It numbers the calls."""

    checks_for_nan = True

    def __init__(self, function: Function, check: Check, call: Callable[[Tensors, int], Tensors]) -> None:
        """`call` is given the arguments and the number of the call."""
        super().__init__(function, f"{function.name}_tf_dap_halts")
        signature = function.definition.proto.signature
        self._arguments = [each.type for each in signature.input_arg]
        self._results = [each.type for each in signature.output_arg]
        self._callback = callbacks.Callback(lambda given: call(given[1:], int(given[0]) + 1), self._results)
        instrumented.set_shared(f"{self.name}_calls", 0, tf.int64)
        self._register(self._branch("halted"), self._branch("passed"), self._checked(check))

    def _branch(self, kind: str) -> FunctionDef:
        """It takes the count, the arguments and the results."""
        writer = FunctionWriter(FunctionDef())
        writer.proto.signature.name = f"{self.name}_{kind}"
        given = [(writer.argument(dtype), dtype) for dtype in (INT64, *self._arguments)]
        results = [writer.op("Identity", [writer.argument(dtype)], T=dtype) for dtype in self._results]
        if kind == "halted":
            self._callback.describe(writer.proto.node_def.add(name=BODY), given)
            results = [f"{BODY}:output:{index}" for index in range(len(results))]
        for result, dtype in zip(results, self._results, strict=True):
            writer.result(result, dtype)
        return writer.proto

    def _checked(self, check: Check) -> FunctionDef:
        plan, writer = Plan.of(self.function), FunctionWriter(instrumented.with_signature(self.function, self.name))
        arguments = [each.name for each in writer.proto.signature.input_arg]
        job = Job(plan.end, tuple(plan.definition.results), checks=(check,), does_all=True, is_real=True)
        placeholders = Sources(dict.fromkeys(range(len(arguments)), tf.constant(0)))  # only a variable's would be read
        segment = compile_job(plan, placeholders, job)
        body = Definition(execution.definition_of(segment.name))
        outputs = writer.inline(body, [arguments[slot] for slot, _ in segment.inputs], "")
        halts = self._read_switch(writer)
        for flag in outputs[len(segment.outputs) :][: len(segment.checks)]:
            halts = writer.op("LogicalOr", [halts, flag])
        counter = writer.op("VarHandleOp", [], dtype=INT64, shape=[], shared_name=f"{self.name}_calls")
        count = writer.op("ResourceCountUpTo", [counter], limit=tf.int64.max, T=INT64)
        assertions = sorted(f"^{node.proto.name}" for node in body.must_run)
        choice = writer.node(
            "If",
            [halts, count, *arguments, *outputs[: len(self._results)], *assertions],
            Tcond=BOOL,
            Tin=[INT64, *self._arguments, *self._results],
            Tout=self._results,
            then_branch=f"{self.name}_halted",
            else_branch=f"{self.name}_passed",
        )
        choice.name = BODY
        execution.lower_to_switch(choice)
        return writer.proto
