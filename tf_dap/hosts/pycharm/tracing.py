"""The two ways in which JetBrains' pydevd follows a thread: a trace function, or PEP 669 events."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Protocol

from _pydevd_bundle import pydevd_constants
from _pydevd_bundle.pydevd_additional_thread_info import set_additional_thread_info

from tf_dap.hosts.pycharm.hooks import around
from tf_dap.hosts.trace_slot import TraceSlot


def thread_info() -> Any:
    return set_additional_thread_info(threading.current_thread())


def frames_from(frame: Any) -> Iterator[Any]:
    while frame is not None:
        yield frame
        frame = frame.f_back


class Tracing(Protocol):
    def muted(self) -> contextlib.AbstractContextManager[None]: ...
    def unmuted(self, db: Any) -> contextlib.AbstractContextManager[None]: ...

    def follow(self, db: Any, frames: Iterable[FrameType]) -> None:
        """A step may end in these frames of the calling thread, which pydevd chose to skip when they began."""


class _Settrace:
    def __init__(self, db: Any, settrace: Callable[[Any], None]) -> None:
        self._slot = TraceSlot(settrace)
        around(type(db), "set_trace_for_frame_and_parents", self._spare_muted_frames)

    def muted(self) -> contextlib.AbstractContextManager[None]:
        return self._slot.emptied()

    def unmuted(self, db: Any) -> contextlib.AbstractContextManager[None]:
        return self._slot.given_to(db.get_thread_local_trace_func())

    def follow(self, db: Any, frames: Iterable[FrameType]) -> None:
        db.set_trace_for_frame_and_parents(sys._getframe())

    def _spare_muted_frames(self, set_trace: Callable[..., None], db: Any, frame: Any, **options: Any) -> None:
        """pydevd takes over every frame's `f_trace` on a pause or a new breakpoint, the recorder's too."""
        limits = list(self._slot.muted_above.values())
        set_trace(db, next((outer for outer in frames_from(frame) if outer in limits), frame), **options)


class _Monitoring:
    def __init__(self) -> None:
        self._monitoring: Any = getattr(sys, "monitoring")  # noqa: B009  (unknown to mypy on 3.11)
        self._callbacks: Any = sys.modules["_pydevd_bundle.pydevd_pep_669_tracing"]  # may be the compiled one

    def muted(self) -> contextlib.AbstractContextManager[None]:
        return self._seen_as(None)

    def unmuted(self, db: Any) -> contextlib.AbstractContextManager[None]:
        return self._seen_as(thread_info())

    def follow(self, db: Any, frames: Iterable[FrameType]) -> None:
        if self._monitoring.get_tool(self._monitoring.DEBUGGER_ID):
            for frame in frames:
                self._callbacks._enable_line_tracing(frame.f_code)
                self._callbacks._enable_return_tracing(frame.f_code)

    def _seen_as(self, info: Any) -> contextlib.AbstractContextManager[None]:
        thread = self._callbacks._get_thread_info(True, 1)
        return _SeenAs(thread, info) if thread and thread.trace else contextlib.nullcontext()


class _SeenAs:
    """Every PEP 669 callback passes over a thread that has no `additional_info`, and caches nothing about it.

    This is a class because a step could end in the frames of `contextlib.contextmanager`.
    """

    def __init__(self, thread: Any, info: Any) -> None:
        self._thread, self._other = thread, info

    def __enter__(self) -> None:
        self._thread.additional_info, self._other = self._other, self._thread.additional_info

    def __exit__(self, *_: object) -> None:
        self._thread.additional_info = self._other


def in_use(db: Any, settrace: Callable[[Any], None]) -> Tracing:
    return _Monitoring() if pydevd_constants.USE_LOW_IMPACT_MONITORING else _Settrace(db, settrace)
