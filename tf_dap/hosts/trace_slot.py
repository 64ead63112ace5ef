"""Takes a thread's `sys.settrace` slot from pydevd, and gives it back."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from tf_dap.hosts.host import OWN_FOLDER


class TraceSlot:
    def __init__(self, settrace: Callable[[Any], None]) -> None:
        self._settrace = settrace
        self.muted_above: dict[int, FrameType | None] = {}
        """By thread: the innermost frame whose `f_trace` is still pydevd's to set."""

    @contextlib.contextmanager
    def emptied(self) -> Iterator[None]:
        tracer, ident = sys.gettrace(), threading.get_ident()
        self._settrace(None)
        is_outermost = ident not in self.muted_above
        if is_outermost:
            self.muted_above[ident] = _first_foreign_frame()
        try:
            yield
        finally:
            if is_outermost:
                del self.muted_above[ident]
            self._settrace(tracer)

    @contextlib.contextmanager
    def given_to(self, debuggers_tracer: Any) -> Iterator[None]:
        tracer, ident = sys.gettrace(), threading.get_ident()
        muted_above = self.muted_above.pop(ident, None)
        self._settrace(debuggers_tracer)
        try:
            yield
        finally:
            self._settrace(tracer)
            if muted_above:
                self.muted_above[ident] = muted_above


def _first_foreign_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename.startswith(OWN_FOLDER) or frame.f_globals is vars(contextlib)):
        frame = frame.f_back
    return frame
