"""Breakpoints, stops and steps through debugpy's pydevd."""

from __future__ import annotations

import collections
import contextlib
import functools
import socket
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, cast

import pydevd
import pydevd_file_utils
from _pydevd_bundle import pydevd_comm_constants as commands
from _pydevd_bundle import pydevd_constants, pydevd_thread_lifecycle, pydevd_vars
from _pydevd_bundle.pydevd_api import PyDevdAPI

from tf_dap.hosts import expressions, isolating
from tf_dap.hosts.dap_client import RequestError
from tf_dap.hosts.debugpy import breakpoints, exception_filters, quick_start, replies
from tf_dap.hosts.debugpy.client import DebugpyClient, WriteBreakpoint
from tf_dap.hosts.debugpy.line_watches import WatchedLine
from tf_dap.hosts.debugpy.monitoring import Monitored, unmonitored_if_alone
from tf_dap.hosts.debugpy.requests import object_id
from tf_dap.hosts.frames import Frame
from tf_dap.hosts.host import Services
from tf_dap.hosts.pydevd.host import PydevdHost
from tf_dap.hosts.pydevd.objects import NO_STEP, Breakpoint, PyDB, thread_info
from tf_dap.hosts.pydevd.trace_slot import TraceSlot
from tf_dap.processes.commands import starts_python
from tf_dap.source_map.breakpoints import GraphTrack
from tf_dap.source_map.filters import Filter, FilterChange, Filters
from tf_dap.source_map.status import BreakpointStatus
from tf_dap.stops.debugger import Back, Reverse
from tf_dap.stops.shadow import ShadowFrame, frames_from
from tf_dap.stops.stop import Point, Stop, StopReason
from tf_dap.util import patches
from tf_dap.util.json_types import Json

_MONITORING: bool = pydevd_constants.PYDEVD_USE_SYS_MONITORING
_WAYS_BACK = {"stepBack": Back.STEP, "reverseContinue": Back.CONTINUE, "restartFrame": Back.RESTART}


