"""Remembers where each variable was made, and points out those that look like accidental copies."""

from __future__ import annotations

import os
import re
import sys
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from tf_dap.tf_internals import sessions
from tf_dap.values import text

_NUMBERED = re.compile(r"_\d+(?=/|$)")


class VariableLog:
    def __init__(self, user_line: Callable[[CodeType, int], tuple[str, int] | None]) -> None:
        self._user_line = user_line
        self._places: dict[int, tuple[weakref.ref[Any], str]] = {}

    def add(self, variable: Any) -> None:
        frame, place = sys._getframe().f_back, None
        while frame and not (place := self._user_line(frame.f_code, frame.f_lineno)):
            frame = frame.f_back
        key, where = id(variable), f"{os.path.basename(place[0])}:{place[1]}" if place else "library code"
        self._places[key] = weakref.ref(variable, lambda _: self._places.pop(key, None)), where

    def rows(self, graph: Any | None) -> list[list[str]]:
        """Those of a TensorFlow 1 graph, or with None the eager ones. Duplicates lead, for a long list is cut."""
        rows, seen, names = [], dict[tuple[str, str], str](), set[str]()
        for reference, where in list(self._places.values()):
            if (variable := reference()) is None or getattr(sessions.variable_op(variable), "graph", None) is not graph:
                continue
            name = variable.name.removesuffix(":0")
            kind = text.heading(variable.dtype.base_dtype.name, None if variable.shape.rank is None else variable.shape)
            scope, _, last = name.rpartition("/")
            # Keras numbers its layers, so a numbered scope tells only if one line made both.
            keys = [(f"{scope}/{_NUMBERED.sub('', last)}", kind)]
            if graph is not None:
                keys.append((_NUMBERED.sub("", name) + where, kind))
            is_routine = _NUMBERED.sub("", last) == "Variable" or scope in names  # unnamed, or an optimizer's slot
            earlier = None if is_routine else next((seen[key] for key in keys if key in seen), None)
            names.add(name)
            seen.update({key: name for key in keys if key not in seen})
            flag = "trainable" if variable.trainable else "not trainable"
            rows.append([name, kind, flag, where, f"a duplicate of {earlier}?" if earlier else ""])
        return sorted(rows, key=lambda row: not row[-1])
