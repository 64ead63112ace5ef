"""One-line descriptions of arrays. Editors show about 28 characters, so what matters most comes first."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]

LINE_WIDTH = 72
CHUNK = 1 << 20  # elements at a time, so that a huge tensor is never copied whole
_STRING_WIDTH = 40


def heading(dtype: str, shape: Sequence[int | None] | None) -> str:
    sizes = "..." if shape is None else ",".join("?" if size is None else str(size) for size in shape)
    return f"{dtype}[{sizes}]"


def element(value: object, whole: bool = False) -> str:
    if not isinstance(value, bytes):
        return str(value)
    try:
        text: str | bytes = value.decode()
    except UnicodeDecodeError:
        text = value
    return repr(text) if whole or len(text) <= _STRING_WIDTH else repr(text[:_STRING_WIDTH]) + "…"


def pieces(rows: Any, whole: bool = False) -> Iterator[str]:
    """The text of an array, or of nested rows of arrays, in order and only as far as it is read."""
    if isinstance(rows, np.ndarray) and rows.ndim == 0:
        rows = rows[()]
    if isinstance(rows, bytes) or not hasattr(rows, "__len__"):
        yield element(rows, whole)
        return
    yield "["
    for index in range(len(rows)):
        yield ", " if index else ""
        yield from pieces(rows[index], whole)
    yield "]"


def leading(rows: Any, width: int = LINE_WIDTH) -> tuple[str, bool]:
    """As many whole elements as fit, and whether that is all of them."""
    text = ""
    for piece in pieces(rows):
        if len(text) + len(piece) > width and piece not in ("]", ", ") and text.strip("["):
            return text + "…", False
        text += piece
    return text, True


def widened(array: Array) -> Array:
    """Convert bfloat16 and its like to float32, since NumPy computes badly with them or not at all."""
    is_narrow = array.dtype.kind not in "biuc" and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_narrow else array


@dataclass
class Statistics:
    """The NaNs and Infs of an array. The rest cover finite elements, by magnitude if complex."""

    nans: int = 0
    infs: int = 0
    finite: int = 0
    low: Any = None
    high: Any = None
    total: float = 0.0
    zeros: int = 0
    squares: float = 0.0  # the sum of squared differences from the mean

    @classmethod
    def of(cls, array: Array) -> Statistics:
        found = cls()
        flat = array.reshape(-1)
        if flat.dtype.kind not in "OSU":
            for start in range(0, flat.size, CHUNK):
                found.add(flat[start : start + CHUNK])
        return found

    def add(self, chunk: Array) -> None:
        chunk = widened(chunk)
        with np.errstate(all="ignore"):
            if chunk.dtype.kind in "fc" and not (finite := np.isfinite(chunk)).all():
                nans = int(np.isnan(chunk).sum())
                self.nans += nans
                self.infs += chunk.size - int(finite.sum()) - nans
                chunk = chunk[finite]
            if chunk.size:
                chunk = np.abs(chunk) if chunk.dtype.kind == "c" else chunk
                low, high = chunk.min(), chunk.max()
                self.low, self.high = (min(low, self.low), max(high, self.high)) if self.finite else (low, high)
                total, count = float(chunk.sum(dtype=np.float64)), chunk.size
                shift = total / count - self.total / self.finite if self.finite else 0.0
                self.squares += float(chunk.var(dtype=np.float64)) * count
                self.squares += shift * shift * count * self.finite / (count + self.finite)
                self.zeros += count - int(np.count_nonzero(chunk))
                self.finite += count
                self.total += total

    def faults(self) -> list[str]:
        return [f"{count} {name}" for count, name in ((self.nans, "NaN"), (self.infs, "Inf")) if count]

    def spread(self, kind: str) -> list[str]:
        if not self.finite:
            return []
        if kind == "b":
            return [f"{int(self.total)} True"]
        low, high = (str(n) if kind in "iu" else f"{float(n):.4g}" for n in (self.low, self.high))
        return ["abs"] * (kind == "c") + [f"min {low} max {high} mean {self.total / self.finite:.4g}", self.scatter()]

    def scatter(self) -> str:
        share = 100 * self.zeros / (self.finite + self.nans + self.infs)
        percent = ">99.9" if 99.9 < share < 100 else f"{share:.3g}"
        return f"std {(self.squares / self.finite) ** 0.5:.4g} zeros {percent}%"


def summary(title: str, elements: Array, rows: Any) -> str:
    """Describe an array in one line. `elements` is all of its values, and `rows` is how they nest."""
    statistics = Statistics.of(elements)
    values, complete = leading(rows)
    spread = [] if complete else statistics.spread(elements.dtype.kind)
    return " ".join([title, *statistics.faults(), *spread, values])
