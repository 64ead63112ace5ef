"""Breakpoints, stops and steps through pydevd."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import pydevd
import pydevd_file_utils
import pydevd_tracing
from _pydevd_bundle import pydevd_comm_constants as commands
from _pydevd_bundle import pydevd_constants, pydevd_vars
from _pydevd_bundle.pydevd_additional_thread_info import set_additional_thread_info
from _pydevd_bundle.pydevd_api import PyDevdAPI

from tf_dap.breakpoints.status import BreakpointStatus
from tf_dap.frames.debugger import RUNNING, Motion, Point, Step
from tf_dap.frames.shadow import ShadowFrame
from tf_dap.hosts.debugpy import breakpoints, disassembly, faults, hooks, quick_start
from tf_dap.hosts.debugpy.monitoring import Monitored, unmonitored_if_alone
from tf_dap.hosts.debugpy.requests import Requests
from tf_dap.hosts.host import OWN_FOLDER, Host, Services
from tf_dap.hosts.trace_slot import TraceSlot
from tf_dap.source_map.breakpoints import Breakpoints, FaultFilters
from tf_dap.viewer import protocol

_MONITORING: bool = pydevd_constants.PYDEVD_USE_SYS_MONITORING
_INTO = {commands.CMD_STEP_INTO, commands.CMD_STEP_INTO_MY_CODE, commands.CMD_STEP_INTO_COROUTINE}
_OVER = {commands.CMD_STEP_OVER, commands.CMD_STEP_OVER_MY_CODE}
_OUT = {commands.CMD_STEP_RETURN, commands.CMD_STEP_RETURN_MY_CODE}


class DebugpyHost(Host):
    step_over_ends_on_return = _MONITORING

    def __init__(self) -> None:
        super().__init__()
        self._db: Any = pydevd_constants.get_global_debugger()
        self.settrace = pydevd_tracing.TracingFunctionHolder._original_tracing or sys.settrace
        self._breakpoints: tuple[object, Breakpoints] = None, Breakpoints({})
        self._slot = TraceSlot(self.settrace)
        self._requests = Requests(self._db)
        self._one_stop_at_a_time = threading.RLock()
        self._steps_by_op = False
        self._asked_faults = self._required_faults = FaultFilters()
        self._requests.answer("setExceptionBreakpoints", self._note_filters)
        for command in ("next", "stepIn", "stepOut", "continue"):
            self._requests.answer(command, functools.partial(self._note_granularity, command))
        self._requests.refuse(protocol.REQUESTS, "The program has not imported TensorFlow yet.")
        self.hide(OWN_FOLDER)
        quick_start.skip_package_list()
        with contextlib.suppress(AttributeError, OSError):  # pydevd sends in two parts, and each reply would wait 40 ms
            self._db.writer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connect(self, services: Services) -> None:
        from tf_dap.hosts.debugpy import editing, variables, viewer  # not before the program imports NumPy

        variables.install(services)
        editing.install(self.say)
        viewer.install(self._db, self._requests, self, services)
        breakpoints.install(self._db, services)
        faults.install()
        disassembly.install(self._db, self._requests, services)
        for owner, name in (
            (self._db, "handle_breakpoint_condition"),
            (self._db, "handle_breakpoint_expression"),
            (pydevd_vars, "evaluate_expression"),
        ):
            setattr(owner, name, functools.partial(self.evaluate, getattr(owner, name)))
        hooks.translate_uncaught_exceptions(self._db, services)
        hooks.share_breakpoint_calls(services)
        if not _MONITORING:
            hooks.spare_muted_frames(self._db, self._slot)

    def _note_filters(self, arguments: dict[str, Any]) -> None:
        self._asked_faults = faults.filters_in(arguments)
        self.require_faults(self._required_faults)

    def require_faults(self, filters: FaultFilters) -> None:
        self._required_faults = filters
        chosen = FaultFilters._make(asked or own for asked, own in zip(self._asked_faults, filters, strict=True))
        if chosen != self.fault_filters:
            self.fault_filters = chosen
            self._db.on_breakpoints_changed()

    def _note_granularity(self, command: str, arguments: dict[str, Any]) -> None:
        self._steps_by_op = command != "stepOut" and arguments.get("granularity") == "instruction"

    def hide(self, path_prefix: str) -> None:
        hidden = self._db.dont_trace_external_files
        starts, ends = getattr(hidden, "start_patterns", ()), getattr(hidden, "end_patterns", ())
        PyDevdAPI().set_dont_trace_start_end_patterns(self._db, (*starts, path_prefix), ends)

    def say(self, message: str) -> None:
        if self._db.is_attached() and self._db.writer and not self._db.pydb_disposed:
            self._db.writer.add_command(self._db.cmd_factory.make_console_message(f"tf-dap: {message}\n"))
        else:
            print(f"tf-dap: {message}", file=sys.stderr, flush=True)

    def at_exit(self, conclude: Callable[[], None]) -> None:
        super().at_exit(conclude)
        hooks.before_hanging_up(self._db, conclude)

    def report(self, path: str, line: int, status: BreakpointStatus) -> None:
        breakpoints.report(self._db, path, line, status)

    def canonical(self, filename: str) -> str:
        return str(pydevd_file_utils.canonical_normalized_path(filename))

    def is_users(self, filename: str) -> bool:
        absolute = pydevd_file_utils.absolute_path(filename)
        return self.can_stop_in(filename) and bool(self._db.in_project_roots_filename_uncached(absolute))

    def can_stop_in(self, filename: str) -> bool:
        db, spellings = self._db, pydevd_file_utils.get_abs_path_real_path_and_base_from_file(filename)
        absolute = spellings[0]
        if filename == "<string>" or db._internal_get_file_type(spellings) or db.dont_trace_external_files(absolute):
            return False
        return not (
            db.is_files_filter_enabled and db.apply_files_filter(PyDevdAPI._DummyFrame(absolute), absolute, False)
        )

    def breakpoints(self) -> Breakpoints:
        revision, known = self._breakpoints
        if revision != (latest := (self._db.mtime, self.fault_filters)):
            fresh = breakpoints.armed_in(self._db, self.fault_filters)
            known = known if fresh.is_like(known) else fresh
            self._breakpoints = latest, known
        return known

    def is_evaluating(self) -> bool:
        if super().is_evaluating() or self._db.pydb_disposed:
            return True
        thread = threading.current_thread()
        return bool(getattr(thread, "is_pydev_daemon_thread", False) or _info().is_in_wait_loop)

    def muted(self) -> contextlib.AbstractContextManager[None]:
        return Monitored(False) if _MONITORING else self._slot.emptied()

    @contextlib.contextmanager
    def muted_for_import(self) -> Iterator[None]:
        with self.muted(), unmonitored_if_alone(self._db) if _MONITORING else contextlib.nullcontext():
            yield

    def unmuted(self) -> contextlib.AbstractContextManager[None]:
        return Monitored(True) if _MONITORING else self._slot.given_to(self._db.get_thread_local_trace_func())

    def motion(self) -> Motion:
        info = _info()
        command, target = info.pydev_step_cmd, info.pydev_step_stop
        if info.pydev_state == pydevd_constants.STATE_SUSPEND or command == commands.CMD_THREAD_SUSPEND:
            return Motion(Step.PAUSE)
        if command in _INTO:
            return Motion(Step.INTO, by_op=self._steps_by_op)
        if command == -1 or not isinstance(target, ShadowFrame):
            return RUNNING
        if command in _OUT:
            return Motion(Step.OUT, target.call, target.calling_call())
        return Motion(Step.OVER, target.call, by_op=self._steps_by_op) if command in _OVER else Motion(Step.INTO)

    def step_into(self) -> None:
        self._aim(commands.CMD_STEP_INTO_MY_CODE if self._db.get_use_libraries_filter() else commands.CMD_STEP_INTO)

    def step_by_op(self, by_op: bool) -> None:
        self._steps_by_op = by_op

    def step_over(self, frame: ShadowFrame, is_new: bool = True) -> None:
        if is_new:
            _info().pydev_original_step_cmd = commands.CMD_SET_BREAK  # the reason given for the stop
        self._aim(commands.CMD_STEP_OVER_MY_CODE, frame)

    def _aim(self, command: int, target: object = None) -> None:
        info = _info()
        info.pydev_step_cmd, info.pydev_step_stop = command, target
        info.update_stepping_info()
        if _MONITORING:
            pydevd.pydevd_sys_monitoring.update_monitor_events(suspend_requested=True)
            pydevd.pydevd_sys_monitoring.restart_events()
        self._db.set_trace_for_frame_and_parents(threading.get_ident(), sys._getframe())

    def is_hit(self, frame: ShadowFrame, point: Point) -> bool:
        db, info = self._db, _info()
        if (found := self._breakpoint_at(frame, point)) is None:
            return False
        if found.has_condition and not db.handle_breakpoint_condition(info, found, frame):
            return False
        if found.expression is not None:
            db.handle_breakpoint_expression(found, info, frame)
        if found.is_logpoint and info.pydev_message:
            db.writer.add_command(db.cmd_factory.make_io_message(info.pydev_message + os.linesep, "1"))
        return not found.is_logpoint

    def _breakpoint_at(self, frame: ShadowFrame, point: Point | None) -> Any:
        if isinstance(point, str):
            return self._db.function_breakpoint_name_to_breakpoint.get(point)
        assert frame.call
        return self._db.breakpoints.get(frame.call.function.path, {}).get(point)

    def stop(self, frame: ShadowFrame, point: Point | None) -> None:
        db, info, thread = self._db, _info(), threading.current_thread()
        if info.pydev_state == pydevd_constants.STATE_SUSPEND:
            # Paused, or held for another thread's stop. A breakpoint still gets a stop of its own.
            self._wait(frame, "line", None)
            if not self._breakpoint_at(frame, point):
                return
        with self._one_stop_at_a_time:  # pydevd would report two at once as one
            if found := self._breakpoint_at(frame, point):
                reason = commands.CMD_SET_FUNCTION_BREAK if isinstance(point, str) else commands.CMD_SET_BREAK
                db.set_suspend(thread, reason, suspend_other_threads=found.suspend_policy == "ALL")
                info.hit_breakpoint_ids = [found.breakpoint_id]
            elif info.pydev_step_cmd != -1:
                db.set_suspend(thread, info.pydev_step_cmd, original_step_cmd=info.pydev_original_step_cmd)
            else:
                return
            self._wait(frame, "line", None)

    def stop_at_fault(self, frame: ShadowFrame) -> None:
        if _info().pydev_state == pydevd_constants.STATE_SUSPEND:
            self._wait(frame, "line", None)
        with self._one_stop_at_a_time:
            self._db.set_suspend(
                threading.current_thread(), commands.CMD_STEP_CAUGHT_EXCEPTION, suspend_other_threads=True
            )
            self._wait(frame, "line", None)

    def _wait(self, frame: ShadowFrame, event: str, argument: object) -> None:
        self._db.do_wait_suspend(threading.current_thread(), frame, event, argument)
        if (command := _info().pydev_step_cmd) not in _OUT:
            return
        if frame.calling_call():
            self._aim(command, frame)
            return
        # Out of the graph: wait for the return of the library call that the user's real frame made.
        real = frame.f_back
        while real is not None and not (isinstance(real.f_back, FrameType) and self._db.in_project_scope(real.f_back)):
            real = real.f_back
        if isinstance(real, FrameType) and self._db.get_file_type(real) is None:
            self._aim(command, real)
        else:
            self.step_into()

    def on_exception(self, error: BaseException, frame: Callable[[], ShadowFrame], leaves_user_code: bool) -> None:
        db, info = self._db, _info()
        filters = db.break_on_user_uncaught_exceptions if leaves_user_code else db.break_on_caught_exceptions
        if not filters or isinstance(error, GeneratorExit | StopIteration | StopAsyncIteration):
            return
        if not (point := db.get_exception_breakpoint(type(error), filters)):
            return
        shown = frame()
        with self.evaluating():
            if point.condition is None or db.handle_breakpoint_condition(info, point, shown):
                db.set_suspend(threading.current_thread(), commands.CMD_STEP_CAUGHT_EXCEPTION)
                self._wait(shown, "exception", (type(error), error, error.__traceback__))


def _info() -> Any:
    return set_additional_thread_info(threading.current_thread())
