"""Remembers the line that constructed each Keras layer, loss, metric and optimizer, and that compiled each model."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import FrameType
from typing import Any, Generic, TypeVar

from tf_dap.debugger import Debugger
from tf_dap.source_map.events import Statement
from tf_dap.source_map.snapshots import Unknown
from tf_dap.tf_internals import generated_code, keras_parts
from tf_dap.tracing import weak_names
from tf_dap.tracing.code_index import CodeIndex, FunctionSource
from tf_dap.tracing.surroundings import frames_between, locals_of

T = TypeVar("T")
_RUNS_EAGERLY = (
    "This model has run_eagerly, so no graph runs it, and its layers' lines do not stop in its steps. "
    "Leave run_eagerly out to stop there."
)


@dataclass(frozen=True)
class Construction:
    """The user's innermost line that was running when something was made, with its names at that moment."""

    source: FunctionSource
    statement: Statement
    globals: dict[str, Any]
    names: dict[str, object]  # weak copies
    is_direct: bool  # the line itself calls the class, as `Dense(8)` does. `load_model(path)` does not.

    def is_on_line_of(self, other: Construction | None) -> bool:
        return other is not None and self.source is other.source and self.statement == other.statement

    def values(self) -> dict[str, object]:
        """The names that held no KerasTensor and are still alive, such as `units` in a loop that adds layers."""
        values = {name: weak_names.resolved(copy, {}) for name, copy in self.names.items()}
        return {name: value for name, value in values.items() if not isinstance(value, Unknown)}


class _ByObject(Generic[T]):
    """A weak dict that goes by identity, since a user's layer may define `__eq__`."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], T]] = {}

    def get(self, owner: object) -> T | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def set(self, owner: object, value: T) -> None:
        key = id(owner)
        self._entries[key] = (weakref.ref(owner, lambda _: self._entries.pop(key, None)), value)


class ConstructionLog:
    """The constructions of the process. It is the `ConstructionListener`, and keeps no part of a model alive."""

    def __init__(
        self, code_index: CodeIndex, debugger: Debugger, contained: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """`contained` keeps an error of ours from the program."""
        self._code_index = code_index
        self._debugger = debugger
        self._contained = contained
        self.parts = _ByObject[Construction]()
        self.compiles = _ByObject[Construction]()  # by model, and by the model's optimizer

    def layer_made(self, layer: object) -> None:
        with self._contained():
            if construction := self._running_line(layer):
                self.parts.set(layer, construction)

    def setting_made(self, setting: object) -> None:
        """Note a loss, metric or optimizer. One that Keras makes from a name belongs to `compile` instead."""
        with self._contained():
            construction = self._running_line(setting)
            if construction and construction.is_direct:
                self.parts.set(setting, construction)

    def compiled(self, model: object) -> None:
        with self._contained():
            if construction := self._running_line(model):
                for each in (model, *keras_parts.optimizers_of(model)):
                    self.compiles.set(each, construction)
                self._explain_if_eager(model, construction)

    def _explain_if_eager(self, model: object, compiled: Construction) -> None:
        """Say why a breakpoint on a line of this model will not stop in its steps."""
        armed = self._debugger.breakpoints()
        if not (armed.lines and getattr(model, "run_eagerly", False)):
            return
        lines = [compiled, *map(self.parts.get, getattr(model, "layers", ()))]
        if any(line and armed.on(line.source.function, line.statement) for line in lines):
            self._debugger.say_once(_RUNS_EAGERLY)

    def _running_line(self, made: object) -> Construction | None:
        """The line that is making an object. The `__init__` and `compile` of the object's own class do not count."""
        is_direct = True
        for frame in frames_between(sys._getframe(), None):
            if _is_plumbing(frame) or _is_setting_up(frame, made):
                continue
            if self._code_index.is_users(frame.f_code):
                return self._construction_at(frame, is_direct)
            is_direct = False
        return None

    def _construction_at(self, frame: FrameType, is_direct: bool) -> Construction | None:
        code = self._code_index.as_written(frame.f_code)
        user_line = self._code_index.user_line(frame.f_code, frame.f_lineno)
        if not user_line or self._code_index.is_generated(code):  # the second is a block that AutoGraph split off
            return None
        _, line = user_line
        source = self._code_index.function_source(code)
        statement = source.file.statement_of_call(line)
        source.function.ran_as_python.update(statement.binds)
        names = {}
        if is_direct and code is frame.f_code:
            wanted = source.file.loop_variables(line) | source.file.names_on(statement)
            names = weak_names.of_frame(frame, wanted, {})
        return Construction(source, statement, frame.f_globals, names, is_direct)


def _is_plumbing(frame: FrameType) -> bool:
    """Whether a frame only passes a call on: tf-dap's hook, AutoGraph, or one of Keras' decorators."""
    is_ours = str(frame.f_globals.get("__name__")).startswith("tf_dap.")
    return is_ours or generated_code.is_autograph(frame) or keras_parts.is_decorator(frame)


def _is_setting_up(frame: FrameType, made: object) -> bool:
    """Whether a frame is the `__new__`, `__init__` or `compile` of an object."""
    code = frame.f_code
    if code.co_name == "__new__":
        return True
    if code.co_name not in ("__init__", "compile") or not code.co_argcount:
        return False
    return locals_of(frame).get(code.co_varnames[0]) is made
