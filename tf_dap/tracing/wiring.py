"""Remembers a Functional API line, such as `h = Dense(8)(x)`, with its names. functional.py says what for."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from tf_dap.source_map.events import Statement
from tf_dap.tracing import weak_names
from tf_dap.tracing.code_index import FunctionSource
from tf_dap.tracing.source import names_in
from tf_dap.tracing.surroundings import locals_of


@dataclass(frozen=True)
class Wiring:
    """A line that wired one layer into a model, or that called a helper which did, with its names at that moment."""

    source: FunctionSource
    frame_id: int  # tells apart the calls of a function that wires layers
    offset: int  # of the running instruction
    statement: Statement
    globals: dict[str, Any]
    names: dict[str, object]  # weak copies
    is_last: bool = True  # of the layers that its line wired. A line stops once, after its last layer.
    callers: tuple[Wiring, ...] = ()  # if this is a helper's first layer: the lines that called, outermost first

    @classmethod
    def at(cls, frame: FrameType, source: FunctionSource, outputs: Sequence[object] = ()) -> Wiring:
        """Remember the line that a frame is on. A name that the line assigns and does not read has its new value."""
        names_read = source.file.names_read(frame.f_lineno)
        names = weak_names.of_frame(frame, names_read, _names_assigned(frame, source, outputs))
        statement = source.file.statement(frame.f_lineno)
        return cls(source, id(frame), frame.f_lasti, statement, frame.f_globals, names)

    def continues(self, earlier: Wiring) -> bool:
        """Whether one execution of a line wired both layers."""
        return self._is_on_same_line(earlier) and self.offset > earlier.offset

    def is_same_helper_call(self, earlier: Wiring) -> bool:
        """For a line that calls a helper: whether both are from one execution, during which no name can change."""
        has_same_names = weak_names.comparable(self.names) == weak_names.comparable(earlier.names)
        return self._is_on_same_line(earlier) and has_same_names

    def _is_on_same_line(self, other: Wiring) -> bool:
        return self.source is other.source and self.frame_id == other.frame_id and self.statement == other.statement

    def values(self, tensors: Mapping[int, object]) -> dict[str, object]:
        """The line's names in one call of the model, whose tensors are given by the id of their KerasTensor."""
        return {name: weak_names.resolved(copy, tensors) for name, copy in self.names.items()}


def reads_keras_tensors(frame: FrameType, source: FunctionSource) -> bool:
    """Whether the running line reads a name that holds a KerasTensor: `x = block(x)` does, `model = build()` not."""
    bound = locals_of(frame)
    for name in source.file.names_read(frame.f_lineno):
        value = bound.get(name, frame.f_globals.get(name))
        if weak_names.has_keras_tensors(value):
            return True
    return False


def _names_assigned(frame: FrameType, source: FunctionSource, outputs: Sequence[object]) -> dict[str, object]:
    """The names to which the running line is about to assign the layer's outputs, other than names that it reads."""
    for clause in source.file.clauses(frame.f_lineno):
        if not isinstance(clause, ast.Assign) or not _is_running(frame, clause.value):
            continue
        target = clause.targets[0]
        targets = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
        if len(targets) != len(outputs):
            continue
        names_read = names_in(clause.value)
        assigned = {}
        for name, output in zip(targets, outputs, strict=True):
            if isinstance(name, ast.Name) and name.id not in names_read:
                assigned[name.id] = output
        return assigned
    return {}


def _is_running(frame: FrameType, expression: ast.expr) -> bool:
    """Whether a frame's running instruction computes this whole expression, and not just a part of it."""
    instruction_index = frame.f_lasti // 2
    positions = itertools.islice(frame.f_code.co_positions(), instruction_index, None)
    _, end_line, start_column, end_column = next(positions)
    if (expression.end_lineno, expression.end_col_offset) != (end_line, end_column):
        return False
    # No part of a call ends where the call does. But in `a + layer(x)`, the right operand ends where the sum does.
    return isinstance(expression, ast.Call) or expression.col_offset == start_column
