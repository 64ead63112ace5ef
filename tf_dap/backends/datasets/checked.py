"""A substitute for a function that tf.data calls, which makes the NaN check itself, and calls Python if that halts.

Python then runs the function a second time. So it must write nothing, and have no effect but random draws.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from tf_dap.backends.datasets import draws, instrumented
from tf_dap.backends.datasets.draws import RecordedDraws
from tf_dap.backends.datasets.instrumented import BODY, Substitute
from tf_dap.engine.checked_body import CheckedBody, compile_body
from tf_dap.engine.checks import Check
from tf_dap.engine.plan import Plan
from tf_dap.graph import ops
from tf_dap.graph.definition import Node
from tf_dap.graph.functions import Function
from tf_dap.graph.writer import BOOL, INT64, FunctionWriter, Typed, fresh_name
from tf_dap.tf_internals import Tensors, callbacks, execution


def qualifies(function: Function) -> bool:
    """Whether a `CheckedFunction` can stand for a function, which the engine may then have to run a second time."""
    return not Plan.of(function).state.writes and can_replay_effects(function)


def can_replay_effects(function: Function, also_recorded: Container[Node] = ()) -> bool:
    """Whether the engine can go through the effects of a call again after the graph has made it.

    They must only draw, or describe a dataset. XLA, a call that is not inlined, and a dataset whose own functions need
    substitutes also rule that out.
    """
    plan = Plan.of(function)
    if not plan.compiler.can_call_python:
        return False
    if any(each.has_source for each in function.pipelines) or any(node.op in ops.CALLS for node in plan.nodes):
        return False
    if any(_draws_inside(node, function) for node in plan.live):
        return False
    effects = plan.state.effects & plan.live
    return all(draws.is_recorded(node) or ops.makes_dataset(node.op) or node in also_recorded for node in effects)


def _draws_inside(node: Node, function: Function) -> bool:
    """Such a branch or loop would really run in a replay, so a value that the user then sets could not reach it."""
    return any(member.outline.draws for name in node.bodies for member in function.library[name].descendants())


class Element(NamedTuple):
    """A call that a substitute hands to Python."""

    arguments: Tensors
    device: str
    number: int
    draws: RecordedDraws  # those that the graph has made


def body_of(function: Function, check: Check | None) -> CheckedBody:
    plan = Plan.of(function)
    return compile_body(plan, plan.definition.results, (check,) if check else ())


class CheckingSubstitute(Substitute):
    """A substitute with If ops, each of which either calls Python or goes on with what the graph has."""

    def __init__(self, function: Function) -> None:
        super().__init__(function, fresh_name(f"{function.name}_halts"))
        self._writer = FunctionWriter(instrumented.with_signature(function, self.name))
        signature = self._writer.proto.signature
        self._arguments: list[Typed] = [(each.name, int(each.type)) for each in signature.input_arg]
        self._result_dtypes = [int(each.type) for each in signature.output_arg]
        self._callbacks: list[callbacks.Callback] = []

    def _write_choice(
        self,
        writer: FunctionWriter,
        halts: Sequence[str],
        for_python: Sequence[Typed],
        call: Callable[[Tensors, str], Tensors],
        for_graph: Sequence[Typed],
        write_passed: Callable[[FunctionWriter, Mapping[Typed, Typed]], Sequence[str]],
        control_inputs: Sequence[str] = (),
    ) -> list[str]:
        """Write an If op, whose outputs are the function's results.

        If a flag in `halts` is true, `call` is given `for_python`. `write_passed` writes the other branch, and is told
        what each tensor in `for_graph` is called there.
        """
        inputs = list(dict.fromkeys([*for_python, *for_graph]))
        halted = FunctionWriter.named(fresh_name(f"{self.name}_halted"))
        in_halted = {each: (halted.argument(each[1]), each[1]) for each in inputs}
        callback = callbacks.Callback(call, self._result_dtypes)
        instrumented.write_callback(halted, callback, [in_halted[each] for each in for_python])
        self._callbacks.append(callback)
        for index, dtype in enumerate(self._result_dtypes):
            halted.result(f"{BODY}:output:{index}", dtype)

        passed = FunctionWriter.named(fresh_name(f"{self.name}_passed"))
        in_passed = {each: (passed.argument(each[1]), each[1]) for each in inputs}
        for result, dtype in zip(write_passed(passed, in_passed), self._result_dtypes, strict=True):
            passed.result(passed.op("Identity", [result], T=dtype), dtype)
        self._register(halted.proto, passed.proto)

        choice = writer.node(
            "If",
            [writer.any_of(halts), *(tensor for tensor, _ in inputs), *control_inputs],
            Tcond=BOOL,
            Tin=[dtype for _, dtype in inputs],
            Tout=self._result_dtypes,
            then_branch=halted.proto.signature.name,
            else_branch=passed.proto.signature.name,
        )
        execution.lower_to_switch(choice)
        return [f"{choice.name}:output:{index}" for index in range(len(self._result_dtypes))]

    def _finish(self, results: Sequence[str]) -> None:
        proto = self._writer.proto
        for declared, result in zip(proto.signature.output_arg, results, strict=True):
            proto.ret[declared.name] = result
        self._register(proto)


class CheckedFunction(CheckingSubstitute):
    """Makes the NaN check, if it is given one, and calls Python on a halt or while it is switched on."""

    def __init__(self, function: Function, check: Check | None, call: Callable[[Element], Tensors]) -> None:
        super().__init__(function)
        self.checks_values = check is not None
        writer = self._writer
        body = body_of(function, check)
        definition = body.definition
        body_arguments = [self._arguments[slot][0] for slot in body.arguments]
        writer.inline(definition, body_arguments, "")
        names = definition.input_names_when_inlined(body_arguments, "")
        tensors = list(zip(names, definition.dtypes, strict=True))
        results = [tensors[slot] for slot in body.results]
        recorded = [node for node in definition.nodes if draws.is_recorded(node)]
        drawn = [tensors[slot] for slot in draws.slots_to_record(recorded)]
        argument_count = len(self._arguments)

        def call_python(given: Tensors, device: str) -> Tensors:
            remaining = iter(given)
            model_calls = int(next(remaining))
            arguments = [next(remaining) for _ in range(argument_count)]
            records = draws.records_of(recorded, remaining)
            return call(Element(arguments, device, model_calls + 1, RecordedDraws(function, records, [*remaining])))

        chosen = self._write_choice(
            writer,
            halts=[self._read_switch(writer), *(names[slot] for slot in body.flags)],
            for_python=[(self._count_call(writer), INT64), *self._arguments, *drawn, *results],
            call=call_python,
            for_graph=results,
            write_passed=lambda _, inside: [inside[each][0] for each in results],
            control_inputs=sorted(f"^{node.proto.name}" for node in definition.must_run),
        )
        self._finish(chosen)
