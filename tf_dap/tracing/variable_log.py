"""Remembers the line that made each variable."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import tensorflow as tf

from tf_dap.tf_internals import graph_names, keras_layout, variables
from tf_dap.tf_internals.variables import Description
from tf_dap.tracing.surroundings import frames_between, locals_of


class SourceLine(NamedTuple):
    """A line of the user's."""

    path: str
    line: int
    function: str

    @property
    def code(self) -> CodeType:
        """An empty code object with this file and function name, which is enough for a frame to show this line."""
        return compile("", self.path, "exec").replace(co_name=self.function, co_qualname=self.function)

    def __str__(self) -> str:
        return f"{os.path.basename(self.path)}:{self.line}"


class VariableInfo(NamedTuple):
    """What is known of a variable."""

    name: str
    is_trainable: bool
    at: SourceLine | None  # the user's line that made the variable
    is_optimizers: bool = False  # an optimizer has made it, as Adam does a moment
    is_plain: bool = False  # the user's line has called `tf.Variable` itself

    @property
    def label(self) -> str:
        """The variable's name, or its line if it has only TensorFlow's default name."""
        if self.name == graph_names.DEFAULT_VARIABLE_NAME and self.at:
            return f"the variable of {self.at}"
        return self.name


class _Entry(NamedTuple):
    variable: weakref.ref[tf.Variable]
    line: SourceLine | None
    keras_path: str | None  # a better name than the tf.Variable's own, which can lack the layer's name
    is_optimizers: bool
    is_plain: bool


class VariableLog:
    """The program's variables, each with its name and the line that made it. The log keeps no variable alive."""

    def __init__(self, user_line: Callable[[CodeType, int], tuple[str, int] | None]) -> None:
        """`user_line` gives the file and line as the user wrote them, or None for a library's code."""
        self._user_line = user_line
        self._entries: dict[int, _Entry] = {}  # by the variable's id
        self._by_description: dict[Description, VariableInfo] = {}

    def add(self, variable: tf.Variable) -> None:
        """Add a variable that is being made now, at the innermost line of the user's on the stack."""
        source_line = None
        keras_path = None
        is_optimizers = False
        is_plain = True
        for frame in frames_between(sys._getframe(1), None):
            if user_line := self._user_line(frame.f_code, frame.f_lineno):
                path, line = user_line
                source_line = SourceLine(path, line, frame.f_code.co_name)
                break
            if not keras_path:
                keras_path = _keras_path(frame)
            is_optimizers |= keras_layout.is_in_optimizer(frame)
            is_plain &= keras_layout.is_in_variable_constructor(frame)
        self.note(variable, source_line, keras_path, is_optimizers, is_plain)

    def note(
        self,
        variable: tf.Variable,
        line: SourceLine | None,
        keras_path: str | None,
        is_optimizers: bool = False,
        is_plain: bool = False,
    ) -> None:
        """Add a variable whose line is already known."""
        key = id(variable)
        reference = weakref.ref(variable, lambda _: self._entries.pop(key, None))
        self._entries[key] = _Entry(reference, line, keras_path, is_optimizers, is_plain)

    def __iter__(self) -> Iterator[tuple[tf.Variable, VariableInfo]]:
        for entry in list(self._entries.values()):
            variable = entry.variable()
            if variable is not None:
                name = entry.keras_path or variable.name.removesuffix(":0")
                yield variable, VariableInfo(name, variable.trainable, entry.line, entry.is_optimizers, entry.is_plain)

    def find(self, wanted: Description) -> VariableInfo:
        """What is known of a variable. If it was made before the hooks were there, it goes by its handle's name."""
        if wanted not in self._by_description:
            self._by_description = self.by_description()
        return self._by_description.setdefault(wanted, VariableInfo(wanted.name, is_trainable=True, at=None))

    def by_description(self) -> dict[Description, VariableInfo]:
        """The variables that are alive now."""
        index = {}
        for variable, info in self:
            if description := variables.description_of(variable):
                index[description] = info
        return index


def _keras_path(frame: FrameType) -> str | None:
    """The path of the Keras 3 variable that a frame is initializing, such as `dense/kernel`."""
    if not keras_layout.is_initializing_variable(frame):
        return None
    keras_variable = locals_of(frame).get("self")
    return getattr(keras_variable, "path", None)
