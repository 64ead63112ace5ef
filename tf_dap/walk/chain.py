"""Joins stretches into one call, with gates between them that hand back to Python only when they must."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tf_dap.tf_internals import Tensors, execution
from tf_dap.walk import checksum, ops
from tf_dap.walk.cache import Cache
from tf_dap.walk.definition import Definition, Slot
from tf_dap.walk.drafts import Draft, add_constant, add_node, add_result
from tf_dap.walk.functions import Function
from tf_dap.walk.scope import Scope
from tf_dap.walk.stretch import CHECKSUM, Stretch, dtypes_of

_OUR_SCOPES = re.compile(r"tf_dap_link\d+/")
_BOOL, _INT32, _VARIANT = (dtype.as_datatype_enum for dtype in (tf.bool, tf.int32, tf.variant))


class Link(NamedTuple):
    stretch: Stretch
    gate: Stretch | None = None  # gives whether to halt after it. A stretch with a checksum halts if that is bad.


class Progress(NamedTuple):
    passed: int  # how many links got through their gate
    bundle: Any  # after a halt, what had been computed
    outputs: Tensors  # if all did


Outcome: TypeAlias = Progress | tf.errors.OpError


@dataclass(frozen=True)
class Chain:
    call: Stretch
    made: list[list[Slot]]  # up to the end of each link
    handles: dict[Slot, Slot]  # those among them, which never come back, and the arguments that they are

    def attempt(self, inputs: Tensors) -> Outcome:
        try:
            passed, bundle, *outputs = execution.call(self.call.name, inputs, len(self.call.outputs) + 2)
        except tf.errors.OpError as error:
            return error
        return Progress(int(passed), bundle, outputs)

    def attempt_in(self, scope: Scope) -> Outcome:
        return self.attempt([scope.value(slot) for slot in self.call.inputs])

    def settle(self, outcome: Outcome, scope: Scope) -> Progress:
        """Raises an error as the user's function would have. A halt fills the scope."""
        if isinstance(outcome, tf.errors.OpError):
            scope.reword(outcome, self.call.name, scope.plan.function.name)
            execution.reword(outcome, _OUR_SCOPES.sub("", outcome.message))
            raise outcome
        has_halted = outcome.passed < len(self.made)
        made = self.made[outcome.passed if has_halted else -1]
        scope.values.update({slot: scope.value(argument) for slot, argument in self.handles.items() if slot in made})
        if has_halted and (slots := [slot for slot in made if slot not in self.handles]):
            dtypes, shapes = dtypes_of(scope.plan.definition, slots), [tf.TensorShape(None)] * len(slots)
            values = tf.raw_ops.OptionalGetValue(optional=outcome.bundle, output_types=dtypes, output_shapes=shapes)
            scope.values.update(zip(slots, values, strict=True))
        return outcome


def cached(owner: Cache, key: Hashable, make: Callable[[], Chain | None]) -> Chain | None:
    """None while the executor in use could not run it."""
    return owner.cached(key, make) if execution.can_switch() else None


def join(function: Function, links: Sequence[Link], outputs: Sequence[Slot]) -> Chain | None:
    """None if a handle would have to come back, for a halt has no dummy to give in its place."""
    source = function.definition
    given = ([slot for slot in link.stretch.outputs if slot != CHECKSUM] for link in links)
    made = [list(dict.fromkeys(slots)) for slots in itertools.accumulate(given)]
    known = _handles_through_loops(function)
    handles = {slot: known[slot] for slot in made[-1] if slot in known and slot not in source.results}
    if any(source.dtypes[slot] == tf.resource and slot not in handles for slot in (*made[-1], *outputs)):
        return None
    writer = _Writer(source)
    for at, (link, slots) in enumerate(zip(links, made, strict=True)):
        writer.add_link(at, link, [slot for slot in slots if slot not in handles])
    function.own(call := writer.register(len(links), [slot for slot in outputs if slot not in handles]))
    return Chain(call, made, handles)


def _handles_through_loops(function: Function) -> dict[Slot, Slot]:
    """A loop gives back the variables that it uses, and its gradient takes them from there."""
    source, arguments = function.definition, dict[Slot, Slot]()
    for loop in (node for node in source.nodes if node.op in ops.WHILES):
        body = function.library[loop.bodies[1]].definition
        for index, (given, back) in enumerate(zip(loop.inputs, loop.outputs, strict=True)):
            is_unchanged = source.dtypes[back] == tf.resource and body.through_identities(body.results[index]) == index
            if is_unchanged and (argument := arguments.get(given, given)) < source.argument_count:
                arguments[back] = argument
    return arguments


