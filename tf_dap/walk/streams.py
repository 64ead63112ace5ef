"""Keeps the streams of seeded random ops in variables, so that any copy of an op draws what the original would.

Such an op holds a Philox counter in its kernel. The ops behind `tf.random.Generator` make the same numbers from a
counter in a variable. With those in their place, a whole function can run as one call until a breakpoint is set.
"""

from __future__ import annotations

import itertools
import re
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_dap.tf_internals import execution
from tf_dap.walk import named_variables, ops
from tf_dap.walk.definition import Node
from tf_dap.walk.drafts import add_constant
from tf_dap.walk.functions import Function
from tf_dap.walk.stretch import Stretch, compile_alone

Path = tuple[Node, ...]
"""The calls, branches and loops that lead to an op, and then that op. TensorFlow gives each its own kernel."""

_EQUIVALENTS = {
    "RandomUniform": "StatefulUniform",
    "RandomUniformInt": "StatefulUniformInt",
    "RandomStandardNormal": "StatefulStandardNormalV2",
    "TruncatedNormal": "StatefulTruncatedNormal",
}
_PHILOX = 1
_SUFFIX = re.compile(r"_with_streams_\d+")
_serials = itertools.count()
_spare_names: list[str] = []  # reused, because a variable with a name is never freed


def adopt(root: Function) -> None:
    """Before its first call. If an op has no equivalent, all stay kernels, and each call is split at them."""
    if _is_portable(root):
        of(root)
        root.has_portable_streams = True


def of(root: Function) -> Streams:
    streams = root.cached(("streams", execution.call_options()), lambda: Streams(root))
    streams.restart_with_kernels()
    return streams


def _is_portable(function: Function) -> bool:
    if not all(device.name.startswith("/device:CPU:") for device in tf.config.list_logical_devices()):
        return False  # the variable would pull the op off an accelerator, or off another machine
    nodes = [node for member in function.family for node in member.definition.nodes]
    if any(node.op == "ReduceDataset" and function.library[node.bodies[0]].is_seeded for node in nodes):
        return False
    return all(
        node.op in _EQUIVALENTS and not execution.is_colocated(node.proto)
        for node in nodes
        if ops.is_seeded(node.proto)
    )


class _Counter:
    def __init__(self, node: Node) -> None:
        self.name = _spare_names.pop() if _spare_names else f"tf_dap_stream_{next(_serials)}"
        weakref.finalize(self, _spare_names.append, self.name)
        self._start = [0, node.proto.attr["seed2"].i, node.proto.attr["seed"].i]

    def restart(self) -> None:
        named_variables.assign(self.name, self._start, tf.int64)


class Streams:
    def __init__(self, root: Function) -> None:
        self._root = root
        self._counters: dict[Path, _Counter] = {}
        self._kernel_epoch = -1
        self._lock = threading.Lock()
        self._whole = self._copy(root, ())

    def restart_with_kernels(self) -> None:
        """`tf.random.set_seed` drops all kernels, for one."""
        with self._lock:
            if self._kernel_epoch != (epoch := execution.kernel_epoch()):
                for counter in self._counters.values():
                    counter.restart()
                self._kernel_epoch = epoch

    def call_whole(self, inputs: Sequence[Any], output_count: int) -> Sequence[Any]:
        try:
            return execution.call(self._whole, inputs, output_count)
        except tf.errors.OpError as error:
            execution.reword(error, _SUFFIX.sub("", error.message))
            raise

    def alone(self, path: Path, function: Function) -> Stretch:
        counter = self._counters[path]
        return self._root.cached(
            counter, lambda: compile_alone(function.definition, path[-1], edit=lambda f: _replace(f, 0, counter))
        )

    def _copy(self, function: Function, path: Path) -> str:
        proto = execution.renamed_copy(function.definition.proto, f"{function.name}_with_streams_{next(_serials)}")
        for index, node in enumerate(function.definition.nodes):
            if ops.is_seeded(node.proto):
                _replace(proto, index, self._counters.setdefault((*path, node), _Counter(node)))
            bodies = (function.library[name] for name in node.bodies)
            if copies := {body.name: self._copy(body, (*path, node)) for body in bodies if body.is_seeded}:
                ops.rename_functions(proto.node_def[index], copies)
                if node.op in ops.WHILES:  # or a later pass could draw first
                    proto.node_def[index].attr["parallel_iterations"].i = 1
        execution.register(proto)
        self._root.own(Stretch(proto.signature.name, [], []))
        return str(proto.signature.name)


def _replace(function: Any, index: int, counter: _Counter) -> None:
    node = function.node_def[index]
    variable = named_variables.add_handle(function, counter.name, tf.int64, [3], named_variables.DEVICE)
    node.op, node.device = _EQUIVALENTS[node.op], named_variables.DEVICE
    node.input[:] = [variable, add_constant(function, _PHILOX, tf.int64.as_datatype_enum), *node.input]
    node.attr["dtype"].type = node.attr["Tout" if "Tout" in node.attr else "dtype"].type
    node.attr["shape_dtype"].type = node.attr["T"].type
    for name in ("seed", "seed2", "T", "Tout"):
        node.attr.pop(name, None)
