"""Places where pydevd would act without us, as on a real frame that a shadow frame stands for."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from tf_dap.hosts.host import Services
from tf_dap.hosts.trace_slot import TraceSlot


def translate_uncaught_exceptions(db: Any, services: Services) -> None:
    original = db.do_stop_on_unhandled_exception

    def stop(thread: Any, frame: Any, frames_by_id: Any, exc_info: Any) -> None:
        original(thread, services.frames_of(exc_info[2]) or frame, frames_by_id, exc_info)

    db.do_stop_on_unhandled_exception = stop


def share_breakpoint_calls(services: Services) -> None:
    def shared(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def hook(*args: Any, **kwargs: Any) -> Any:
            return None if services.on_breakpoint_call() else original(*args, **kwargs)

        return hook

    debugpy: Any = sys.modules["debugpy"]
    debugpy.breakpoint = shared(debugpy.breakpoint)
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = shared(sys.breakpointhook)


def spare_muted_frames(db: Any, slot: TraceSlot) -> None:
    """pydevd takes over every frame's `f_trace` on a pause or a new breakpoint, the recorder's too."""
    original = db.set_trace_for_frame_and_parents

    def set_trace(ident: int, frame: Any, **options: Any) -> None:
        original(ident, slot.muted_above.get(ident, frame), **options)

    db.set_trace_for_frame_and_parents = set_trace


def before_hanging_up(db: Any, conclude: Callable[[], None]) -> None:
    """pydevd hangs up as soon as the program's threads have ended, which is before `atexit`."""
    original = db.dispose_and_kill_all_pydevd_threads

    def dispose(*args: Any, **kwargs: Any) -> None:
        if not (db.pydb_disposed or db.has_user_threads_alive()):
            conclude()
        original(*args, **kwargs)

    db.dispose_and_kill_all_pydevd_threads = dispose