class _Writer(Draft):
    """A gate is one Switch op, and what waits for its closed side does not run. An If would switch every tensor."""

    def __init__(self, source: Definition) -> None:
        super().__init__(source, "chain")
        self.proto.signature.is_stateful = True
        self._spellings: dict[Slot, str] = {}
        self._after: list[str] = []  # the control inputs of whatever comes next
        self._halts: list[tuple[str, str]] = []  # the count of links passed, and the bundle

    def add_link(self, at: int, link: Link, bundle: list[Slot]) -> None:
        stretch, name = link.stretch, f"tf_dap_link{at}"
        self.require(self._call(name, stretch, self._dtypes(stretch.outputs)))
        self._spellings.update({slot: f"{name}:output:{index}" for index, slot in enumerate(stretch.outputs)})
        self._after = [f"^{name}"]
        if link.gate:
            self._call(f"tf_dap_test{at}", link.gate, [_BOOL])
            halting, going_on = self._switch(f"tf_dap_test{at}:output:0")
        elif CHECKSUM in stretch.outputs:
            is_finite = add_node(self.proto, "IsFinite", [self._spellings[CHECKSUM]], T=checksum.DTYPE)
            going_on, halting = self._switch(f"{is_finite.name}:y:0")
        else:
            return
        self._halts.append((add_constant(self.proto, at, _INT32, [halting]), self._bundle(bundle, [halting])))
        self._after.append(going_on)

    def register(self, link_count: int, outputs: Sequence[Slot]) -> Stretch:
        counts, bundles = [count for count, _ in self._halts], [bundle for _, bundle in self._halts]
        self._result(_INT32, [add_constant(self.proto, link_count, _INT32, self._after), *counts])
        self._result(_VARIANT, [self._bundle([], self._after), *bundles])
        halted = [self._once(self._merge(_INT32, counts), _INT32)] if counts else []
        for slot, dtype in zip(outputs, self._dtypes(outputs), strict=True):
            value = add_node(self.proto, "Identity", [self._spell(slot), *self._after], T=dtype)
            self._result(dtype, [f"{value.name}:output:0", *(self._dummy(dtype, [halt]) for halt in halted)])
        execution.register(self.proto)
        return Stretch(self.proto.signature.name, self.inputs, list(outputs))

    def _spell(self, slot: Slot) -> str:
        """What no link has made is an argument."""
        if slot not in self._spellings:
            self._spellings[slot] = self.add_argument(slot)
        return self._spellings[slot]

    def _dtypes(self, slots: Sequence[Slot]) -> list[int]:
        return dtypes_of(self._source, slots)

    def _call(self, name: str, callee: Stretch, gives: list[int]) -> Any:
        inputs = [*map(self._spell, callee.inputs), *self._after]
        node = add_node(self.proto, "StatefulPartitionedCall", inputs, Tin=self._dtypes(callee.inputs), Tout=gives)
        node.name, node.attr["f"].func.name = name, callee.name
        return node

    def _switch(self, test: str) -> tuple[str, str]:
        """The control inputs for what runs only if it is true, and only if it is false."""
        name = add_node(self.proto, "Switch", [test, test], T=_BOOL).name
        return self._once(f"{name}:output_true:0", _BOOL), self._once(f"{name}:output_false:0", _BOOL)

    def _once(self, tensor: str, dtype: int) -> str:
        return f"^{add_node(self.proto, 'Identity', [tensor], T=dtype).name}"

    def _merge(self, dtype: int, choices: list[str]) -> str:
        if len(choices) == 1:
            return choices[0]
        node = add_node(self.proto, "Merge", choices, T=dtype)
        node.attr["N"].i = len(choices)
        return f"{node.name}:output:0"

    def _result(self, dtype: int, choices: list[str]) -> None:
        add_result(self.proto, self._merge(dtype, choices), dtype)

    def _bundle(self, slots: list[Slot], after: list[str]) -> str:
        if not slots:
            return f"{add_node(self.proto, 'OptionalNone', after).name}:optional:0"
        node = add_node(
            self.proto, "OptionalFromValue", [*map(self._spell, slots), *after], Toutput_types=self._dtypes(slots)
        )
        return f"{node.name}:optional:0"

    def _dummy(self, dtype: int, after: list[str]) -> str:
        return self._bundle([], after) if dtype == _VARIANT else add_constant(self.proto, [], dtype, after)
