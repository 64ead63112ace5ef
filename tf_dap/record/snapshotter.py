"""Takes snapshots of values, without running any code of the user's and without making ops."""

from __future__ import annotations

import collections
import enum
import itertools
import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dap.record.frameworks import is_framework_module
from tf_dap.source_map.events import SourceMap
from tf_dap.source_map.snapshots import (
    ABSENT,
    Handle,
    Instance,
    Items,
    Ref,
    Snapshot,
    Unknown,
    cell_value,
    has_tensors,
    instance_dict,
    stored_attribute,
)
from tf_dap.tf_internals import graphs, replicas, sessions

MAX_ITEMS = 50_000
MAX_ARRAY_BYTES = 1 << 20
MAX_NESTED_VALUES = 2_000  # containers and objects under one name
MAX_DEPTH = 8

_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, enum.Enum, np.generic, np.dtype),
    *(graphs.EagerTensor, tf.DType, tf.TensorShape, tf.TypeSpec, Unknown),
)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_BUNDLES = (tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices)  # as arguments, they would be freed after the trace


@dataclass(slots=True)
class _Seen:
    """The last snapshot of a container, and the items that it was taken from."""

    container: object  # keeps its id from being reused
    items: list[object]
    snapshot: Items
    settled: bool  # no item can change in place


class Snapshotter:
    """Serves one trace. Values that have not changed since the last line share their snapshot."""

    def __init__(self, source_map_of: Callable[[Any], SourceMap]) -> None:
        self._source_map_of = source_map_of
        self._takers: dict[type, Callable[[Any, int], Snapshot]] = {}
        self._refs: dict[int, tuple[object, Ref]] = {}
        self._containers: dict[int, _Seen] = {}
        self._instances: dict[int, Instance] = {}
        self._arrays: dict[int, Any] = {}
        self._open: set[int] = set()
        self._mentioned: frozenset[str] = frozenset()
        self._budget = 0

    def take(self, values: Mapping[str, object], mentioned: frozenset[str]) -> dict[str, Snapshot]:
        """`mentioned` are the attribute names that the function uses, whose values it may bake in."""
        self._mentioned = mentioned
        snapshots = {}
        for name, value in values.items():
            self._budget = MAX_NESTED_VALUES
            snapshots[name] = self._take(value, 0)
        return snapshots

    def finish(self) -> None:
        """Keep only the objects that the trace made and nothing else holds."""
        handles = [i.handle for i in self._instances.values() if not (i.has_tensors and issubclass(i.kind, _BUNDLES))]
        self._refs, self._containers, self._instances, self._arrays = {}, {}, {}, {}
        shared = [handle for handle in handles if sys.getrefcount(handle.strong) > 2]  # the handle's, and this call's
        outliving = {id(handle.strong) for handle in shared}
        bound = [handle for handle in handles if not outliving.isdisjoint(map(id, _bound_to(handle.strong)))]
        for handle in {*shared, *bound}:
            handle.weaken()

    def _take(self, value: object, depth: int) -> Snapshot:
        kind = type(value)
        if kind not in self._takers:
            self._takers[kind] = self._taker_for(kind)
        return self._takers[kind](value, depth)

    def _taker_for(self, kind: type) -> Callable[[Any, int], Snapshot]:
        if issubclass(kind, graphs.SymbolicTensor):
            return self._tensor
        if issubclass(kind, tf.Variable):
            return self._variable
        if issubclass(kind, _IMMUTABLE):
            return lambda value, depth: value
        if kind in graphs.WRAPPED_CONTAINERS or issubclass(kind, _CONTAINERS):
            return self._container
        return self._array if kind is np.ndarray else self._object

    def _tensor(self, tensor: Any, depth: int) -> Ref:
        if id(tensor) not in self._refs:
            self._refs[id(tensor)] = (
                tensor,
                Ref(self._source_map_of(tensor.graph).serial, tensor.name, is_scalar=graphs.is_scalar(tensor)),
            )
        return self._refs[id(tensor)][1]

    def _variable(self, variable: Any, depth: int) -> Snapshot:
        holder = sessions.variable_op(variable)
        if not holder:
            return self._object(variable, depth)
        return Ref(self._source_map_of(holder.graph).serial, holder.name, is_variable=True)

    def _array(self, array: Any, depth: int) -> Snapshot:
        if array.nbytes > MAX_ARRAY_BYTES or array.dtype.hasobject:
            return self._instance(array, {}, too_large=True)
        last = self._arrays.get(id(array))
        if last is None or (last.shape, last.dtype, last.tobytes()) != (array.shape, array.dtype, array.tobytes()):
            last = self._arrays[id(array)] = array.copy()
            last.flags.writeable = False
        return last

    def _enter(self, value: object, depth: int) -> bool:
        if self._budget <= 0 or depth > MAX_DEPTH or id(value) in self._open:
            return False
        self._budget -= 1
        self._open.add(id(value))
        return True

    def _container(self, container: Any, depth: int) -> Snapshot:
        kind, items = _unpack(container)
        if items is None or not self._enter(container, depth):
            return self._instance(container, {}, too_large=True)
        seen = self._containers.get(id(container))
        unchanged = len(seen.items) if seen and seen.settled and _starts_with(items, seen.items) else 0
        is_dict = issubclass(kind, dict)
        fresh = [
            item if is_dict and index % 2 == 0 else self._take(item, depth + 1)
            for index, item in enumerate(items[unchanged:], unchanged)
        ]
        self._open.discard(id(container))
        tensors = any(map(has_tensors, fresh))
        if seen and unchanged:
            if not fresh:
                return seen.snapshot
            log, tensors = seen.snapshot.log, tensors or seen.snapshot.has_tensors
            log.extend(fresh)
        elif seen and len(fresh) == seen.snapshot.length and _starts_with(fresh, seen.snapshot.log):
            return seen.snapshot
        else:
            log = fresh
        snapshot = Items(kind, log, len(items), tensors)
        self._containers[id(container)] = _Seen(container, items, snapshot, all(map(_is_settled, fresh)))
        return snapshot

    def _object(self, value: Any, depth: int) -> Instance:
        kind = type(value)
        if issubclass(kind, (FunctionType, MethodType)) or not self._enter(value, depth):
            return self._instance(value, {})
        attributes = {}
        is_namespace = issubclass(kind, (type, ModuleType))
        if not (is_namespace and is_framework_module(_module_name(value))):
            for name in self._mentioned:
                if (found := stored_attribute(value, name)) is not ABSENT:
                    attributes[name] = self._take(found, depth + 1)
        if not is_namespace:
            self._add_tensor_attributes(value, attributes, depth)
        self._open.discard(id(value))
        return self._instance(value, attributes)

    def _add_tensor_attributes(self, value: object, attributes: dict[str, Snapshot], depth: int) -> None:
        kind = type(value)
        is_composite = issubclass(kind, graphs.MADE_OF_TENSORS)
        is_users = not is_framework_module(kind.__module__)
        slots = {name: stored_attribute(value, name) for name in vars(kind).get("__slots__", ())}
        for name, found in {**slots, **instance_dict(value)}.items():
            if name in attributes or found is ABSENT:
                continue
            worth_a_look = is_composite or (is_users and not name.startswith("_"))
            if worth_a_look or issubclass(type(found), (graphs.SymbolicTensor, *graphs.MADE_OF_TENSORS)):
                mentioned, self._mentioned = self._mentioned, frozenset()
                if has_tensors(snapshot := self._take(found, depth + 1)):
                    attributes[name] = snapshot
                self._mentioned = mentioned

    def _instance(self, value: object, attributes: dict[str, Snapshot], too_large: bool = False) -> Instance:
        last = self._instances.get(id(value))
        if last and last.too_large == too_large and _same_entries(last.attributes, attributes):
            return last
        handle = last.handle if last else Handle(value)
        tensors = any(map(has_tensors, attributes.values()))
        self._instances[id(value)] = made = Instance(type(value), handle, attributes, tensors, too_large)
        made.replica = replicas.component_of(value)
        return made


