"""Picks the view for each kind of TensorFlow value. Import it only once the program has TensorFlow."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from tf_dap.source_map.snapshots import Unknown
from tf_dap.tf_internals import graphs
from tf_dap.values import cells, text
from tf_dap.values.views import Child, Parts, RaggedRows, Rows, View

_PREVIEWED_ITEMS = 6


def view_of(value: Any) -> View | None:
    """The view of a TensorFlow value. None leaves any other value to the debugger."""
    kind = type(value)
    if issubclass(kind, View):
        return value  # type: ignore[no-any-return]
    if kind is Unknown:
        return View(repr(value))
    if issubclass(kind, graphs.EagerTensor):
        return _dense(value)
    if issubclass(kind, graphs.SymbolicTensor):
        return _symbolic(value)
    if (variable := graphs.tf_variable(value)) is not None:
        current = graphs.read_outside_graph(variable)
        view = _symbolic(variable) if current is None else _dense(current)
        view.name = str(getattr(value, "path", variable.name)).removesuffix(":0")
        return view
    if issubclass(kind, tf.RaggedTensor):
        return _ragged(value)
    if issubclass(kind, tf.SparseTensor | tf.IndexedSlices):
        return _sparse(value)
    return _tensor_array(value) if issubclass(kind, tf.TensorArray) else None


def preview(value: Any, depth: int = 0) -> str | None:
    """The line for a container that begins with tensors, whose own reprs would fill the pane."""
    kind = type(value)
    kind = graphs.WRAPPED_CONTAINERS.get(kind, kind)
    if depth > 3 or not issubclass(kind, list | tuple | dict):
        return None
    labelled: Any = ((f"{key!r}: ", item) for key, item in value.items()) if issubclass(kind, dict) else None
    fields = (f"{name}=" for name in kind._fields) if hasattr(kind, "_fields") else itertools.repeat("")
    items = list(itertools.islice(labelled or zip(fields, value, strict=False), _PREVIEWED_ITEMS))
    lines = [
        (view.line() if labelled else view.labelled()) if (view := view_of(item)) else preview(item, depth + 1)
        for _, item in items
    ]
    if not any(lines):
        return None
    shown = [label + (line or repr(item)[: text.LINE_WIDTH]) for (label, item), line in zip(items, lines, strict=True)]
    opening, closing = "{}" if labelled else "[]" if issubclass(kind, list) else "()"
    return opening + ", ".join(shown + ["…"] * (len(value) > len(items))) + closing


def _title(value: Any, prefix: str = "") -> str:
    return prefix + text.heading(value.dtype.base_dtype.name, None if value.shape.rank is None else list(value.shape))


def _symbolic(value: Any) -> View:
    return View(f"{_title(value)} symbolic, no value here")


def _array(tensor: Any) -> text.Array:
    try:
        array = np.asarray(memoryview(tensor))  # no copy, where the dtype and device allow it
    except (TypeError, ValueError, BufferError):
        array = np.asarray(tensor.numpy(), dtype=object if tensor.dtype == tf.string else None)
    return array.view(array.dtype[0]) if array.dtype.names else array  # quantized types


def _dense(tensor: Any) -> View:
    if tensor.dtype in (tf.resource, tf.variant):
        return View(f"{_title(tensor)} handle")
    row_count = tensor.shape[0] if tensor.shape.rank else 0
    fetch = functools.cache(lambda: _array(tensor))
    view = Rows(_title(tensor), row_count, fetch)
    view.cells = lambda: cells.Dense(tensor.dtype.name, fetch())
    return view


def _without_values(title: str, components: list[object]) -> View | None:
    """A view that says why, if some component of a composite tensor has no value."""
    missing = next((part for part in components if not isinstance(part, graphs.EagerTensor)), None)
    if missing is None:
        return None
    return View(f"{title} {missing!r}" if type(missing) is Unknown else f"{title} symbolic, no value here")


def _ragged(value: Any) -> View:
    flat, splits = value.flat_values, value.nested_row_splits
    if missing := _without_values("ragged", [flat, *splits]):
        return missing
    count = splits[0].shape[0] - 1
    title = text.heading(flat.dtype.name, [count, *value.shape[1:]])
    view = Rows(title, count, lambda: RaggedRows(_array(flat), [_array(level) for level in splits], range(count)))
    view.cells = lambda: cells.Ragged(flat.dtype.name, _array(flat), [_array(level) for level in splits])
    return view


def _sparse(value: Any) -> View:
    parts = {name: getattr(value, name) for name in ("indices", "values", "dense_shape")}
    if missing := _without_values("sparse", [part for part in parts.values() if part is not None]):
        return missing
    shape = None if value.dense_shape is None else _array(value.dense_shape).tolist()
    form = "sparse" if isinstance(value, tf.SparseTensor) else "slices"
    values = _array(value.values)
    line = text.summary(f"{text.heading(value.values.dtype.name, shape)} {form}", values, values)
    view = Parts(line, [Child(name, part, f".{name}") for name, part in parts.items()])
    view.cells = lambda: _sparse_cells(value.values.dtype.name, _array(value.indices), values, shape)
    return view


def _sparse_cells(dtype: str, indices: text.Array, values: text.Array, shape: list[int] | None) -> cells.Cells:
    if shape is None:  # IndexedSlices need not know how many rows there are
        shape = [int(indices.max(initial=-1)) + 1, *values.shape[1:]]
    return cells.Sparse(dtype, indices[:, None] if indices.ndim == 1 else indices, values, shape)


def _tensor_array(value: Any) -> View:
    if missing := _without_values("TensorArray", [value.flow]):
        return missing
    return _TensorArray(value)


class _TensorArray(View):
    """A TensorArray, with an element in each row."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.row_count = int(array.size())
        super().__init__(f"TensorArray of {self.row_count} {array.dtype.name}")

    def page(self, start: int = 0, count: int = 0) -> list[Child]:
        indices = range(self.row_count)[start:][: count or None]
        return [Child(f"[{index}]", self._item(index), f".read({index})") for index in indices]

    def _item(self, index: int) -> object:
        try:
            return graphs.peek(self._array, index)
        except tf.errors.OpError:
            return Unknown("it has not been written")
