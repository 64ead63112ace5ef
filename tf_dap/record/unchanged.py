"""Tells at the speed of C that a container's items are as they were. Each line asks it of every container in sight."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Callable, Sequence

import numpy as np

_ADDRESS = struct.Struct("P")


class UnchangedItems:
    """The leading items of a container, known by their addresses. It holds none whose death the program could see."""

    def __init__(self) -> None:
        self._addresses = bytearray()
        self._pins: list[object] = []  # one for each item. They keep an address from being reused unnoticed.
        self._attributes: list[dict[str, object]] = []  # the `__dict__` of each variable, until one of them dies
        self._attribute_count = 0
        self._attribute_names: set[str] = set()
        self._clear = _clearing(self._addresses, self._attributes)

    def count_in(self, items: Sequence[object], mentioned: frozenset[str]) -> int:
        """How many of these items need no new snapshot, in a function that names these attributes."""
        was_cleared = len(self._addresses) != len(self._pins) * _ADDRESS.size
        if was_cleared or not self._pins or not mentioned.isdisjoint(self._attribute_names):
            return 0
        is_same = np.fromiter(items, object, len(items)).tobytes().startswith(self._addresses)
        return len(self._pins) if is_same and sum(map(len, self._attributes)) == self._attribute_count else 0

    def add_inert(self, item: object) -> None:
        self._add(item, item)

    def add_mortal(self, item: object) -> None:
        self._add(item, weakref.ref(item, self._clear))

    def add_variable(self, variable: object, class_data: set[str]) -> None:
        """Its snapshot is only its identity, until it gets an attribute or a function names one."""
        self.add_mortal(variable)
        self._attributes.append(vars(variable))
        self._attribute_count += len(vars(variable))
        self._attribute_names.update(vars(variable), class_data)

    def _add(self, item: object, pin: object) -> None:
        self._addresses += _ADDRESS.pack(id(item))
        self._pins.append(pin)


def _clearing(addresses: bytearray, attributes: list[dict[str, object]]) -> Callable[..., None]:
    """A function that makes no item count as unchanged. It is no method, or the pins would form a cycle with it."""

    def clear(*_: object) -> None:
        addresses.clear()
        attributes.clear()

    return clear
