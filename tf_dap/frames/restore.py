"""Turns a snapshot back into a value: live tensors, and the Python values that the graph was built with."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import reprlib
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from tf_dap.record.frameworks import is_framework_module
from tf_dap.source_map import snapshots
from tf_dap.source_map.snapshots import ABSENT, Constant, Handle, Instance, Items, NotAvailable, Ref, Snapshot, Unknown

_PLAIN = (bool, int, float, complex, str, bytes, range)
_NOT_COPIED = ("__del__", "__dict__", "__weakref__", "__slots__", "__class__", "__abstractmethods__")


class Restorer:
    """Restores the snapshots of one frame. `tensor` gives the value of each symbolic tensor."""

    def __init__(self, tensor: Callable[[Ref], Any]) -> None:
        self._tensor = tensor
        self.notes: dict[str, str] = {}
        """What to say beside a value, by expression, such as `self.rate`."""
        self._rebuilding: dict[Handle, object] = {}  # for the objects that refer back to themselves

    def restore(self, snapshot: Snapshot, path: str, now: Any = ABSENT) -> Any:
        """The value for a snapshot. `now` is what Python has at `path` today, and is the result if nothing differs."""
        if type(snapshot) is Ref:
            try:
                return self._tensor(snapshot)
            except NotAvailable as reason:
                return Unknown(str(reason))
        if type(snapshot) is Items:
            value = self._items(snapshot, path, now)
        elif type(snapshot) is Instance:
            value = self._instance(snapshot, path, snapshot.handle.get(now))
            if now is snapshot.handle.get(now):
                return value
        elif type(snapshot) is Constant:
            if (value := snapshot.handle.get()) is ABSENT:
                value = snapshot.remake() if snapshot.remake else Unknown("Python has freed this tensor")
        else:
            value = now if _is_same(snapshot, now) else snapshot
        if now is not ABSENT and value is not now and not snapshots.has_tensors(snapshot):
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
        recorded = snapshot.flat()
        keys: Any = range(len(recorded))
        if is_dict:
            found = map(snapshots.live_or_snapshot, recorded[::2], itertools.chain(current, itertools.repeat(ABSENT)))
            keys, recorded = [self.restore(key, f"{path}.keys()") for key in found], recorded[1::2]
        items = {
            key: self.restore(item, f"{path}[{key!r}]", current.get(key, ABSENT))
            for key, item in zip(keys, recorded, strict=True)
        }
        if current and items.keys() == current.keys() and all(current[key] is items[key] for key in items):
            return now
        return _container(snapshot.kind, items)

    def _instance(self, snapshot: Instance, path: str, original: Any) -> Any:
        if original is ABSENT:
            return (
                self._rebuilding[snapshot.handle]
                if snapshot.handle in self._rebuilding
                else self._rebuild(snapshot, path)
            )
        if snapshot.replica is not None:
            return original.values[snapshot.replica]
        changes = {}
        for name, attribute in snapshot.attributes.items():
            now = snapshots.stored_attribute(original, name)
            if (value := self.restore(attribute, f"{path}.{name}", now)) is not now:
                changes[name] = value
        if snapshot.too_large:
            self.notes[path] = "as Python has it now; too large to record"
        if not changes:
            return original
        # A copy of the same class, so that its methods and properties see the graph's values too.
        if (copy := _blank(snapshot.kind)) is None:
            return _StandIn(original, changes)
        return _fill(copy, snapshots.own_attributes(original, snapshots.slots_of(snapshot.kind)) | changes)

    def _rebuild(self, snapshot: Instance, path: str) -> Any:
        """Make an object like one that Python has freed, without running any code of its class."""
        kind, recorded = snapshot.kind, (snapshot.rest or {}) | snapshot.attributes
        blank = None if snapshot.rest is None else _blank(kind, recorded)
        if blank is not None:
            self._rebuilding[snapshot.handle] = blank
        try:
            state = {name: self.restore(part, f"{path}.{name}") for name, part in recorded.items()}
        finally:
            self._rebuilding.pop(snapshot.handle, None)
        lost = [recorded[name] for name, value in state.items() if type(value) in (Unknown, _StandIn)]
        if kind is MethodType and state and type(state["__func__"]) is not Unknown:
            return MethodType(state["__func__"], state["__self__"])
        if kind is functools.partial and state and not lost:
            return functools.partial(state["func"], *state["args"], **state["keywords"])
        if blank is not None and (kind is FunctionType or not any(_is_vital(part, kind) for part in lost)):
            return _fill(blank, state)
        if snapshot.too_large:
            return Unknown(f"this {kind.__name__} was too large to record")
        verb = "Python has freed" if kind.__weakrefoffset__ else "tf-dap does not keep"
        freed = Unknown(f"{verb} this {kind.__name__}")
        return _StandIn(freed, state) if state else freed


def _is_vital(part: Snapshot, owner: type) -> bool:
    """Whether a framework's object could crash without this part, by handing what stands for it to C code."""
    is_native = type(part) is Instance and str(part.kind.__module__).partition(".")[0] not in sys.stdlib_module_names
    return is_native and is_framework_module(owner.__module__)


