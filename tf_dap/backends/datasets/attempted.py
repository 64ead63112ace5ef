"""A substitute for a function that tf.data calls, which calls Python only for an element in which an op fails.

It goes through the function's rounds (`rounds.py`). A catcher attempts the ops that are safe to run twice. The draws
are the substitute's own, so each iterator has the random streams of a plain run. So are the updates of seeds
(`seeds.py`) and the calls of the user's Python (`python_calls.py`).

If a round gives no results, the engine runs the function with the same arguments, the seeds as they were, and the
numbers drawn so far. So the stop comes while tf.data still waits for the element, and the user can repair it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_dap.backends.datasets import checked, draws, python_calls, rounds, seeds
from tf_dap.backends.datasets.catching import Attempt, Catchers, RunOnWorker
from tf_dap.backends.datasets.checked import CheckingSubstitute, Element
from tf_dap.backends.datasets.draws import RecordedDraws
from tf_dap.backends.datasets.python_calls import GuardedCall
from tf_dap.backends.datasets.rounds import Round
from tf_dap.backends.datasets.seeds import SeedUpdates
from tf_dap.engine import variables
from tf_dap.engine.checked_body import CheckedBody
from tf_dap.engine.checks import Check
from tf_dap.engine.plan import Plan
from tf_dap.graph import ops, placement
from tf_dap.graph.definition import Definition, Node, Slot
from tf_dap.graph.functions import Function
from tf_dap.graph.writer import BOOL, INT64, RESOURCE, VARIANT, FunctionWriter, Typed, fresh_name
from tf_dap.tf_internals import Tensors, execution, pipelines


def make(
    function: Function, check: Check | None, call: Callable[[Element], Tensors], on_worker: RunOnWorker | None
) -> AttemptedFunction | None:
    """None if the function cannot be attempted in the graph.

    Catchers need `on_worker`. Without it there are none, and an op's error goes straight to tf.data.
    """
    if not _qualifies(function):
        return None
    body = checked.body_of(function, check)
    seed_updates = seeds.updates_in(body.definition)
    if seed_updates is None:
        return None
    plan = Plan.of(function)

    def can_hand_on(slot: Slot) -> bool:
        """Grappler rewrites nothing across two rounds, which matters only to floating-point numbers."""
        dtype = tf.as_dtype(body.definition.dtypes[slot])
        if not (dtype.is_floating or dtype.is_complex):
            return True
        original = plan.definition.slots.get(body.definition.input_names[slot])
        return original is not None and plan.fusion.is_safe_to_read(original)

    divided = rounds.divide(body.definition, [*body.results, *body.flags], can_hand_on, seed_updates.nodes)
    try:
        made = AttemptedFunction(function, body, seed_updates, divided, call, on_worker)
    except tf.errors.OpError:  # an op has no kernel, say. The engine will meet that error, and stop for it.
        return None
    made.checks_values = check is not None
    return made


def _qualifies(function: Function) -> bool:
    """Whether a catcher would meet each error of a function, and the engine can then go through the call again."""
    if pipelines.runs_on_accelerator(function.definition.proto):
        return False
    if any(member.outline.jit for member in function.family):  # XLA raises no error for a bad index
        return False
    plan = Plan.of(function)
    # Any other call of Python is an effect that cannot be replayed, so a function that qualifies guards them all.
    guarded = {node for node in plan.nodes if python_calls.can_guard(node, plan.definition)}
    reads_variables = _reads_variables(plan)
    if reads_variables and guarded:  # Python may have written the variable before a replay reads it
        return False
    if reads_variables and placement.accelerators():  # a catcher would look for the variable on the CPU
        return False
    return all(node.op in seeds.WRITES for node in plan.state.writes) and checked.can_replay_effects(function, guarded)


def _reads_variables(plan: Plan) -> bool:
    """Whether a function reads a variable that it does not write, and that is thus no seed. A table does not count."""
    library = plan.function.library
    for node, used in plan.state.uses.items():
        inner = (member for name in node.bodies for member in library[name].family)
        op_types = {node.op}.union(*(member.outline.op_types for member in inner))
        reads = any(op in ops.READS and not op.startswith("Lookup") for op in op_types)
        if reads and not used <= plan.state.written_arguments:
            return True
    return False


class _Known(NamedTuple):
    """The tensors that one function of the substitute has so far."""

    model_calls: Typed
    arguments: list[Typed]
    slots: dict[Slot, Typed]  # of the body
    old_seeds: list[Typed]  # what the seeds' variables held when the call began
    drawn: list[Node]  # the draws that have run
    tickets: dict[Node, Typed]  # of the calls of Python among the latest draws

    def tensors(self) -> list[Typed]:
        return [self.model_calls, *self.arguments, *self.slots.values(), *self.old_seeds]

    def inside(self, branch: Mapping[Typed, Typed]) -> _Known:
        """The same, under the names that they have in a branch that goes on. All tickets were 0 there."""
        slots = {slot: branch[tensor] for slot, tensor in self.slots.items()}
        arguments = [branch[tensor] for tensor in self.arguments]
        old_seeds = [branch[tensor] for tensor in self.old_seeds]
        return _Known(branch[self.model_calls], arguments, slots, old_seeds, list(self.drawn), tickets={})

    def names(self, slots: Sequence[Slot]) -> list[str]:
        return [self.slots[slot][0] for slot in slots]


class _Handover(NamedTuple):
    """Gives the engine an element that the graph has begun. It knows what the graph has done up to one If op."""

    function: Function
    argument_count: int
    seed_arguments: list[int]  # the indices of the seeds' handles
    drawn: list[Node]
    guards: dict[Node, GuardedCall]  # of the calls of Python that may have failed
    run_element: Callable[[Element], Tensors]

    def tensors_of(self, known: _Known) -> list[Typed]:
        """What the graph must give to `call`."""
        recorded = [known.slots[slot] for slot in draws.slots_to_record(self.drawn)]
        return [known.model_calls, *known.arguments, *known.old_seeds, *recorded, *known.tickets.values()]

    def call(self, tensors: Tensors, device: str) -> Tensors:
        remaining = iter(tensors)
        model_calls = int(next(remaining))
        arguments = [next(remaining) for _ in range(self.argument_count)]
        for index in self.seed_arguments:  # the real variable has been moved on
            arguments[index] = variables.copy(arguments[index], next(remaining))
        records = draws.records_of(self.drawn, remaining)
        with contextlib.ExitStack() as failures:
            for node, guard in self.guards.items():
                if ticket := int(next(remaining)):
                    del records[node.proto.name]
                    failures.enter_context(guard.failing_again(ticket))
            recorded = RecordedDraws(self.function, records, results=None)
            return self.run_element(Element(arguments, device, model_calls + 1, recorded))


class AttemptedFunction(CheckingSubstitute):
    """Calls Python if an op fails, if the NaN check halts where the body has one, or while it is switched on.

    After each round that may fail there is an If op, whose one branch calls Python. The other has all further rounds.
    """

    def __init__(
        self,
        function: Function,
        body: CheckedBody,
        seed_updates: SeedUpdates,
        divided: list[Round],
        call: Callable[[Element], Tensors],
        on_worker: RunOnWorker | None,
    ) -> None:
        super().__init__(function)
        self.checks_errors = on_worker is not None
        self._body = body
        self._rounds = divided
        self._call = call
        self._on_worker = on_worker
        self._catchers: list[Catchers] = []  # held, since the graph finds them by name
        self._seed_updates = seed_updates
        self._guards = {node: GuardedCall(node) for node in body.definition.nodes if node.op in ops.PYTHON_CALLS}
        writer = self._writer
        slots = {slot: self._arguments[argument] for slot, argument in enumerate(body.arguments)}
        known = _Known((self._count_call(writer), INT64), self._arguments, slots, old_seeds=[], drawn=[], tickets={})
        self._write_seed_updates(writer, known)
        self._finish(self._write_rounds(writer, known))

    def _write_seed_updates(self, writer: FunctionWriter, known: _Known) -> None:
        """Write the ops that move the seeds on. `known` gets the old seeds, and what the rounds take from those ops."""
        definition = self._body.definition
        updates = self._seed_updates
        handles = {}
        for slot, dtype in updates.dtypes.items():
            handle, _ = known.slots[slot]
            old_seed = writer.op("ReadVariableOp", [handle], dtype=dtype)
            known.old_seeds.append((old_seed, dtype))
            # The user's ops get the handle only after that read.
            handles[slot] = writer.op("Identity", [handle, writer.after(old_seed, dtype)], T=RESOURCE)

        names = _copy_nodes(writer, definition, updates.nodes, handles, "seeds/")
        for copy in list(writer.proto.node_def):
            if copy.op in seeds.WRITES:
                writer.require(copy)

        wanted = {slot for each in self._rounds for slot in each.inputs} - known.slots.keys()
        for slot in sorted(wanted & names.keys()):
            known.slots[slot] = (names[slot], definition.dtypes[slot])

    def _write_rounds(self, writer: FunctionWriter, known: _Known) -> list[str]:
        """Write all rounds, and return the function's results.

        A user who steps through an element must come to a call of Python before that has run. So the switch is then
        read first too, unless that would take seeded draws from the graph.
        """
        if not self._guards or self.function.is_seeded:
            return self._write_from(0, writer, known)
        halts = [self._read_switch(writer)]
        return self._unless(halts, writer, known, [], lambda branch, inner, _: self._write_from(0, branch, inner))

    def _write_from(self, index: int, writer: FunctionWriter, known: _Known) -> list[str]:
        """Write a round and all that follows it, and return the function's results."""
        current = self._rounds[index]
        definition = self._body.definition
        if self._on_worker and current.may_fail(definition):
            return self._write_attempt(index, writer, known, self._on_worker)
        inputs = dict(zip(current.inputs, known.names(current.inputs), strict=True))
        prefix = f"round_{index}/"
        names = _copy_nodes(writer, definition, current.nodes, inputs, prefix)
        awaited = _waiting_for(current, definition, prefix)
        known.slots.update((slot, (names[slot], definition.dtypes[slot])) for slot in current.outputs)
        if current.draws:
            return self._write_draws(index, writer, known, awaited)
        is_switched_on = writer.op("Identity", [self._read_switch(writer), *awaited], T=BOOL)
        halts = [is_switched_on, *known.names(self._body.flags)]
        return self._unless(halts, writer, known, [], lambda _, inner, _given: inner.names(self._body.results))

    def _write_attempt(self, index: int, writer: FunctionWriter, known: _Known, on_worker: RunOnWorker) -> list[str]:
        """Like `_write_from`, for a round that needs a catcher.

        The switch is read only in the last round, so that all the draws for an element are the graph's.
        """
        current = self._rounds[index]
        dtypes = [self._body.definition.dtypes[slot] for slot in current.outputs]
        inputs = [known.model_calls, *(known.slots[slot] for slot in current.inputs)]
        catchers = Catchers(fresh_name(self.name), self._attempt_of(current, inputs), on_worker)
        self._catchers.append(catchers)
        outcome = catchers.write_call(writer, known.model_calls[0], [name for name, _ in inputs])
        halts = [writer.op("LogicalNot", [writer.op("OptionalHasValue", [outcome])])]
        if not current.draws:
            halts.append(self._read_switch(writer))

        def go_on(branch: FunctionWriter, inner: _Known, given: list[str]) -> list[str]:
            _, *values = branch.values_in(given[0], [INT64, *dtypes])
            typed_values = zip(values, dtypes, strict=True)
            inner.slots.update(zip(current.outputs, typed_values, strict=True))
            return self._write_draws(index, branch, inner) if current.draws else inner.names(self._body.results)

        return self._unless(halts, writer, known, [(outcome, VARIANT)], go_on)

    def _write_draws(self, index: int, writer: FunctionWriter, known: _Known, after: Sequence[str] = ()) -> list[str]:
        """Write the draws of a round and all that follows them, and return the function's results."""
        definition = self._body.definition
        for draw in self._rounds[index].draws:
            copy = writer.copy(draw.proto, [*known.names(draw.inputs), *after])
            if draw in self._guards:
                self._guards[draw].rewrite(copy)
                known.tickets[draw] = (self._guards[draw].ticket, INT64)
            known.slots.update((slot, (definition.input_names[slot], definition.dtypes[slot])) for slot in draw.outputs)
            known.drawn.append(draw)
        if not known.tickets:
            return self._write_from(index + 1, writer, known)
        halts = [writer.op("Cast", [ticket], SrcT=INT64, DstT=BOOL) for ticket, _ in known.tickets.values()]
        return self._unless(
            halts, writer, known, [], lambda branch, inner, _: self._write_from(index + 1, branch, inner)
        )

    def _unless(
        self,
        halts: Sequence[str],
        writer: FunctionWriter,
        known: _Known,
        given: Sequence[Typed],
        go_on: Callable[[FunctionWriter, _Known, list[str]], list[str]],
    ) -> list[str]:
        """Write an If op that calls Python on a halt. `go_on` writes its other branch, which also takes `given`."""
        seed_arguments = [self._body.arguments[slot] for slot in self._seed_updates.handles]
        guards = {node: self._guards[node] for node in known.tickets}
        handover = _Handover(self.function, len(known.arguments), seed_arguments, list(known.drawn), guards, self._call)

        def write_passed(branch: FunctionWriter, inside: Mapping[Typed, Typed]) -> list[str]:
            return go_on(branch, known.inside(inside), [inside[each][0] for each in given])

        for_python = handover.tensors_of(known)
        return self._write_choice(writer, halts, for_python, handover.call, [*known.tensors(), *given], write_passed)

    def _attempt_of(self, current: Round, inputs: Sequence[Typed]) -> Attempt:
        """The first input and result is the number of earlier calls, since an optional cannot hold an empty list."""
        definition = self._body.definition
        flags = [] if current.draws else self._body.flags

        def write(writer: FunctionWriter, given: list[str], start: str) -> tuple[list[Typed], list[str]]:
            prefix = "attempt/"
            round_inputs = dict(zip(current.inputs, given[1:], strict=True))
            names = _copy_nodes(writer, definition, current.nodes, round_inputs, prefix, [start])
            control_inputs = _waiting_for(current, definition, prefix)
            for draw in current.rehearsed:
                copy = writer.copy(draw.proto, [*(names[slot] for slot in draw.inputs), start], prefix)
                control_inputs.append(f"^{copy.name}")
            if flags:
                is_sound = writer.op("LogicalNot", [writer.any_of(names[slot] for slot in flags)])
                control_inputs.append(f"^{writer.node('Assert', [is_sound, is_sound], T=[BOOL]).name}")
            results = [(names[slot], definition.dtypes[slot]) for slot in current.outputs]
            return [(given[0], INT64), *results], control_inputs

        return Attempt([dtype for _, dtype in inputs], write, is_flat=all(map(_is_flat, current.nodes)))


