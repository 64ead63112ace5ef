"""Breakpoints and stops through JetBrains' pydevd."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import pydevd_tracing
from _pydevd_bundle import pydevd_breakpoints, pydevd_constants, pydevd_frame, pydevd_frame_utils, pydevd_vars
from _pydevd_bundle import pydevd_comm_constants as commands

from tf_dap.breakpoints.status import BreakpointStatus
from tf_dap.frames.debugger import Motion, Point
from tf_dap.frames.shadow import ShadowFrame
from tf_dap.hosts.host import OWN_FOLDER, Host, Services
from tf_dap.hosts.pycharm import files, tracing
from tf_dap.hosts.pycharm.hooks import around
from tf_dap.hosts.pycharm.stepping import Stepping
from tf_dap.hosts.pycharm.tracing import frames_from, thread_info
from tf_dap.source_map.breakpoints import Breakpoints

_TOO_LATE = "This library file had no breakpoint when earlier graphs were traced, so those cannot stop in it."


class PyCharmHost(Host):
    step_over_ends_on_return = hasattr(sys, "monitoring")  # as under debugpy, so a graph steps alike in both

    def __init__(self) -> None:
        super().__init__()
        self._first_db = pydevd_constants.get_global_debugger()
        self.settrace = pydevd_tracing.TracingFunctionHolder._original_tracing or sys.settrace
        self.hide(OWN_FOLDER)
        self._tracing = tracing.in_use(self._db, self.settrace)
        self._stepping = Stepping(self._db, self._tracing, self.is_users)
        self._services: Services | None = None
        self._breakpoints: tuple[object, Breakpoints] = None, Breakpoints({})
        self._passed_over: set[str] = set()
        self._last_error: BaseException | None = None
        around(type(self._db), "do_wait_suspend", self._suspend)

    @property
    def _db(self) -> Any:
        """A forked child has a new one, and a program that PyCharm has left has none."""
        return pydevd_constants.get_global_debugger() or self._first_db

    def connect(self, services: Services) -> None:
        from tf_dap.hosts.pycharm import editing, variables  # not before the program imports NumPy

        self._services = services
        variables.install(services)
        editing.install(self)
        self._judge_new_breakpoints(services)
        self._translate_uncaught_exceptions(services)
        self._share_breakpoint_hook(services)

    def hide(self, path_prefix: str) -> None:
        files.hide(path_prefix)

    def say(self, message: str) -> None:
        print(f"tf-dap: {message}", file=sys.stderr, flush=True)  # pydevd's own messages end at 1,000 characters

    def report(self, path: str, line: int, status: BreakpointStatus) -> None:
        """The protocol cannot mark a breakpoint. The runtime also says the reason."""

    def canonical(self, filename: str) -> str:
        return files.canonical(filename)

    def is_users(self, filename: str) -> bool:
        return not files.is_hidden(filename) and bool(self._db.in_project_scope(filename))

    def can_stop_in(self, filename: str) -> bool:
        """PyCharm has no "just my code", and recording every library would be slow. A breakpoint asks for one."""
        if self.is_users(filename):
            return True
        path = self.canonical(filename)
        if path in self.breakpoints().lines:
            return not files.is_untraced(filename)
        self._passed_over.add(path)
        return False

    def breakpoints(self) -> Breakpoints:
        db, (revision, known) = self._db, self._breakpoints
        if revision != (latest := (db, db.mtime)) or known.faults is not self.fault_filters:
            lines = {path: frozenset(armed) for path, armed in db.breakpoints.copy().items() if armed}
            if lines != known.lines or known.faults is not self.fault_filters:
                known = Breakpoints(lines, faults=self.fault_filters)
            self._breakpoints = latest, known
        return known

    def is_evaluating(self) -> bool:
        if super().is_evaluating() or self._db.pydb_disposed:
            return True
        return bool(getattr(threading.current_thread(), "is_pydev_daemon_thread", False) or thread_info().is_tracing)

    def muted(self) -> contextlib.AbstractContextManager[None]:
        return self._tracing.muted()

    def unmuted(self) -> contextlib.AbstractContextManager[None]:
        return self._tracing.unmuted(self._db)

    def motion(self) -> Motion:
        return self._stepping.motion()

    def step_into(self) -> None:
        self._stepping.into(self._db)

    def step_by_op(self, by_op: bool) -> None:
        self._stepping.by_op(by_op)

    def step_over(self, frame: ShadowFrame, is_new: bool = True) -> None:
        self._stepping.over(self._db, frame)

    def is_hit(self, frame: ShadowFrame, point: Point) -> bool:
        """A breakpoint that only logs stops too: PyCharm prints its message, and resumes."""
        db, info = self._db, thread_info()
        if (found := self._breakpoint_at(frame, point)) is None or not self._condition_holds(found, frame):
            return False
        info.pydev_message = ""
        if found.expression is not None:
            pydevd_frame.handle_breakpoint_expression(found, info, frame)
        if found.is_logpoint and info.pydev_message:
            db.writer.add_command(db.cmd_factory.make_io_message(info.pydev_message + os.linesep, "1"))
        return True

    def _condition_holds(self, point: Any, frame: ShadowFrame) -> bool:
        if not point.has_condition:
            return True
        outcome = pydevd_frame.handle_breakpoint_condition(self._db, thread_info(), point, frame)
        try:
            return bool(outcome)
        except Exception as error:  # such as a tensor of several elements
            self.say(f"The condition {point.condition} is neither true nor false: {error}")
            return True

    def _breakpoint_at(self, frame: ShadowFrame, point: Point | None) -> Any:
        assert frame.call
        return self._db.breakpoints.get(frame.call.function.path, {}).get(point)

    def stop(self, frame: ShadowFrame, point: Point | None) -> None:
        info = thread_info()
        message, was_held = info.pydev_message, self._wait_if_held(frame)
        if found := self._breakpoint_at(frame, point):
            self._stop(frame, commands.CMD_SET_BREAK, message, all_threads=found.suspend_policy == "ALL")
        elif not was_held and info.pydev_step_cmd != -1:
            self._stop(frame, info.pydev_step_cmd)

    def stop_at_fault(self, frame: ShadowFrame) -> None:
        assert frame.fault
        self._wait_if_held(frame)
        self.say(f"{frame.fault.title}: {frame.fault.description}")
        self._stop(frame, commands.CMD_STEP_CAUGHT_EXCEPTION, frame.fault.title, all_threads=True)

    def on_exception(self, error: BaseException, frame: Callable[[], ShadowFrame], leaves_user_code: bool) -> None:
        point = pydevd_breakpoints.get_exception_breakpoint(type(error), self._db.break_on_caught_exceptions)
        if leaves_user_code or not point or (point.notify_on_first_raise_only and error is self._last_error):
            return
        self._last_error, shown = error, frame()
        pydevd_frame_utils.add_exception_to_frame(shown, (type(error), error, error.__traceback__))
        with self.evaluating():
            if self._condition_holds(point, shown):
                self._stop(shown, commands.CMD_STEP_CAUGHT_EXCEPTION, f"python-{point.qname}")

    def _wait_if_held(self, frame: ShadowFrame) -> bool:
        """By a pause, or for another thread's stop. A breakpoint or fault still gets a stop of its own."""
        if is_held := thread_info().pydev_state == pydevd_constants.STATE_SUSPEND:
            self._wait(frame)
        return bool(is_held)

    def _stop(self, frame: ShadowFrame, reason: int, message: str = "", all_threads: bool = False) -> None:
        thread_info().pydev_message = message
        self._db.set_suspend(threading.current_thread(), reason, suspend_other_threads=all_threads)
        self._wait(frame)

    def _wait(self, frame: ShadowFrame) -> None:
        with self.muted():
            self._db.do_wait_suspend(threading.current_thread(), frame, "line", None)
        thread_info().pydev_message = ""

    def _suspend(self, wait: Callable[..., None], db: Any, thread: Any, frame: Any, *args: Any, **kwargs: Any) -> None:
        """Every stop comes through here, pydevd's own too."""
        if self._stepping.passes_over(thread, frame):
            return
        if isinstance(frame, FrameType):
            # pydevd counts frames to find the caller of breakpoint(), and finds our hook.
            frame = next((f for f in frames_from(frame) if not f.f_code.co_filename.startswith(OWN_FOLDER)), frame)
            if self._services:  # a function that is traced can also run eagerly
                self._services.on_python_hit(self.canonical(frame.f_code.co_filename), frame.f_lineno)
        with self.evaluating(), _findable(thread, frame):
            wait(db, thread, frame, *args, **kwargs)
        self._stepping.resumed(db, frame)

    def _judge_new_breakpoints(self, services: Services) -> None:
        judged = self.breakpoints().lines

        def changed(note_change: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            nonlocal judged
            note_change(*args, **kwargs)
            earlier, judged = judged, self.breakpoints().lines
            for path, lines in judged.items():
                for line in sorted(lines.difference(earlier.get(path, ()))):
                    if message := services.status(path, line).message or (path in self._passed_over and _TOO_LATE):
                        self.say_once(f"Breakpoint at {os.path.basename(path)}:{line}: {message}")
            services.on_breakpoints_changed()

        around(type(self._db), "on_breakpoints_changed", changed)

    def _share_breakpoint_hook(self, services: Services) -> None:
        def shared(hook: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if not services.on_breakpoint_call():
                with self.muted():
                    hook(*args, **kwargs)

        if not os.environ.get("PYTHONBREAKPOINT"):
            around(sys, "breakpointhook", shared)

    def _translate_uncaught_exceptions(self, services: Services) -> None:
        def stop(show: Callable[..., None], db: Any, thread: Any, frame: Any, by_id: Any, exc_info: Any) -> None:
            show(db, thread, services.frames_of(exc_info[2]) or frame, by_id, exc_info)

        around(type(self._db), "stop_on_unhandled_exception", stop)


@contextlib.contextmanager
def _findable(thread: Any, frame: Any) -> Iterator[None]:
    """pydevd looks for the frame of a request on the real stack, and in this table."""
    if not isinstance(frame, ShadowFrame):
        yield
        return
    thread_id = pydevd_constants.get_current_thread_id(thread)
    before = pydevd_vars.get_additional_frames_by_id(thread_id)
    pydevd_vars.add_additional_frame_by_id(thread_id, {**(before or {}), **{id(f): f for f in frames_from(frame)}})
    try:
        yield
    finally:
        if before is None:
            pydevd_vars.remove_additional_frame_by_id(thread_id)
        else:
            pydevd_vars.add_additional_frame_by_id(thread_id, before)
