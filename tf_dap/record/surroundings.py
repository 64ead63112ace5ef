"""What the real Python stack says about a call that has just begun."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import tensorflow as tf

from tf_dap.source_map.snapshots import ABSENT, cell_value, instance_dict
from tf_dap.tf_internals import generated_code

_LAYER_METHODS = {"call", "__call__", "tf__call", "tf____call__"}


def frames_between(frame: FrameType | None, outer: FrameType | None) -> Iterator[FrameType]:
    while frame and frame is not outer:
        yield frame
        frame = frame.f_back


def is_plumbing(frame: FrameType, caller: FrameType) -> bool:
    """A frame that eager code would not have, or that belongs to the caller's own statement."""
    module = str(frame.f_globals.get("__name__"))
    return generated_code.is_autograph_module(module) or frame.f_code.co_filename == caller.f_code.co_filename


def obstacle(frame: FrameType, outer: FrameType | None) -> str | None:
    """Why the ops that a function makes are not the ones that will run, if they are not."""
    for inner in frames_between(frame.f_back, outer):
        if generated_code.is_vectorizer(inner):
            return (
                "tf.vectorized_map and jacobians trace this code for one imaginary element and then run other ops "
                "for the whole batch. To stop here, use tf.map_fn or experimental_use_pfor=False"
            )
    return None


def is_layer(value: object) -> bool:
    return hasattr(type(value), "add_weight") and hasattr(type(value), "call")


def layer_name(frame: FrameType, outer: FrameType | None) -> str | None:
    """The innermost Keras layer or tf.Module whose call is running."""
    for inner in frames_between(frame, outer):
        if inner.f_code.co_name in _LAYER_METHODS:
            owner = inner.f_locals.get("self")
            if is_layer(owner) or issubclass(type(owner), tf.Module):
                attributes = instance_dict(owner)
                return f"{attributes.get('name') or attributes.get('_name')} ({type(owner).__name__})"
    return None


def functions_of(code: CodeType) -> list[FunctionType]:
    """A frame does not lead to its function, so this searches the heap. Call it sparingly."""
    return [found for found in gc.get_referrers(code) if type(found) is FunctionType and found.__code__ is code]


def closure_cells(frame: FrameType, candidates: list[FunctionType], names: set[str]) -> dict[str, CellType]:
    code, values = frame.f_code, frame.f_locals
    found: list[dict[str, Any]] = []
    for function in candidates:
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if all(cell_value(cell) is values.get(name, ABSENT) for name, cell in cells.items()):
            found.append({name: cells[name] for name in names if name in cells})
    is_certain = found and all(other[name] is cell for other in found for name, cell in found[0].items())
    return found[0] if is_certain else {}
