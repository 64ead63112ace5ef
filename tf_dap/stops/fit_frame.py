"""Adds the name `batch` to the user's frame that has called Keras' `fit`, `evaluate` or `predict`."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType

from tf_dap.stops.python_frames import AnyFrame, PythonFrame
from tf_dap.stops.shadow import frames_from
from tf_dap.tracing.frameworks import is_framework_module


def with_batch(innermost: AnyFrame, batch: Callable[[], object]) -> AnyFrame:
    """The same stack, but the caller of Keras' loop has the step's data as `batch`, unless it has that name already."""
    in_keras: list[FrameType] = []
    for frame in frames_from(innermost):
        if not isinstance(frame, FrameType):
            break
        if is_framework_module(frame.f_globals.get("__name__")):
            in_keras.append(frame)
            continue
        shown = PythonFrame(frame, frame.f_lineno, frame.f_back, defaults=lambda: {"batch": batch()})
        for callee in reversed(in_keras):
            shown = PythonFrame(callee, callee.f_lineno, shown)
        return shown
    return innermost
