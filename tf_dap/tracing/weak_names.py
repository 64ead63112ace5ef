"""Keeps the names of a line that puts a Keras model together, for the traces that come later.

The objects are held weakly, or no model would ever be freed.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from types import FrameType
from typing import Any

from tf_dap.source_map.snapshots import ABSENT, Unknown
from tf_dap.tf_internals.keras_graphs import is_keras_tensor_class
from tf_dap.tracing.surroundings import locals_of

_MAX_ITEMS = 200
_MAX_DEPTH = 3
_PLAIN = (type(None), bool, int, float, str, bytes)


def of_frame(frame: FrameType, wanted: set[str], assigned: Mapping[str, object]) -> dict[str, object]:
    """Weak copies of a frame's names, and of the values that its line is about to assign.

    Of a module's names, only KerasTensors and the `wanted` plain values are kept.
    """
    bound = locals_of(frame)
    is_module = bound is frame.f_globals
    names = {}
    for name, value in {**bound, **assigned}.items():
        is_plain_and_wanted = name in wanted and type(value) in _PLAIN
        if is_module and not is_plain_and_wanted and not has_keras_tensors(value):
            continue
        copy = weak_copy(value)
        if copy is not ABSENT:
            names[name] = copy
    return names


def _is_small_container(value: Any) -> bool:
    return type(value) in (list, tuple, dict) and len(value) <= _MAX_ITEMS


def has_keras_tensors(value: Any, levels_left: int = _MAX_DEPTH) -> bool:
    if levels_left and _is_small_container(value):
        items = value.values() if type(value) is dict else value
        return any(has_keras_tensors(item, levels_left - 1) for item in items)
    return is_keras_tensor_class(type(value))


def weak_copy(value: Any, levels_left: int = _MAX_DEPTH) -> object:
    """Copy a value with weak references in place of its objects. ABSENT stands for an object that allows none."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if levels_left and _is_small_container(value):
        if kind is dict:
            return {key: weak_copy(item, levels_left - 1) for key, item in value.items() if type(key) in _PLAIN}
        return kind(weak_copy(item, levels_left - 1) for item in value)
    try:
        return weakref.ref(value)
    except TypeError:
        return ABSENT


def resolved(copy: Any, tensors: Mapping[int, object]) -> object:
    """Undo `weak_copy`, and put the tensors of a model's call in place of the KerasTensors."""
    kind = type(copy)
    if kind in _PLAIN:
        return copy
    if kind is dict:
        return {key: resolved(item, tensors) for key, item in copy.items()}
    if kind in (list, tuple):
        return kind(resolved(item, tensors) for item in copy)
    value = None if copy is ABSENT else copy()
    if value is None:
        return Unknown("it was not kept once the model was built")
    if is_keras_tensor_class(type(value)):
        return tensors.get(id(value), Unknown("this call of the model has not computed it"))
    return value


def comparable(copy: Any) -> object:
    """A weak copy with ids in place of its references, since comparing these would call `==` on KerasTensors."""
    kind = type(copy)
    if kind in _PLAIN:
        return copy
    if kind is dict:
        return [comparable(item) for item in copy.values()]
    if kind in (list, tuple):
        return [comparable(item) for item in copy]
    return id(copy)
