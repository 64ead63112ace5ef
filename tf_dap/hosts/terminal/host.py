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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import IO, NoReturn, Self, TypeVar, cast

from tf_dap.hosts.frames import OWN_FOLDER, Frame, first_foreign_frame
from tf_dap.hosts.host import Host
from tf_dap.hosts.terminal.prompt import Prompt
from tf_dap.processes import commands
from tf_dap.processes.handover import Handover, LeaderAddress
from tf_dap.processes.leader import Leader, LocalLeader
from tf_dap.processes.remote import RemoteLeader, RemoteTerminal
from tf_dap.source_map.breakpoints import Breakpoints, HitCounter
from tf_dap.stops.debugger import RUNNING, Motion, StepKind
from tf_dap.stops.shadow import ShadowFrame, frames_from
from tf_dap.stops.stop import Point, Stop

T = TypeVar("T")

_CONTINUING = -1  # pdb's `stoplineno` after `continue`


class _ThreadState(threading.local):
    """Whether a thread is inside `muted`."""

    is_muted = False


class TerminalHost(Host):
    """pdb: the one that is `running` the program, or else one of our own. It follows Python on the main thread only."""

    step_over_ends_on_return = False
    interruptions = (bdb.BdbQuit, pdb.Restart)

    def __init__(self, running: pdb.Pdb | None = None) -> None:
        super().__init__()
        self._hidden: tuple[str, ...] = (OWN_FOLDER, "<")
        paths = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
        self._libraries = tuple(os.path.join(_canonical(path), "") for path in paths)
        self.names: frozenset[str] = frozenset()
        """Function breakpoints."""
        self._tracing = _ThreadState()
        self._leader: Leader = LocalLeader()
        debugger = running or pdb.Pdb(nosigint=True)
        self._pdb = Prompt.made_of(
            debugger, self, lambda: self._leader.exclusive_terminal(), lambda: self.end_program(1)
        )
        self._is_guest = running is not None
        """Whether the pdb is the user's own, which was there before tf-dap."""
        if not running:
            self._pdb.reset()

    @classmethod
    def of_running_pdb(cls) -> TerminalHost | None:
        """A host for the pdb that is tracing this thread, if there is any."""
        _move_pdb_to_settrace()
        running = getattr(sys.gettrace(), "__self__", None)
        return cls(running) if isinstance(running, pdb.Pdb) else None

    def stand_by(self) -> Self:
        """Begin in a program that is already running."""
        bottom = sys._getframe()
        while bottom.f_back:
            bottom = bottom.f_back
        self._begin(bottom)
        return self

    def follow(self, address: LeaderAddress) -> RemoteLeader:
        """Make this the host of a child process, whose notices and prompt appear in the leader's terminal."""
        leader = RemoteLeader(address)
        self._leader = leader
        terminal = cast(IO[str], RemoteTerminal(leader))
        self._pdb.stdin = terminal
        self._pdb.stdout = terminal
        self._pdb.use_rawinput = False
        self._pdb.prompt = f"(Pdb {os.getpid()}) "
        return leader

    def hand_over(self, command: Sequence[str]) -> Handover | None:
        if not self.has_filters() or self.is_evaluating():
            return None
        reason = commands.why_handover_is_lost(command)
        if reason:
            self._note_unchecked_child(reason)
        filters = self.filters
        return Handover(
            self._leader.address(), filters.settings, filters.ignored, self._report_folder(), self._findings_file()
        )

    def before_fork(self) -> None:
        if self.has_filters() or self._pdb.breaks or self.names:
            self._leader.address()  # which opens its port

    def after_fork(self) -> None:
        address = self._leader.after_fork()
        if address:
            self.follow(address)
        else:
            self._leader = LocalLeader()

    def _report_folder(self) -> str | None:
        return None

    def _findings_file(self) -> str | None:
        return None

    def say(self, message: str) -> None:
        self._leader.say(message)

    def add_breakpoint(self, path: str, line: int) -> None:
        self._pdb.set_break(path, line)

    def run(self, program: Callable[[], T]) -> T:
        """Run a program under pdb, which first stops at a breakpoint."""
        self._begin(sys._getframe())
        try:
            return program()
        finally:
            self.settrace(None)

    def _begin(self, bottom: FrameType) -> None:
        """Put pdb in the state that `continue` leaves it in. It shows no frame further out than `bottom`."""
        self._pdb.botframe = bottom
        self._hook_breakpoint_calls()
        self._pdb.set_continue()
        self._resume_tracing()

    def end_program(self, status: int) -> NoReturn:
        """End the run from any thread or process. Unlike BdbQuit, SystemExit passes an `except Exception`."""
        if self._leader.has_other_processes():
            self._leader.end_run(status)
        if threading.current_thread() is threading.main_thread():
            if self._is_guest:
                raise bdb.BdbQuit  # `python -m pdb` would restart the program after a SystemExit
            raise SystemExit(status)
        sys.stdout.flush()
        os._exit(status)  # the main thread is waiting inside TensorFlow

    def _break_in_python(self, hook: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        if caller := first_foreign_frame():
            self._pdb.set_next(caller)
            self._resume_tracing()

    def _resume_tracing(self) -> None:
        """Have pdb follow the main thread's frames again, if it has anything to stop for."""
        if threading.current_thread() is not threading.main_thread():
            return
        if not self._pdb.breaks and self._pdb.stoplineno == _CONTINUING:
            return
        for frame in frames_from(sys._getframe()):
            if self.can_stop_in(frame.f_code.co_filename):
                frame.f_trace = self._pdb.trace_dispatch
        self.settrace(self._pdb.trace_dispatch)

    def hide(self, path_prefix: str) -> None:
        self._hidden = (*self._hidden, path_prefix)

    def canonical(self, filename: str) -> str:
        return _canonical(filename)

    def is_users(self, filename: str) -> bool:
        path = _canonical(filename)
        is_library = path.startswith(self._libraries) or f"{os.sep}site-packages{os.sep}" in path
        return not (is_library or filename.startswith(self._hidden))

    def can_stop_in(self, filename: str) -> bool:
        return self.is_users(filename) or _canonical(filename) in self._pdb.breaks

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        tracer = sys.gettrace()
        was_muted = self._tracing.is_muted
        self.settrace(None)
        self._tracing.is_muted = True
        try:
            yield
        finally:
            self.settrace(tracer)
            self._tracing.is_muted = was_muted
            if not was_muted:
                self._resume_tracing()

    @contextlib.contextmanager
    def unmuted(self) -> Iterator[None]:
        tracer = sys.gettrace()
        self.settrace(self._pdb.trace_dispatch)
        try:
            yield
        finally:
            self.settrace(tracer)

    def _revision(self) -> object:
        return self._pdb.revision, self.names

    def _read_breakpoints(self) -> Breakpoints:
        lines = {path: frozenset(armed) for path, armed in self._pdb.breaks.copy().items()}
        conditions: dict[tuple[str, int], str] = {}
        counters: dict[tuple[str, int], HitCounter] = {}
        for path, armed in lines.items():
            for line in armed:
                points = self._pdb.get_breaks(path, line)
                if len(points) != 1:
                    continue  # with several breakpoints on a line, every pass must reach pdb
                point = points[0]
                if point.cond:
                    conditions[path, line] = point.cond
                elif point.enabled and point.ignore > 0:
                    counters[path, line] = _IgnoreCount(point, self._pdb)
        return Breakpoints(lines, self.names, self.filters, conditions, counters)

    def motion(self) -> Motion:
        """Read pdb's state: `return` sets a return frame, `next` sets a stop frame, and `step` sets neither."""
        step = self._pdb.step
        stop_frame = step.stopframe
        return_frame = step.returnframe
        if isinstance(return_frame, ShadowFrame) and return_frame is not stop_frame:
            caller = return_frame.calling_call()
            return Motion(StepKind.OUT, return_frame.call, caller) if caller else RUNNING
        if isinstance(stop_frame, ShadowFrame):
            return Motion(StepKind.OVER, stop_frame.call, by_op=step.by_op)
        if stop_frame is None:
            return Motion(StepKind.INTO, by_op=step.by_op)
        return RUNNING

    def is_stepping(self) -> bool:
        return bool(self._pdb.stoplineno != _CONTINUING)

    def step_into(self) -> None:
        self._pdb.set_step()

    def step_by_op(self, by_op: bool) -> None:
        self._pdb.step.by_op = by_op

    def step_over(self, frame: ShadowFrame, is_new: bool = True) -> None:
        self._pdb.set_next(cast(FrameType, frame))

    def is_hit(self, frame: ShadowFrame, point: Point) -> bool:
        if isinstance(point, str):
            return True
        assert frame.call
        return self._pdb.is_hit(self._pdb.get_breaks(frame.call.function.path, point), frame)

    def is_hit_again(self, frame: ShadowFrame, point: Point, has_stopped: bool) -> bool:
        if isinstance(point, str):
            return True
        assert frame.call
        points = self._pdb.get_breaks(frame.call.function.path, point)
        if not has_stopped:  # a breakpoint that is still being ignored was ignored in that pass too
            points = [each for each in points if each.ignore <= 0]
        return self._pdb.is_hit(points, frame, passes=0)

    def show_stop(self, frame: Frame, stop: Stop) -> None:
        if not stop.is_finding:
            self._pdb.user_line(cast(FrameType, frame))
            return
        with self.waiting_for_user(), self._leader.exclusive_terminal():
            self.say(f"{stop.title}: {stop.text_with_progress()}")
            self._pdb.user_line(cast(FrameType, frame))


@dataclass(frozen=True)
class _IgnoreCount:
    """The `HitCounter` of a breakpoint that has no condition, and that pdb's `ignore` has been used on."""

    point: bdb.Breakpoint
    prompt: Prompt

    def is_due(self, passes: int) -> bool:
        return passes > self.point.ignore

    def skip(self, passes: int) -> None:
        self.prompt.count(self.point, passes)


def _move_pdb_to_settrace() -> None:
    """Have a running pdb use a trace function, which we can mute for one thread. From 3.14 it uses sys.monitoring."""
    if sys.version_info >= (3, 14) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID) == "bdbtracer":
        for frame in frames_from(sys._getframe()):
            running = getattr(frame.f_trace, "__self__", None)
            if isinstance(running, pdb.Pdb):
                running.stop_trace()
                running.backend = "settrace"
                running.monitoring_tracer = None
                running.start_trace()
                return


@functools.cache
def _canonical(filename: str) -> str:
    return filename if filename.startswith("<") else os.path.normcase(os.path.realpath(filename))
