"""Joins stretches into one call, with gates between them that hand back to Python only when they must."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from tf_dap.tf_internals import execution
from tf_dap.walk import checksum
from tf_dap.walk.cache import Cache
from tf_dap.walk.definition import Definition, Slot
from tf_dap.walk.scope import Scope
from tf_dap.walk.stretch import CHECKSUM, Stretch

_OUR_SCOPES = re.compile(r"tf_dap_link\d+/")
_BOOL, _INT32, _VARIANT = (dtype.as_datatype_enum for dtype in (tf.bool, tf.int32, tf.variant))
_serials = itertools.count()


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


class _Writer:
    """A gate is one Switch op, and what waits for its closed side does not run. An If would switch every tensor."""

    def __init__(self, source: Definition) -> None:
        self._source = source
        self._proto = execution.FunctionDef()
        self._proto.signature.name, self._proto.signature.is_stateful = f"{source.name}_chain_{next(_serials)}", True
        execution.copy_context(source.proto, self._proto)
        self._inputs: list[Slot] = []
        self._spellings: dict[Slot, str] = {}
        self._after: list[str] = []  # the control inputs of whatever comes next
        self._halts: list[tuple[str, str]] = []  # the count of links passed, and the bundle

    def add_link(self, at: int, link: Link, bundle: list[Slot]) -> None:
        stretch, name = link.stretch, f"tf_dap_link{at}"
        self._call(name, stretch, self._dtypes(stretch.outputs))
        self._spellings.update({slot: f"{name}:output:{index}" for index, slot in enumerate(stretch.outputs)})
        self._proto.signature.control_output.append(name)
        self._proto.control_ret[name] = name
        self._after = [f"^{name}"]
        if link.gate:
            self._call(f"tf_dap_test{at}", link.gate, [_BOOL])
            halting, going_on = self._switch(f"tf_dap_test{at}:output:0")
        elif CHECKSUM in stretch.outputs:
            is_finite = self._node("IsFinite", [self._spellings[CHECKSUM]], T=checksum.DTYPE)
            going_on, halting = self._switch(f"{is_finite.name}:y:0")
        else:
            return
        self._halts.append((self._constant(at, _INT32, [halting]), self._bundle(bundle, [halting])))
        self._after.append(going_on)

    def register(self, link_count: int, outputs: Sequence[Slot]) -> Stretch:
        counts, bundles = [count for count, _ in self._halts], [bundle for _, bundle in self._halts]
        self._result(_INT32, [self._constant(link_count, _INT32, self._after), *counts])
        self._result(_VARIANT, [self._bundle([], self._after), *bundles])
        halted = [self._once(self._merge(_INT32, counts), _INT32)] if counts else []
        for slot, dtype in zip(outputs, self._dtypes(outputs), strict=True):
            value = self._node("Identity", [self._spell(slot), *self._after], T=dtype)
            self._result(dtype, [f"{value.name}:output:0", *(self._dummy(dtype, [halt]) for halt in halted)])
        execution.register(self._proto)
        return Stretch(self._proto.signature.name, self._inputs, list(outputs))

    def _spell(self, slot: Slot) -> str:
        """What no link has made is an argument."""
        if slot not in self._spellings:
            self._spellings[slot] = f"input_{slot}"
            self._proto.signature.input_arg.add(name=f"input_{slot}", type=self._source.dtypes[slot])
            if slot < self._source.argument_count:
                execution.copy_argument_shape(self._source.proto, slot, self._proto, len(self._inputs))
            self._inputs.append(slot)
        return self._spellings[slot]

    def _dtypes(self, slots: Sequence[Slot]) -> list[int]:
        return [checksum.DTYPE if slot == CHECKSUM else self._source.dtypes[slot] for slot in slots]

    def _node(self, op: str, inputs: Sequence[str], **types: int | list[int]) -> Any:
        node = self._proto.node_def.add(name=f"tf_dap_{len(self._proto.node_def)}", op=op, input=inputs)
        for name, given in types.items():
            if isinstance(given, list):
                node.attr[name].list.SetInParent()
                node.attr[name].list.type.extend(given)
            else:
                node.attr[name].type = given
        return node

    def _call(self, name: str, callee: Stretch, gives: list[int]) -> None:
        inputs = [*map(self._spell, callee.inputs), *self._after]
        node = self._node("StatefulPartitionedCall", inputs, Tin=self._dtypes(callee.inputs), Tout=gives)
        node.name, node.attr["f"].func.name = name, callee.name

    def _switch(self, test: str) -> tuple[str, str]:
        """The control inputs for what runs only if it is true, and only if it is false."""
        name = self._node("Switch", [test, test], T=_BOOL).name
        return self._once(f"{name}:output_true:0", _BOOL), self._once(f"{name}:output_false:0", _BOOL)

    def _once(self, tensor: str, dtype: int) -> str:
        return f"^{self._node('Identity', [tensor], T=dtype).name}"

    def _merge(self, dtype: int, choices: list[str]) -> str:
        if len(choices) == 1:
            return choices[0]
        node = self._node("Merge", choices, T=dtype)
        node.attr["N"].i = len(choices)
        return f"{node.name}:output:0"

    def _result(self, dtype: int, choices: list[str]) -> None:
        name = f"output_{len(self._proto.ret)}"
        self._proto.signature.output_arg.add(name=name, type=dtype)
        self._proto.ret[name] = self._merge(dtype, choices)

    def _constant(self, value: object, dtype: int, after: list[str]) -> str:
        node = self._node("Const", after, dtype=dtype)
        node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
        return f"{node.name}:output:0"

    def _bundle(self, slots: list[Slot], after: list[str]) -> str:
        if not slots:
            return f"{self._node('OptionalNone', after).name}:optional:0"
        node = self._node("OptionalFromValue", [*map(self._spell, slots), *after], Toutput_types=self._dtypes(slots))
        return f"{node.name}:optional:0"

    def _dummy(self, dtype: int, after: list[str]) -> str:
        return self._bundle([], after) if dtype == _VARIANT else self._constant([], dtype, after)