class DebugpyHost(PydevdHost):
    """debugpy's pydevd. Requests arrive on its reader thread; stops and steps happen on the program's threads."""

    step_over_ends_on_return = _MONITORING
    _step_into_commands = frozenset(
        {commands.CMD_STEP_INTO, commands.CMD_STEP_INTO_MY_CODE, commands.CMD_STEP_INTO_COROUTINE}
    )
    _step_over_commands = frozenset({commands.CMD_STEP_OVER, commands.CMD_STEP_OVER_MY_CODE})
    _step_out_commands = frozenset({commands.CMD_STEP_RETURN, commands.CMD_STEP_RETURN_MY_CODE})
    _logpoints_stop = False

    def __init__(self, declared_filters: Sequence[Filter], filters_of_subprocesses: Filters | None) -> None:
        """A subprocess's own debug session starts with `filters_of_subprocesses`. With None, it gets no session."""
        super().__init__()
        self._declared_filters = declared_filters
        self._filters_of_subprocesses = filters_of_subprocesses
        self._slot = None if _MONITORING else TraceSlot(self.settrace, self._db)
        self._one_stop_at_a_time = threading.RLock()  # pydevd would report two stops at once as one
        self._by_op: dict[object, bool] = {}
        """By pydevd's id of a thread, whether it steps by instruction.

        The reader thread sets an entry only while that thread is stopped.
        """
        self._top_frames: dict[str, list[Frame]] = collections.defaultdict(list)
        """By pydevd's id of a thread, the frame of each stop that it is in, outermost first."""
        self._next_stop_reasons: dict[str, str] = {}
        """By pydevd's id of a thread, the reason to give for its next stop, if pydevd has no such reason."""
        self._client = DebugpyClient(self._db, self._visit_data_breakpoint)
        self.dap_client = self._client
        self._answer_requests()
        patches.wrap(type(self._db.cmd_factory), "make_thread_suspend_single_notification", self._with_stop_reason)
        self._take_over_expressions(self._db)
        quick_start.skip_package_list()
        with contextlib.suppress(AttributeError, OSError):  # pydevd sends in two parts, and each reply would wait 40 ms
            self._db.writer.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _answer_requests(self) -> None:
        """Add the handlers for filters, steps and going back. Features add their own."""
        requests = self._client
        requests.answer("setExceptionBreakpoints", self._note_filters)
        for command in ("next", "stepIn", "stepOut", "continue"):
            requests.answer(command, functools.partial(self._note_granularity, command))
        for command, how in _WAYS_BACK.items():
            requests.answer_on_stopped_thread(command, ["frameId", "threadId"], functools.partial(self._go_back, how))
        requests.overhear("attach", _forget_path_mappings)

    def connect(self, services: Services) -> None:
        from tf_dap.hosts.debugpy import evaluation, variables  # not before the program imports NumPy

        super().connect(services)
        variables.install(services)
        evaluation.install(self.say)
        breakpoints.install(self._db, services)
        exception_filters.install()
        patches.wrap(self._db, "do_wait_suspend", self._around_stop)
        # `evaluation.install` has wrapped this already. This second wrapper is the outer one, so it runs first.
        patches.wrap(pydevd_vars, "evaluate_expression", self.call_muted)
        patches.wrap(sys.modules["debugpy"], "breakpoint", self._on_breakpoint_call)
        _make_resuming_atomic()
        self._hook_breakpoint_calls()
        self._show_users_frame_of_uncaught(self._db, "do_stop_on_unhandled_exception")

    def _around_stop(
        self, wait: Callable[..., None], thread: object, frame: Frame, *args: object, **kwargs: object
    ) -> None:
        """Wrap pydevd's wait at a stop. Every stop comes through here, also those that pydevd makes itself."""
        self.note_python_hit(frame)
        top_frames = self._top_frames[_thread_id()]
        top_frames.append(frame)
        try:
            with self.waiting_for_user(), isolating.tapes_paused():
                wait(thread, frame, *args, **kwargs)
        finally:
            top_frames.pop()
            self._client.note_resumed()

    def _with_stop_reason(
        self, make_event: Callable[..., Any], factory: object, db: PyDB, thread_id: str, *rest: object
    ) -> object:
        """Give pydevd's `stopped` event the reason that we have for it, if any."""
        event = make_event(factory, db, thread_id, *rest)
        reason = self._next_stop_reasons.pop(thread_id, None)
        if not reason:
            return event
        return replies.event("stopped", {**event.as_dict["body"], "reason": reason, "preserveFocusHint": False})

    def _go_back(self, how: Back, thread_id: str | None, arguments: Json) -> Json:
        """Answer one of the `_WAYS_BACK`. The thread goes back once it is resumed, as if to continue."""
        if not (thread_id and self._top_frames[thread_id]):
            raise RequestError("It can go back no further: the thread is not stopped in a call of a graph.")
        frame_to_restart = None
        if how is Back.RESTART:
            frame_to_restart = self._db.find_frame(thread_id, object_id(arguments.get("frameId")))
        by_op = how is Back.STEP and arguments.get("granularity") == "instruction"
        top_frame = self._top_frames[thread_id][-1]
        self.go_back(top_frame, Reverse(how, by_op, frame_to_restart))
        if frame_to_restart:
            self._next_stop_reasons[thread_id] = "restart"
        self._by_op.clear()
        PyDevdAPI().request_resume_thread("*")
        return {}

    def _note_filters(self, arguments: Json) -> None:
        ticked = exception_filters.filters_in(arguments, self._declared_filters, complain=self.tell)
        self._set_client_filters(ticked)

    def _on_filters_changed(self, change: FilterChange) -> None:
        super()._on_filters_changed(change)
        self._db.on_breakpoints_changed()

    def _on_python_child(self, command: Sequence[str] | None) -> None:
        if self._filters_of_subprocesses is None:
            self._note_unchecked_child(
                'that needs a tf-dap launch with "subProcess": true, or tf-dap run with no client'
            )
        elif command is None:
            pass  # a fork keeps the filters
        elif not starts_python(command):
            self._note_unchecked_child("debugpy follows only a Python that is started directly, with no shell")
        elif self.required_filters != self._filters_of_subprocesses:
            self._note_unchecked_child(
                "tf_dap.enable() turned a filter on in this process alone. Tick it in the editor"
            )

    def _note_granularity(self, command: str, arguments: Json) -> None:
        """Note whether a step is by instruction, which pydevd ignores. pydevd then answers the request."""
        if command == "continue":  # which resumes every thread
            self._by_op.clear()
        else:
            by_op = command != "stepOut" and arguments.get("granularity") == "instruction"
            self._by_op[object_id(arguments.get("threadId"))] = by_op

    def hide(self, path_prefix: str) -> None:
        hidden = self._db.dont_trace_external_files
        prefixes = getattr(hidden, "start_patterns", ())
        suffixes = getattr(hidden, "end_patterns", ())
        PyDevdAPI().set_dont_trace_start_end_patterns(self._db, (*prefixes, path_prefix), suffixes)

    def say(self, message: str) -> None:
        if self._client.is_attached():
            self._db.writer.add_command(self._db.cmd_factory.make_console_message(f"tf-dap: {message}\n"))
        else:
            super().say(message)

    def tell(self, message: str) -> None:
        is_answering = threading.current_thread() is self._db.reader  # perhaps a client that is still attaching
        if self._client.is_attached() or is_answering:
            text = f"tf-dap: {message}\n".replace("](", "] (")  # a notification would make a link of it
            self._client.send_event("output", {"category": "important", "output": text})
        else:
            self.say(message)

    @contextlib.contextmanager
    def _in_progress(self, title: str) -> Iterator[None]:
        def send(event: str, **body: str) -> None:
            if self._client.is_attached():
                self._client.send_event(event, {"progressId": progress_id, **body})

        progress_id = uuid.uuid4().hex
        send("progressStart", title=f"tf-dap: {title}")
        yield
        send("progressEnd")

    def at_exit(self, conclude: Callable[[], None]) -> None:
        def before_hanging_up(dispose: Callable[..., None], *args: object, **kwargs: object) -> None:
            if not (self._db.pydb_disposed or self._db.has_user_threads_alive()):
                conclude()
            dispose(*args, **kwargs)

        super().at_exit(conclude)
        # pydevd hangs up as soon as the program's threads have ended, which is before `atexit`.
        patches.wrap(self._db, "dispose_and_kill_all_pydevd_threads", before_hanging_up)

    def report(self, path: str, line: int, status: BreakpointStatus) -> None:
        breakpoints.report(self._db, path, line, status)

    def canonical(self, filename: str) -> str:
        return str(pydevd_file_utils.canonical_normalized_path(filename))

    def is_users(self, filename: str) -> bool:
        absolute = pydevd_file_utils.absolute_path(filename)
        return self.can_stop_in(filename) and bool(self._db.in_project_roots_filename_uncached(absolute))

    def can_stop_in(self, filename: str) -> bool:
        db = self._db
        paths = pydevd_file_utils.get_abs_path_real_path_and_base_from_file(filename)
        absolute = paths[0]
        if filename == "<string>" or db._internal_get_file_type(paths) or db.dont_trace_external_files(absolute):
            return False
        if not db.is_files_filter_enabled:  # by "justMyCode" or "rules"
            return True
        is_filtered_out = db.apply_files_filter(PyDevdAPI._DummyFrame(absolute), absolute, False)
        return not is_filtered_out

    def _function_breakpoints(self) -> dict[str, Breakpoint]:
        by_name: dict[str, Breakpoint] = self._db.function_breakpoint_name_to_breakpoint
        return by_name

    def _unwrap(self, point: Breakpoint) -> tuple[Breakpoint | None, Sequence[GraphTrack]]:
        if isinstance(point, WatchedLine):
            return point.users, point.hook.tracks
        return point, ()

    def _count_and_test(self, point: Breakpoint, frame: Frame) -> bool:
        if not isinstance(point, WatchedLine):
            return super()._count_and_test(point, frame)
        point.hook.visit(frame)
        return point.users is not None and super()._count_and_test(point.users, frame)

    def is_evaluating(self) -> bool:
        if super().is_evaluating() or self._db.pydb_disposed:
            return True
        is_pydevds_thread = getattr(threading.current_thread(), "is_pydev_daemon_thread", False)
        return bool(is_pydevds_thread or thread_info().is_in_wait_loop)

    def muted(self) -> contextlib.AbstractContextManager[None]:
        return self._slot.emptied() if self._slot else Monitored(on=False)

    @contextlib.contextmanager
    def muted_for_import(self) -> Iterator[None]:
        unmonitored = unmonitored_if_alone(self._db) if _MONITORING else contextlib.nullcontext()
        with self.muted(), unmonitored:
            yield

    def unmuted(self) -> contextlib.AbstractContextManager[None]:
        if self._slot:
            return self._slot.given_to(self._db.get_thread_local_trace_func())
        return Monitored(on=True)

    def step_into(self) -> None:
        just_my_code = self._db.get_use_libraries_filter()
        self._aim(commands.CMD_STEP_INTO_MY_CODE if just_my_code else commands.CMD_STEP_INTO)

    def step_by_op(self, by_op: bool) -> None:
        self._by_op[_thread_id()] = by_op

    def _steps_by_op(self) -> bool:
        return self._by_op.get(_thread_id(), False)

    def step_over(self, frame: ShadowFrame, is_new: bool = True) -> None:
        if is_new:
            thread_info().pydev_original_step_cmd = commands.CMD_SET_BREAK  # the reason given for the stop
        self._aim(commands.CMD_STEP_OVER_MY_CODE, frame)

    def _aim(self, command: int, target: object = None) -> None:
        """Begin a step as if the client had asked for it."""
        info = thread_info()
        info.pydev_step_cmd = command
        info.pydev_step_stop = target
        info.update_stepping_info()
        if _MONITORING:
            pydevd.pydevd_sys_monitoring.update_monitor_events(suspend_requested=True)
            pydevd.pydevd_sys_monitoring.restart_events()
        self._db.set_trace_for_frame_and_parents(threading.get_ident(), sys._getframe())

    def show_stop(self, frame: Frame, stop: Stop) -> None:
        was_suspended = self._wait_if_already_suspended(frame)
        if stop.reason is StopReason.FINDING:
            self._send_finding(frame, stop)
            with self._one_stop_at_a_time, exception_filters.shown(frame, stop):
                self._stop_all_threads(frame, commands.CMD_STEP_CAUGHT_EXCEPTION)
        elif stop.reason is StopReason.WRITE:
            with self._one_stop_at_a_time:
                self._next_stop_reasons[_thread_id()] = "data breakpoint"
                self._stop_all_threads(frame, commands.CMD_SET_BREAK)
        else:
            self._suspend_at_line(cast(ShadowFrame, frame), stop.point, was_suspended)

    def _send_finding(self, frame: Frame, stop: Stop) -> None:
        """Tell the client of a finding that is about to stop, so that it can keep a list of them."""
        if self._client.is_attached():
            path, _ = pydevd_file_utils.map_file_to_client(pydevd_file_utils.absolute_path(frame.f_code.co_filename))
            body = {"path": path, "line": frame.f_lineno, "title": stop.title, "text": stop.text}
            self._client.send_event("finding", body)

    def _suspend_at_line(self, frame: ShadowFrame, point: Point | None, was_suspended: bool) -> None:
        """Stop for a breakpoint that is still set, or else for the step in progress unless a pause has ended that."""
        db = self._db
        info = thread_info()
        thread = threading.current_thread()
        if was_suspended and not self._breakpoint_at(frame, point):
            return
        with self._one_stop_at_a_time:
            if found := self._breakpoint_at(frame, point):
                reason = commands.CMD_SET_FUNCTION_BREAK if isinstance(point, str) else commands.CMD_SET_BREAK
                db.set_suspend(thread, reason, suspend_other_threads=found.suspend_policy == "ALL")
                if hasattr(info, "hit_breakpoint_ids"):  # debugpy 1.8.21 lacks it
                    info.hit_breakpoint_ids = [found.breakpoint_id]
            elif info.pydev_step_cmd != NO_STEP:
                db.set_suspend(thread, info.pydev_step_cmd, original_step_cmd=info.pydev_original_step_cmd)
            else:
                return
            self._wait(frame)

    def _visit_data_breakpoint(self, point: WriteBreakpoint, frame: Frame) -> bool:
        """Apply a data breakpoint's condition and hit count, and stop. Return whether it stopped."""
        has_condition = point.condition or point.hit_condition
        if has_condition and not self.call_muted(self._count_and_test, cast(Breakpoint, point), frame):
            return False
        if not expressions.is_reached(frame):
            return False
        self.show_stop(frame, Stop(StopReason.WRITE))
        return True

    def _stop_all_threads(self, frame: Frame, reason: int) -> None:
        self._db.set_suspend(threading.current_thread(), reason, suspend_other_threads=True)
        self._wait(frame)

    def _wait_if_already_suspended(self, frame: Frame) -> bool:
        """Wait out a pause, or another thread's stop, and return whether there was one.

        A breakpoint or a finding then still gets a stop of its own.
        """
        if thread_info().pydev_state != pydevd_constants.STATE_SUSPEND:
            return False
        self._wait(frame)
        return True

    def _wait(self, frame: Frame, event: str = "line", argument: object = None) -> None:
        """Stay suspended until the client resumes. `event` and `argument` are as for a trace function."""
        self._db.do_wait_suspend(threading.current_thread(), frame, event, argument)
        command = thread_info().pydev_step_cmd
        if command in self._step_out_commands and not isinstance(frame, FrameType):
            self._aim_step_out(command, frame)

    def _aim_step_out(self, command: int, frame: ShadowFrame) -> None:
        """Aim a step out of a shadow frame, which pydevd cannot do."""
        if frame.calling_call():
            self._aim(command, frame)
            return
        # Out of the graph: wait for the return of the library call that the user's real frame made.
        library_call = self._frame_called_by_user(frame.python_caller())
        if isinstance(library_call, FrameType) and self._db.get_file_type(library_call) is None:
            self._aim(command, library_call)
        else:  # pydevd would not notice that return
            self.step_into()

    def _frame_called_by_user(self, innermost: Frame | None) -> Frame | None:
        """The innermost frame whose caller is a real frame of the user's."""
        for frame in frames_from(innermost):
            caller = frame.f_back
            if isinstance(caller, FrameType) and self._db.in_project_scope(caller):
                return frame
        return None

    def on_exception(self, error: BaseException, frame: Callable[[], ShadowFrame], leaves_user_code: bool) -> None:
        db = self._db
        filters = db.break_on_user_uncaught_exceptions if leaves_user_code else db.break_on_caught_exceptions
        if not filters or isinstance(error, GeneratorExit | StopIteration | StopAsyncIteration):
            return
        point = db.get_exception_breakpoint(type(error), filters)
        if not point:
            return
        shown = frame()
        with self.evaluating():
            if self.call_muted(self._count_and_test, point, shown):
                db.set_suspend(threading.current_thread(), commands.CMD_STEP_CAUGHT_EXCEPTION)
                self._wait(shown, "exception", (type(error), error, error.__traceback__))


@functools.cache
def _make_resuming_atomic() -> None:
    """Patch only once. A forked child connects a second host, and a second wrapper would wait for the first's lock."""
    patches.wrap(PyDevdAPI, "request_resume_thread", _resume_all_at_once)


def _resume_all_at_once(resume: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """Let no thread stop while pydevd resumes them one by one. It would also resume a thread that has stopped anew."""
    with getattr(pydevd_thread_lifecycle, "suspend_threads_lock", contextlib.nullcontext()):  # 1.8.15 has none
        resume(*args, **kwargs)


def _thread_id() -> str:
    return str(pydevd_constants.get_current_thread_id(threading.current_thread()))


def _forget_path_mappings() -> None:
    """Reset the path mappings. pydevd would apply the previous client's to a client that sends none."""
    pydevd_file_utils.setup_client_server_paths(pydevd_file_utils.PATHS_FROM_ECLIPSE_TO_PYTHON)
