"""What a debugger shows for a value: a line of text, and children."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from tf_dap.values import text
from tf_dap.values.cells import Cells

MAX_COPIED_ELEMENTS = 100_000
MAX_UNPAGED_ROWS = 1_000
_HOVER_WIDTH, _HOVER_ROWS = 60, 100  # VS Code clips a longer title, and folds more rows into ranges


class Child(NamedTuple):
    """One row under a value in the variables pane."""

    name: str
    value: object
    suffix: str | None  # appended to the parent's expression, it gives this child


class View:
    """How one value is shown. This base class has a line of text and no children."""

    row_count = 0
    name = ""  # of a variable
    cells: Callable[[], Cells] | None = None  # for the tensor viewer

    def __init__(self, line: str) -> None:
        self._line = line

    def line(self) -> str:
        return self._line

    def labelled(self) -> str:
        """The line as an item of a list, where nothing else tells which variable it is."""
        return f"{self.name} {self.line()}".lstrip()

    def for_hover(self) -> View:
        return self

    def whole_text(self) -> str:
        """The text for the clipboard."""
        return self.line()

    def parts(self) -> list[Child]:
        return []

    def page(self, start: int = 0, count: int = 0) -> list[Child]:
        return []

    def __repr__(self) -> str:
        return self.line()


class Parts(View):
    """A value with named children."""

    def __init__(self, line: str, parts: Sequence[Child]) -> None:
        super().__init__(line)
        self._parts = list(parts)

    def parts(self) -> list[Child]:
        return self._parts


@dataclass(repr=False)
class RaggedRows:
    """Some rows of a ragged array. It indexes like an array, down to rows that are arrays."""

    values: text.Array
    splits: Sequence[text.Array]  # outermost first
    span: range = field(default=range(0))

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, index: int) -> Nested:
        row = self.span[index]
        inner = range(self.splits[0][row], self.splits[0][row + 1])
        if len(self.splits) == 1:
            return self.values[inner.start : inner.stop]
        return RaggedRows(self.values, self.splits[1:], inner)

    def elements(self) -> text.Array:
        start, stop = self.span.start, self.span.stop
        for splits in self.splits:
            start, stop = splits[start], splits[stop]
        return self.values[start:stop]


Nested: TypeAlias = text.Array | RaggedRows


class Rows(View):
    """An array or ragged array. Its values leave the device only when it is first looked at."""

    def __init__(self, title: str, row_count: int, fetch: Callable[[], Nested], first: int = 0) -> None:
        self._title = title
        self.row_count = row_count
        self._fetch = fetch
        self._first = first
        self._parts: list[Child] = []

    def parts(self) -> list[Child]:
        return self._parts

    def for_hover(self) -> View:
        """With rows for what a hover's title would hide, so that numbers show with no click."""
        rows, view = self._fetch(), copy.copy(self)
        elements = rows.elements() if isinstance(rows, RaggedRows) else rows
        if len(self.line()) > _HOVER_WIDTH and not text.leading(rows)[1]:
            spread = text.Statistics.of(elements).spread(elements.dtype.kind)
            found = {"range": " ".join(spread[:-1]), "spread": " ".join(spread[-1:])} if spread[1:] else {}
            if self.row_count > _HOVER_ROWS or elements.ndim > 8:
                flat = elements.reshape(-1)
                found = {"first": text.leading(flat[:_HOVER_ROWS], _HOVER_WIDTH - 10)[0], **found}
            view._parts = [Child(name, View(line), None) for name, line in found.items()]
        return view

    def line(self) -> str:
        rows = self._fetch()
        elements = rows.elements() if isinstance(rows, RaggedRows) else rows
        if self._title:
            return text.summary(self._title, elements, rows)
        # A row: its parent has given the dtype and shape, and in a hover it is what shows the values.
        faults = text.Statistics.of(elements).faults() if self.row_count else []
        return " ".join([*faults, text.leading(rows)[0]])

    def whole_text(self) -> str:
        rows = self._fetch()
        size = (rows.elements() if isinstance(rows, RaggedRows) else rows).size
        if size > MAX_COPIED_ELEMENTS:
            return self.line()
        return f"{self._title} {''.join(text.pieces(rows, whole=True))}".lstrip()

    def page(self, start: int = 0, count: int = 0) -> list[Child]:
        """The children from `start`. A count of 0 asks for all, and gives ranges to open if they are many."""
        rows = self._fetch()
        stop = min(start + count, self.row_count) if count else self.row_count
        wanted = range(self._first + start, self._first + stop)
        if count or len(wanted) <= MAX_UNPAGED_ROWS:
            return [Child(f"[{index}]", _row(rows, index), f"[{index}]") for index in wanted]
        size = MAX_UNPAGED_ROWS
        while len(wanted) > size * MAX_UNPAGED_ROWS:
            size *= MAX_UNPAGED_ROWS
        spans = (wanted[at : at + size] for at in range(0, len(wanted), size))
        return [Child(f"[{span.start}:{span.stop}]", _Span(rows, span), "") for span in spans]


class _Span(Rows):
    """A range of rows, for clients that do not page."""

    def __init__(self, rows: Nested, span: range) -> None:
        super().__init__("", len(span), lambda: rows, span.start)

    def line(self) -> str:
        return f"{self.row_count} rows"

    whole_text = line


def _row(rows: Nested, index: int) -> Rows:
    row = rows[index] if isinstance(rows, RaggedRows) else rows[index, ...]
    return Rows("", 0 if isinstance(row, np.ndarray) and row.ndim == 0 else len(row), lambda: row)
