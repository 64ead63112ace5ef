"""Turns a snapshot back into a value: live tensors, and the Python values that the graph was built with."""

from __future__ import annotations

import collections
import itertools
import operator
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from tf_dap.source_map.snapshots import (
    ABSENT,
    Instance,
    Items,
    NotAvailable,
    Ref,
    Snapshot,
    Unknown,
    has_tensors,
    instance_dict,
    stored_attribute,
)

_PLAIN = (bool, int, float, complex, str, bytes, range)


class Restorer:
    def __init__(self, tensor: Callable[[Ref], Any]) -> None:
        self._tensor = tensor
        self.notes: dict[str, str] = {}
        """By expression, such as `self.rate`."""

    def restore(self, snapshot: Snapshot, path: str, now: Any = ABSENT) -> Any:
        """`now` is what Python has at `path` today. It is itself the result if nothing differs."""
        if type(snapshot) is Ref:
            try:
                return self._tensor(snapshot)
            except NotAvailable as reason:
                return Unknown(str(reason))
        if type(snapshot) is Items:
            value = self._items(snapshot, path, now)
        elif type(snapshot) is Instance:
            value = self._instance(snapshot, path)
            if now is snapshot.handle.get():
                return value
        else:
            value = now if _is_same(snapshot, now) else snapshot
        if now is not ABSENT and value is not now and not has_tensors(snapshot):
            self.notes[path] = f"in the graph; Python now has {reprlib.repr(now)}"
        return value

    def _items(self, snapshot: Items, path: str, now: Any) -> Any:
        is_dict = issubclass(snapshot.kind, dict)
        current: Mapping[Any, Any] = {}
        if isinstance(now, snapshot.kind):
            flat = list(itertools.chain.from_iterable(now.items()) if is_dict else now)  # type: ignore[attr-defined, call-overload]
            if len(flat) == snapshot.length and all(map(operator.is_, flat, snapshot.log)):
                return now
            current = dict(zip(flat[::2], flat[1::2], strict=True) if is_dict else enumerate(flat))
        items = {
            key: self.restore(item, f"{path}[{key!r}]", current.get(key, ABSENT))
            for key, item in snapshot.entries().items()
        }
        if current and items.keys() == current.keys() and all(current[key] is items[key] for key in items):
            return now
        return _container(snapshot.kind, items)

    def _instance(self, snapshot: Instance, path: str) -> Any:
        original = snapshot.handle.get()
        if snapshot.replica is not None and original is not ABSENT:
            return original.values[snapshot.replica]
        changes = {}
        for name, attribute in snapshot.attributes.items():
            now = ABSENT if original is ABSENT else stored_attribute(original, name)
            if (value := self.restore(attribute, f"{path}.{name}", now)) is not now:
                changes[name] = value
        if original is ABSENT:
            freed = Unknown(f"Python has freed this {snapshot.kind.__name__} since the trace")
            return _StandIn(freed, changes) if changes else freed
        if snapshot.too_large:
            self.notes[path] = "as Python has it now; too large to record"
        return _copy_with(original, changes) if changes else original


def _is_same(recorded: Any, now: Any) -> bool:
    if recorded is now or type(recorded) is not type(now):
        return recorded is now
    if isinstance(recorded, _PLAIN):
        return repr(recorded) == repr(now)  # which tells 0.0 from -0.0, and finds NaN equal
    if hasattr(recorded, "tobytes"):
        return (recorded.shape, recorded.dtype, recorded.tobytes()) == (now.shape, now.dtype, now.tobytes())
    return False


def _container(kind: Any, items: dict[Any, Any]) -> Any:
    """Built through the base class, because a subclass's constructor can want anything."""
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items.values()) if hasattr(kind, "_fields") else tuple(items.values())
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        made = base.__new__(kind)
        for key, item in items.items():
            base.__setitem__(made, key, item)
        return made
    return list(items.values()) if issubclass(kind, list | set | frozenset) else collections.deque(items.values())


def _copy_with(original: Any, changes: dict[str, Any]) -> Any:
    """A copy of the same class, so that its methods and properties see the graph's values too."""
    kind = type(original)
    if not hasattr(kind, "__del__"):
        try:
            copy = object.__new__(kind)
            slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
            held = {name: stored_attribute(original, name) for name in slots if not name.startswith("__")}
            for name, value in {**held, **instance_dict(original), **changes}.items():
                if name not in held:
                    instance_dict(copy)[name] = value
                elif value is not ABSENT:
                    object.__setattr__(copy, name, value)
            if all(stored_attribute(copy, name) is value for name, value in changes.items()):
                return copy
        except (TypeError, AttributeError):  # a module, a class, or an object with state in C
            pass
    return _StandIn(original, changes)


class _StandIn:
    __slots__ = ("__dict__", "__original")

    def __init__(self, original: Any, changes: dict[str, Any]) -> None:
        self.__original = original
        vars(self).update(changes)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__original, name)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *dir(self.__original)})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__original(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__original)
