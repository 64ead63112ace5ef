"""Breakpoints, stops and steps through pdb."""

from __future__ import annotations

import bdb
import contextlib
import functools
import os
import pdb
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any, NoReturn

from tf_dap.breakpoints.status import BreakpointStatus
from tf_dap.frames.debugger import RUNNING, Motion, Point, Step
from tf_dap.frames.shadow import ShadowFrame
from tf_dap.hosts.host import OWN_FOLDER, Host, Services
from tf_dap.hosts.terminal.prompt import Prompt
from tf_dap.source_map.breakpoints import Breakpoints


class TerminalHost(Host):
    step_over_ends_on_return = False
    interruptions = (bdb.BdbQuit, pdb.Restart)

    def __init__(self, running: pdb.Pdb | None = None) -> None:
        super().__init__()
        self.services: Services | None = None
        self._hidden = (OWN_FOLDER, "<")
        paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
        self._libraries = tuple(os.path.join(_canonical(path), "") for path in paths)
        self._breakpoints = Breakpoints({})
        self.names: frozenset[str] = frozenset()
        """Function breakpoints."""
        self._muted: set[int] = set()
        self._pdb = Prompt.made_of(running or pdb.Pdb(nosigint=True), self)
        self._is_guest = running is not None
        if not running:
            self._pdb.reset()

    @classmethod
    def of_running_pdb(cls) -> TerminalHost | None:
        running = getattr(sys.gettrace(), "__self__", None)
        return cls(running) if isinstance(running, pdb.Pdb) else None

    @classmethod
    def standing_by(cls) -> TerminalHost:
        """For a program that has already begun."""
        host, bottom = cls(), sys._getframe()
        while bottom.f_back:
            bottom = bottom.f_back
        host._begin(bottom)
        return host

    def add_breakpoint(self, path: str, line: int) -> None:
        self._pdb.set_break(path, line)

    def run(self, program: Callable[[], object]) -> None:
        """Run until the first breakpoint."""
        self._begin(sys._getframe())
        try:
            program()
        finally:
            self.settrace(None)

    def _begin(self, bottom: FrameType) -> None:
        self._pdb.botframe = bottom
        if not os.environ.get("PYTHONBREAKPOINT"):
            sys.breakpointhook = self._on_breakpoint_call
        self._pdb.set_continue()
        self._resume_tracing()

    def end_program(self, status: int) -> NoReturn:
        """Unlike BdbQuit, SystemExit passes the program's `except Exception`."""
        if threading.current_thread() is threading.main_thread():
            raise bdb.BdbQuit if self._is_guest else SystemExit(status)  # `python -m pdb` restarts after an exit
        sys.stdout.flush()
        os._exit(status)  # the main thread is waiting inside TensorFlow

    def _on_breakpoint_call(self, *args: object, **kwargs: object) -> None:
        if not (self.services and self.services.on_breakpoint_call()):
            self._pdb.set_next(sys._getframe(1))
            self._resume_tracing()

    def _resume_tracing(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if self._pdb.breaks or self._pdb.stoplineno != -1:
            frame = sys._getframe().f_back
            while frame:
                if self.is_shown(frame.f_code.co_filename):
                    frame.f_trace = self._pdb.trace_dispatch
                frame = frame.f_back
            self.settrace(self._pdb.trace_dispatch)

    def connect(self, services: Services) -> None:
        self.services = services

    def hide(self, path_prefix: str) -> None:
        self._hidden = (*self._hidden, path_prefix)  # type: ignore[assignment]

    def say(self, message: str) -> None:
        print(f"tf-dap: {message}", file=sys.stderr, flush=True)

    def report(self, path: str, line: int, status: BreakpointStatus) -> None:
        """A terminal has no gutter; the runtime has said what there is to say."""

    def canonical(self, filename: str) -> str:
        return _canonical(filename)

    def is_users(self, filename: str) -> bool:
        path = _canonical(filename)
        is_library = path.startswith(self._libraries) or f"{os.sep}site-packages{os.sep}" in path
        return not (is_library or filename.startswith(self._hidden))

    def can_stop_in(self, filename: str) -> bool:
        return self.is_shown(filename)

    def is_shown(self, filename: str) -> bool:
        return self.is_users(filename) or _canonical(filename) in self._pdb.breaks

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        tracer, ident = sys.gettrace(), threading.get_ident()
        is_outermost = ident not in self._muted
        self.settrace(None)
        self._muted.add(ident)
        try:
            yield
        finally:
            self.settrace(tracer)
            if is_outermost:
                self._muted.discard(ident)
                self._resume_tracing()

    @contextlib.contextmanager
    def unmuted(self) -> Iterator[None]:
        tracer = sys.gettrace()
        self.settrace(self._pdb.trace_dispatch)
        try:
            yield
        finally:
            self.settrace(tracer)

    def breakpoints(self) -> Breakpoints:
        lines = {path: frozenset(armed) for path, armed in self._pdb.breaks.items()}
        places = ((path, line) for path, armed in lines.items() for line in armed)
        points = {place: self._pdb.get_breaks(*place) for place in places}
        conditions = {place: found[0].cond for place, found in points.items() if len(found) == 1 and found[0].cond}
        fresh = Breakpoints(lines, self.names, self.fault_filters, conditions)
        if not fresh.is_like(self._breakpoints):
            self._breakpoints = fresh
        return self._breakpoints

    def motion(self) -> Motion:
        debugger: Any = self._pdb
        over, out = debugger.stopframe, debugger.returnframe
        if isinstance(out, ShadowFrame) and out is not over:
            return Motion(Step.OUT, out.call, caller) if (caller := out.calling_call()) else RUNNING
        if isinstance(over, ShadowFrame):
            return Motion(Step.OVER, over.call, by_op=debugger.steps_by_op)
        return Motion(Step.INTO, by_op=debugger.steps_by_op) if over is None else RUNNING

    def step_into(self) -> None:
        self._pdb.set_step()

    def step_by_op(self, by_op: bool) -> None:
        self._pdb.steps_by_op = by_op

    def step_over(self, frame: Any, is_new: bool = True) -> None:
        self._pdb.set_next(frame)

    def is_hit(self, frame: ShadowFrame, point: Point) -> bool:
        if isinstance(point, str):
            return True
        assert frame.call
        on_that_line: Any = SimpleNamespace(
            f_lineno=point, f_code=frame.f_code, f_globals=frame.f_globals, f_locals=frame.f_locals
        )
        found, is_certain = bdb.effective(frame.call.function.path, point, on_that_line)
        if found and is_certain and found.temporary:
            self._pdb.do_clear(str(found.number))
        elif found:
            self._pdb.currentbp = found.number
        return found is not None

    def stop(self, frame: Any, point: Point | None) -> None:
        self._pdb.user_line(frame)

    def stop_at_fault(self, frame: Any) -> None:
        self.say(f"{frame.fault.title}: {frame.fault.description}")
        self._pdb.user_line(frame)


@functools.cache
def _canonical(filename: str) -> str:
    return filename if filename.startswith("<") else os.path.normcase(os.path.realpath(filename))