def _is_same(recorded: Any, now: Any) -> bool:
    """Whether a value that is its own snapshot equals what Python has now."""
    if recorded is now or type(recorded) is not type(now):
        return recorded is now
    if isinstance(recorded, _PLAIN):
        return repr(recorded) == repr(now)  # which tells 0.0 from -0.0, and finds NaN equal
    if hasattr(recorded, "tobytes"):
        return (recorded.shape, recorded.dtype, recorded.tobytes()) == (now.shape, now.dtype, now.tobytes())
    return False


def _container(kind: Any, items: dict[Any, Any]) -> Any:
    """Make a container through its base class, because a subclass's constructor can want anything."""
    if hasattr(kind, "__del__"):
        kind = next(base for base in kind.__mro__ if not hasattr(base, "__del__") and hasattr(base, "__len__"))
    if issubclass(kind, tuple):
        return tuple.__new__(kind, items.values()) if hasattr(kind, "_fields") else tuple(items.values())
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        made = base.__new__(kind)
        for key, item in items.items():
            base.__setitem__(made, key, item)
        return made
    return list(items.values()) if issubclass(kind, list | set | frozenset) else collections.deque(items.values())


def _blank(kind: Any, recorded: Mapping[str, Snapshot] | None = None) -> Any:
    """An empty object of a class, or None if it would need state in C. No finalizer of the class runs for it."""
    if kind is FunctionType and recorded:
        code = recorded["__code__"]
        return FunctionType(code, recorded["__globals__"], closure=tuple(CellType() for _ in code.co_freevars))
    if kind is SimpleNamespace:
        return SimpleNamespace()
    if snapshots.is_pure_python(kind):
        return object.__new__(_without_finalizer(kind) if hasattr(kind, "__del__") else kind)
    if recorded and issubclass(kind, BaseException) and not hasattr(kind, "__del__"):
        builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        return None if issubclass(kind, BaseExceptionGroup) else builtin.__new__(kind)
    return None


def _without_finalizer(kind: type) -> type:
    """A class that passes for `kind`. It is no subclass, since making one would run the user's code."""
    lookalike = type(kind.__name__, (), {"__class__": property(lambda _: kind), "__qualname__": kind.__qualname__})
    for base in reversed(kind.__mro__[:-1]):
        for name, member in vars(base).items():
            if name not in _NOT_COPIED and type(member) is not MemberDescriptorType:
                setattr(lookalike, name, member)
    return lookalike


def _fill(blank: Any, state: dict[str, Any]) -> Any:
    """Give an empty object its state, passing by its class's `__setattr__` and properties."""
    if type(blank) is FunctionType:
        for name, cell in zip(blank.__code__.co_freevars, blank.__closure__ or (), strict=True):
            if name in state:
                cell.cell_contents = state[name]
        for name in ("__defaults__", "__kwdefaults__", "__name__", "__qualname__"):
            setattr(blank, name, None if type(state[name]) is Unknown else state[name])
        return blank
    slots: dict[str, Any] = snapshots.slots_of(type(blank))
    if issubclass(type(blank), BaseException) and type(state["args"]) is tuple:
        slots["args"] = vars(BaseException)["args"]
    for name, value in state.items():
        if name in slots:
            slots[name].__set__(blank, value)
        else:
            snapshots.instance_dict(blank)[name] = value
    is_whole = all(name in slots or snapshots.stored_attribute(blank, name) is value for name, value in state.items())
    return blank if is_whole else _StandIn(blank, state)  # a class attribute has changed, and there is no `__dict__`


class _Lost(NotAvailable, AttributeError):
    """An attribute of a freed object was not recorded. Debuggers probe with `hasattr`, which must not raise."""


class _StandIn:
    """Shows recorded attributes in front of an object that cannot be copied, or of an Unknown if it is gone."""

    __slots__ = ("__dict__", "__original")

    def __init__(self, original: Any, changes: dict[str, Any]) -> None:
        self.__original = original
        vars(self).update(changes)

    def __getattr__(self, name: str) -> Any:
        if type(self.__original) is Unknown:
            raise _Lost(f"{name} is not available: {self.__original.reason}")
        return getattr(self.__original, name)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *dir(self.__original)})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__original(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.__original)