def _copy_nodes(
    writer: FunctionWriter,
    definition: Definition,
    nodes: Sequence[Node],
    inputs: Mapping[Slot, str],
    prefix: str,
    start: Sequence[str] = (),
) -> dict[Slot, str]:
    """Copy some nodes, and return the input name of each tensor that they take or give.

    An op that has only constants to wait for gets the control inputs in `start`.
    """
    names = dict(inputs)
    copied: set[Node] = set()
    for node in nodes:
        control_inputs = [f"^{prefix}{earlier.proto.name}" for earlier in node.after if earlier in copied]
        if node.op != "Const" and all(map(definition.is_constant, node.inputs)):
            control_inputs += start
        copy = writer.copy(node.proto, [*(names[slot] for slot in node.inputs), *control_inputs], prefix)
        execution.rename_colocations(copy, prefix)
        names.update((slot, prefix + definition.input_names[slot]) for slot in node.outputs)
        copied.add(node)
    return names


def _waiting_for(current: Round, definition: Definition, prefix: str) -> list[str]:
    """Control inputs for the copies of a round's nodes that must run although no tensor needs them, such as Assert."""
    awaited = {node for draw in current.draws for node in draw.after} | definition.must_run
    return [f"^{prefix}{node.proto.name}" for node in current.nodes if node in awaited]


def _is_flat(node: Node) -> bool:
    """Whether an op is on the function's own device, and runs no function."""
    runs_function = ops.function_attributes(node.proto) and not ops.is_pipeline(node.op)
    return not (runs_function or node.proto.device)
