"""A value as it was at one line. Anything that is none of these classes stands for itself."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType, MemberDescriptorType
from typing import Any, NoReturn, TypeAlias

Snapshot: TypeAlias = Any

ABSENT: Any = object()
"""No such name or attribute, or an object that has been freed."""


@dataclass(frozen=True, slots=True)
class Ref:
    """A symbolic tensor."""

    source_map: int
    name: str
    slot: int | None = None  # set if it was named by a running plan, not by the recorder
    is_variable: bool = False  # the read of a TensorFlow 1 variable, which only its session can do
    is_scalar: bool = field(default=False, compare=False)


class NotAvailable(Exception):
    """The graph has no true value to give. The message says why."""


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Unknown:
    """Stands where a true value cannot be had. Using it raises, so that no condition reads it as false."""

    reason: str

    def __repr__(self) -> str:
        return f"<not available: {self.reason}>"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise NotAvailable(self.reason)

    __bool__ = __float__ = __int__ = __getitem__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = numpy = _refuse
    __hash__ = object.__hash__


class Refused(Exception):
    """A value cannot be set. The message says why."""


@dataclass(eq=False, slots=True)
class Items:
    """A container. Snapshots of a growing one share `log`, which keeps long Python loops linear."""

    kind: type
    log: list[Snapshot]  # for a dict: key, value, key, value
    length: int
    has_tensors: bool

    def flat(self) -> list[Snapshot]:
        return self.log[: self.length]

    def entries(self) -> dict[Any, Snapshot]:
        flat = self.flat()
        if issubclass(self.kind, dict):
            return dict(zip(flat[::2], flat[1::2], strict=True))
        return dict(enumerate(flat))


class Handle:
    """A reference that can be made weak, so that a tape does not keep a model alive."""

    __slots__ = ("strong", "weak")

    def __init__(self, target: object) -> None:
        self.strong = target
        self.weak: weakref.ref[object] | None = None

    def weaken(self) -> None:
        with contextlib.suppress(TypeError):
            self.weak = weakref.ref(self.strong)
            self.strong = ABSENT

    def get(self) -> Any:
        target = self.strong if self.weak is None else self.weak()
        return ABSENT if target is None else target


@dataclass(eq=False, slots=True)
class Instance:
    """An object, with the attributes that hold tensors or that the function reads."""

    kind: type
    handle: Handle
    attributes: dict[str, Snapshot]
    has_tensors: bool
    too_large: bool = False  # its contents were not recorded
    replica: int | None = None  # of a distributed variable, the copy that the line uses


def has_tensors(snapshot: Snapshot) -> bool:
    kind = type(snapshot)
    return kind is Ref or ((kind is Items or kind is Instance) and snapshot.has_tensors)


def stored_attribute(owner: Any, name: str) -> Any:
    """What `owner.name` holds, found without running a property or any other code of the user's."""
    kind = type(owner)
    classes = owner.__mro__ if issubclass(kind, type) else kind.__mro__
    if not issubclass(kind, type) and name in (own := instance_dict(owner)):
        return own[name]
    for base in classes:
        if (found := vars(base).get(name, ABSENT)) is ABSENT:
            continue
        if type(found) is MemberDescriptorType and not issubclass(kind, type):
            with contextlib.suppress(AttributeError):
                return found.__get__(owner)
        return ABSENT if hasattr(type(found), "__get__") else found
    return ABSENT


def instance_dict(owner: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(owner, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


class RefFinder:
    """Lists the tensors in snapshots, visiting what they share only once."""

    def __init__(self) -> None:
        self._visited: dict[int, int] = {}

    def new_refs(self, snapshots: Iterable[Snapshot]) -> Iterator[Ref]:
        for snapshot in snapshots:
            if type(snapshot) is Ref:
                yield snapshot
            elif not has_tensors(snapshot):
                continue
            elif type(snapshot) is Items:
                start = self._visited.get(id(snapshot.log), 0)
                self._visited[id(snapshot.log)] = max(start, snapshot.length)
                yield from self.new_refs(snapshot.log[start : snapshot.length])
            elif id(snapshot) not in self._visited:
                self._visited[id(snapshot)] = 0
                yield from self.new_refs(snapshot.attributes.values())
