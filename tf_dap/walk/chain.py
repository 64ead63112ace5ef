"""Joins stretches into one call, with gates between them that hand back to Python only when they must."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dap.tf_internals import execution
from tf_dap.walk import checksum
from tf_dap.walk.cache import Cache
from tf_dap.walk.definition import Definition, Slot
from tf_dap.walk.drafts import Draft, add_constant, add_node, add_result
from tf_dap.walk.scope import Scope
from tf_dap.walk.stretch import CHECKSUM, Stretch, dtypes_of

_OUR_SCOPES = re.compile(r"tf_dap_link\d+/")
_BOOL, _INT32, _VARIANT = (dtype.as_datatype_enum for dtype in (tf.bool, tf.int32, tf.variant))


class Link(NamedTuple):
    stretch: Stretch
    gate: Stretch | None = None  # gives whether to halt after it. A stretch with a checksum halts if that is bad.


@dataclass(frozen=True)
class Chain:
    call: Stretch
    bundles: list[list[Slot]]  # what a halt after each link brings back
    dtypes: list[list[int]]

    def run(self, scope: Scope) -> tuple[int, Sequence[Any]]:
        """How many links passed their gate, and if that is all of them, the outputs. A halt fills the scope."""
        inputs = [scope.value(slot) for slot in self.call.inputs]
        try:
            passed, bundle, *outputs = scope.call(
                self.call.name, inputs, len(self.call.outputs) + 2, scope.plan.function.name
            )
        except tf.errors.OpError as error:
            execution.reword(error, _OUR_SCOPES.sub("", error.message))
            raise
        if (count := int(passed)) < len(self.bundles):
            shapes = [tf.TensorShape(None)] * len(self.dtypes[count])
            if shapes:
                values = tf.raw_ops.OptionalGetValue(
                    optional=bundle, output_types=self.dtypes[count], output_shapes=shapes
                )
                scope.values.update(zip(self.bundles[count], values, strict=True))
        return count, outputs


def cached(owner: Cache, key: Hashable, make: Callable[[], Chain | None]) -> Chain | None:
    """None while the executor in use could not run it."""
    return owner.cached(key, make) if execution.can_switch() else None


def join(source: Definition, links: Sequence[Link], outputs: Sequence[Slot], owner: Cache) -> Chain | None:
    """None if a handle would have to come back, for a halt has no dummy to give in its place."""
    made = [[slot for slot in link.stretch.outputs if slot != CHECKSUM] for link in links]
    bundles = [list(dict.fromkeys(slots)) for slots in itertools.accumulate(made)]
    if any(source.dtypes[slot] == tf.resource for slot in (*bundles[-1], *outputs)):
        return None
    writer = _Writer(source)
    for at, (link, bundle) in enumerate(zip(links, bundles, strict=True)):
        writer.add_link(at, link, bundle)
    owner.own(call := writer.register(len(links), outputs))
    return Chain(call, bundles, [[source.dtypes[slot] for slot in slots] for slots in bundles])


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
