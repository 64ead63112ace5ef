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

_OUR_SCOPES = re.compile(r"tf_dap_(?:link\d+|gate)/(?:(?:then|else)/_\d+/)?")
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
    """None if a handle would have to leave a branch, for there is no dummy to give in its place."""
    made = [[slot for slot in link.stretch.outputs if slot != CHECKSUM] for link in links]
    bundles = [list(dict.fromkeys(slots)) for slots in itertools.accumulate(made)]
    if any(source.dtypes[slot] == tf.resource for slot in (*bundles[-1], *outputs)):
        return None
    writer = _Writer(source, links, list(outputs), bundles, owner)
    return Chain(writer.rest(0), bundles, [[source.dtypes[slot] for slot in slots] for slots in bundles])


class _Writer:
    def __init__(
        self, source: Definition, links: Sequence[Link], outputs: list[Slot], bundles: list[list[Slot]], owner: Cache
    ) -> None:
        self._source, self._links, self._outputs, self._bundles, self._owner = source, links, outputs, bundles, owner

    def rest(self, start: int, inputs: list[Slot] | None = None) -> Stretch:
        """The function that runs the links from `start` on."""
        inputs = self._needs(start) if inputs is None else inputs
        proto, names = self._function(inputs)
        after: list[str] = []
        for at in range(start, len(self._links)):
            stretch, gate = self._links[at]
            after = [self._call(proto, f"tf_dap_link{at}", stretch, names, after)]
            if gate or CHECKSUM in stretch.outputs:
                return self._branch(proto, inputs, names, at, after)
        passed = _constant(proto, len(self._links), tf.int32)
        return self._register(proto, inputs, [passed, _none(proto), *(names[slot] for slot in self._outputs)], after)

    def _needs(self, start: int) -> list[Slot]:
        needs: dict[Slot, None] = {}
        made: set[Slot] = set()
        for at, (stretch, gate) in enumerate(self._links[start:], start):
            needs.update({slot: None for slot in stretch.inputs if slot not in made})
            made.update(stretch.outputs)
            halting = (
                [*(gate.inputs if gate else ()), *self._bundles[at]] if gate or CHECKSUM in stretch.outputs else []
            )
            needs.update({slot: None for slot in halting if slot not in made})
        return list({**needs, **{slot: None for slot in self._outputs if slot not in made}})

    def _branch(self, proto: Any, inputs: list[Slot], names: dict[Slot, str], at: int, after: list[str]) -> Stretch:
        passed_on = list(dict.fromkeys([*self._needs(at + 1), *self._bundles[at]]))
        branches = [self._halt(at, passed_on).name, self.rest(at + 1, passed_on).name]
        if gate := self._links[at].gate:
            test = f"{self._call(proto, 'tf_dap_test', gate, dict(names), [], [tf.bool.as_datatype_enum])}:output:0"
        else:
            test, branches = "tf_dap_test:y:0", branches[::-1]
            proto.node_def.add(name="tf_dap_test", op="IsFinite", input=[names[CHECKSUM]]).attr[
                "T"
            ].type = checksum.DTYPE
        sources = [test, *(names[slot] for slot in passed_on), *(f"^{name}" for name in after)]
        node = proto.node_def.add(name="tf_dap_gate", op="If", input=sources)
        node.attr["Tcond"].type = tf.bool.as_datatype_enum
        node.attr["then_branch"].func.name, node.attr["else_branch"].func.name = branches
        execution.lower_when_run(node)
        _set_types(node, self._dtypes(passed_on), self._result_types())
        results = [f"tf_dap_gate:output:{index}" for index in range(len(self._outputs) + 2)]
        return self._register(proto, inputs, results, [*after, node.name])

    def _halt(self, at: int, inputs: list[Slot]) -> Stretch:
        proto, names = self._function(inputs)
        bundle = _none(proto)
        if self._bundles[at]:
            node = proto.node_def.add(
                name="bundle", op="OptionalFromValue", input=[names[slot] for slot in self._bundles[at]]
            )
            node.attr["Toutput_types"].list.type.extend(self._dtypes(self._bundles[at]))
            bundle = "bundle:optional:0"
        dummies = [
            _none(proto) if dtype == tf.variant else _constant(proto, [], dtype)
            for dtype in self._dtypes(self._outputs)
        ]
        return self._register(proto, inputs, [_constant(proto, at, tf.int32), bundle, *dummies], [])

    def _dtypes(self, slots: Sequence[Slot]) -> list[int]:
        return [checksum.DTYPE if slot == CHECKSUM else self._source.dtypes[slot] for slot in slots]

    def _result_types(self) -> list[int]:
        return [tf.int32.as_datatype_enum, tf.variant.as_datatype_enum, *self._dtypes(self._outputs)]

    def _function(self, inputs: list[Slot]) -> tuple[Any, dict[Slot, str]]:
        proto = execution.FunctionDef()
        proto.signature.name, proto.signature.is_stateful = f"{self._source.name}_chain_{next(_serials)}", True
        execution.copy_context(self._source.proto, proto)
        for index, (slot, dtype) in enumerate(zip(inputs, self._dtypes(inputs), strict=True)):
            proto.signature.input_arg.add(name=f"input_{slot}", type=dtype)
            if slot < self._source.argument_count:
                execution.copy_argument_shape(self._source.proto, slot, proto, index)
        return proto, {slot: f"input_{slot}" for slot in inputs}

    def _call(
        self,
        proto: Any,
        name: str,
        callee: Stretch,
        names: dict[Slot, str],
        after: list[str],
        types: list[int] | None = None,
    ) -> str:
        sources = [*(names[slot] for slot in callee.inputs), *(f"^{earlier}" for earlier in after)]
        node = proto.node_def.add(name=name, op="StatefulPartitionedCall", input=sources)
        node.attr["f"].func.name = callee.name
        _set_types(node, self._dtypes(callee.inputs), types or self._dtypes(callee.outputs))
        names.update({slot: f"{name}:output:{index}" for index, slot in enumerate(callee.outputs)})
        return name

    def _register(self, proto: Any, inputs: list[Slot], results: list[str], must_run: list[str]) -> Stretch:
        for index, (dtype, source) in enumerate(zip(self._result_types(), results, strict=True)):
            proto.ret[proto.signature.output_arg.add(name=f"output_{index}", type=dtype).name] = source
        proto.signature.control_output.extend(must_run)
        proto.control_ret.update({name: name for name in must_run})
        execution.register(proto)
        self._owner.own(made := Stretch(proto.signature.name, inputs, self._outputs))
        return made


def _set_types(node: Any, inputs: list[int], outputs: list[int]) -> None:
    for name, dtypes in (("Tin", inputs), ("Tout", outputs)):
        node.attr[name].list.SetInParent()
        node.attr[name].list.type.extend(dtypes)


def _constant(proto: Any, value: object, dtype: Any) -> str:
    node = proto.node_def.add(name=f"constant_{len(proto.node_def)}", op="Const")
    node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, dtype))
    node.attr["dtype"].type = node.attr["value"].tensor.dtype
    return f"{node.name}:output:0"


def _none(proto: Any) -> str:
    return f"{proto.node_def.add(name=f'none_{len(proto.node_def)}', op='OptionalNone').name}:optional:0"
