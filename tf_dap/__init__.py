"""A debugger for TensorFlow graphs. The public surface is listed in docs/reference.md."""

from __future__ import annotations

import sys
from types import CodeType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tf_dap.wrapper import DebugWrapperSession

__version__ = "0.1.0"
__all__ = ["DebugWrapperSession"]


def __getattr__(name: str) -> Any:
    if name != "DebugWrapperSession":
        raise AttributeError(f"module 'tf_dap' has no attribute {name!r}")
    from tf_dap import wrapper

    wrapper.start_recording()
    return wrapper.DebugWrapperSession


def _mentions(code: CodeType, name: str) -> bool:
    return name in code.co_names or any(_mentions(c, name) for c in code.co_consts if isinstance(c, CodeType))


def _record_for_importer() -> None:
    """A session is wrapped after its graph is built, which is too late to learn what the names held."""
    frame = sys._getframe(1).f_back
    while frame and frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame and _mentions(frame.f_code, "DebugWrapperSession"):
        __getattr__("DebugWrapperSession")


_record_for_importer()