def _unpack(container: Any) -> tuple[type, list[object] | None]:
    """Goes through the base class, because a subclass can do anything in `__iter__`."""
    kind = type(container)
    if kind in graphs.WRAPPED_CONTAINERS:
        kind = graphs.WRAPPED_CONTAINERS[kind]
        container = kind(container)
    base: Any = next(base for base in (collections.OrderedDict, *_CONTAINERS) if issubclass(kind, base))
    if is_framework_module(kind.__module__) and kind.__module__ != "collections" and base is not tuple:
        kind = base
    if base.__len__(container) > MAX_ITEMS:
        return kind, None
    if issubclass(base, dict):
        return kind, list(itertools.chain.from_iterable(base.items(container)))
    return kind, list(base.__iter__(container))


def _starts_with(items: list[Any], prefix: list[Any]) -> bool:
    return len(items) >= len(prefix) and all(map(operator.is_, items, prefix))


def _same_entries(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    return len(first) == len(second) and all(second.get(key, ABSENT) is item for key, item in first.items())


def _is_settled(snapshot: Snapshot) -> bool:
    if type(snapshot) is Items:
        return issubclass(snapshot.kind, tuple) and all(map(_is_settled, snapshot.flat()))
    return type(snapshot) not in (Instance, np.ndarray)


def _module_name(namespace: Any) -> str:
    return str(vars(namespace).get("__module__" if isinstance(namespace, type) else "__name__", "builtins"))


def _bound_to(value: Any) -> list[object]:
    """What a method or closure would keep alive."""
    if type(value) is MethodType:
        return [value.__self__]
    cells = (value.__closure__ or ()) if type(value) is FunctionType else ()
    return [cell_value(cell) for cell in cells]
