"""What the runtime needs from a debugger, beyond what shadow frames do, and what a debugger needs from the runtime."""

from __future__ import annotations

import abc
import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, ParamSpec, Protocol, TypeAlias, TypeVar

from tf_dap.hosts.dap_client import DapClient
from tf_dap.hosts.frames import Frame
from tf_dap.processes.handover import Handover
from tf_dap.source_map.breakpoints import Breakpoints, Watches
from tf_dap.source_map.filters import NO_FILTERS, FilterChange, Filters
from tf_dap.source_map.snapshots import Refused
from tf_dap.source_map.status import BreakpointStatus
from tf_dap.stops.debugger import Back, Reverse, SteppingDebugger
from tf_dap.stops.graph_frame import GraphFrame
from tf_dap.stops.reported import ReportedFindings
from tf_dap.stops.shadow import IN_PYTHON, ShadowFrame
from tf_dap.stops.stop import Stop
from tf_dap.util import patches, slow_work

if TYPE_CHECKING:
    from _typeshed import TraceFunction

    # These import NumPy, which the program must be the first to do.
    from tf_dap.stops.frame_additions import FrameScope
    from tf_dap.values.views import View

T = TypeVar("T")
P = ParamSpec("P")
SetTrace: TypeAlias = Callable[["TraceFunction | None"], None]


class Services(Protocol):
    """What the runtime does for a host once the program has imported TensorFlow."""

    def view_of(self, value: object) -> View | None:
        """How to show a tensor or an array. It is None for a value that the debugger shows itself."""

    def preview(self, value: object) -> str | None:
        """One line for a container with tensors in it, or None."""

    def scopes_of(self, frame: GraphFrame) -> Sequence[tuple[FrameScope, View]]:
        """The scopes of a graph frame besides Locals and Globals, in order."""

    def frames_of(self, traceback: TracebackType) -> ShadowFrame | None:
        """The user's innermost frame, if the traceback passes through code that AutoGraph generated."""

    def status(self, path: str, line: int) -> BreakpointStatus:
        """Whether a breakpoint that the user has just set can fire."""

    def write_report(self, folder: Path, frame: Frame, stop: Stop) -> None:
        """Save what a stop in this frame would have shown."""

    def on_python_hit(self, path: str, line: int) -> None: ...
    def on_breakpoints_changed(self) -> None: ...
    def on_filters_changed(self, change: FilterChange) -> None: ...
    def on_watches_changed(self) -> None: ...

    def on_breakpoint_call(self) -> bool:
        """True if the runtime has dealt with this call of breakpoint()."""


class _ThreadState(threading.local):
    """How many of the user's expressions a thread is inside, and how the thread is to go back."""

    evaluating: int = 0
    reverse: Reverse | None = None


class Host(SteppingDebugger, abc.ABC):
    """One debugger, as the runtime drives it. Any thread may call it, and each method is about the calling thread."""

    interruptions: tuple[type[Exception], ...] = ()

    def __init__(self) -> None:
        self._thread = _ThreadState()
        self.is_enabled = True
        """False from `tf_dap.disable()` until `tf_dap.enable()`."""
        self.options: frozenset[str] = frozenset()
        """The names of the options that are on."""
        self.filters = NO_FILTERS
        """The filters that are in force: the required ones and the client's, or none while tf-dap is disabled."""
        self.required_filters = NO_FILTERS
        """What the command line, the launch or the program has turned on. These outlast `tf_dap.disable()`."""
        self._client_filters = NO_FILTERS
        self._reasons_for_unchecked_children: list[str] = []
        self.watches = Watches()
        self.names_that_met_a_node: set[str] = set()  # of function breakpoints
        self.reported = ReportedFindings()
        self.services: Services | None = None
        self.dap_client: DapClient | None = None
        self.settrace: SetTrace = sys.settrace
        """Python's own, which pydevd replaces with a function that warns."""
        self._said: dict[str, object] = {}
        self._cached_breakpoints: tuple[object, Breakpoints] = (None, Breakpoints({}))
        """The revision at which the breakpoints were last read, and what was read. Threads replace both at once."""

    def connect(self, services: Services) -> None:
        """Take up what the runtime offers, now that the program has imported TensorFlow."""
        self.services = services

    # What is armed

    def breakpoints(self) -> Breakpoints:
        cached_revision, cached = self._cached_breakpoints
        watches = self.watches
        revision = (self._revision(), self.filters, watches)
        if revision == cached_revision:
            return cached
        fresh = dataclasses.replace(self._read_breakpoints(), watches=watches)
        if fresh.is_like(cached):
            fresh = cached  # so that what has been planned for that object still serves
        self._cached_breakpoints = (revision, fresh)
        return fresh

    @abc.abstractmethod
    def _revision(self) -> object:
        """A value that changes whenever the debugger's breakpoints may have. Every graph call asks for it."""

    @abc.abstractmethod
    def _read_breakpoints(self) -> Breakpoints: ...

    def require_filters(self, filters: Filters) -> None:
        """Set the filters that are on whatever a client asks for."""
        self.required_filters = filters
        self._apply_filters()

    def turn_on_filters(self, filters: Filters) -> None:
        """Require more filters, and turn none off."""
        self.require_filters(self.required_filters.joined(filters))

    def _set_client_filters(self, filters: Filters) -> None:
        """Take the filters that are ticked in the client now."""
        ticked = filters.names - self._client_filters.names
        self._client_filters = filters
        self._apply_filters(ticked)

    def has_filters(self) -> bool:
        return bool(self.filters.names)

    def _apply_filters(self, ticked: frozenset[str] = frozenset()) -> None:
        """Work out which filters are in force, and pass on any change."""
        earlier = self.filters
        now = self.required_filters.joined(self._client_filters) if self.is_enabled else NO_FILTERS
        if now != earlier or ticked:
            self.reported.forget(now.renewed_since(earlier))
            self.filters = now
            self._on_filters_changed(FilterChange(earlier, now, ticked))
            self._tell_of_unchecked_children()

    def _on_filters_changed(self, change: FilterChange) -> None:
        if self.services:
            self.services.on_filters_changed(change)

    def watch(self, watches: Watches) -> None:
        self.watches = watches
        if self.services:
            self.services.on_watches_changed()

    def switch(self, is_enabled: bool) -> None:
        """For `tf_dap.enable()` and `tf_dap.disable()`. What is armed lies idle in between, and is not forgotten."""
        self.is_enabled = is_enabled
        self._apply_filters()
        self.watch(self.watches)

    # The user's expressions

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._thread.evaluating += 1
        try:
            yield
        finally:
            self._thread.evaluating -= 1

    def call_muted(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function that runs the user's expression. Meanwhile the debugger is muted, and nothing stops.

        The expression may trace a graph, for which the recorder needs trace events. Python sends none while a trace
        function is running, as at most stops, except inside `sys.call_tracing`.
        """
        with self.evaluating(), self.muted():
            return sys.call_tracing(functools.partial(function, *args, **kwargs), ())

    def is_evaluating(self) -> bool:
        return self._thread.evaluating > 0 or not self.is_enabled

    # Going back

    def go_back(self, top: Frame, reverse: Reverse) -> None:
        """Have the thread go back when it is resumed, as if to continue, from its stop in `top`. May raise Refused."""
        _require_way_back(top)
        if reverse.how is Back.RESTART:
            _require_way_back(reverse.frame)
        self._thread.reverse = reverse

    def is_reversing(self) -> bool:
        return self._thread.reverse is not None

    def take_reverse(self) -> Reverse | None:
        reverse = self._thread.reverse
        self._thread.reverse = None
        return reverse

    # Child processes

    def hand_over(self, command: Sequence[str]) -> Handover | None:
        """A child process is about to run this command. Return what it is to be told, if we can check it that way."""
        return None

    def before_fork(self) -> None:
        """The program is about to fork."""

    def after_fork(self) -> None:
        """This process is the child of a fork."""

    def _note_unchecked_child(self, reason: str) -> None:
        """Say that a child runs unchecked: now, or else when a filter is turned on."""
        if reason not in self._reasons_for_unchecked_children:
            self._reasons_for_unchecked_children.append(reason)
        self._tell_of_unchecked_children()

    def _tell_of_unchecked_children(self) -> None:
        if self.has_filters():
            for reason in self._reasons_for_unchecked_children:
                self.alert(f"A child process is not checked for faults: {reason}.")

    # Messages for the user

    def at_exit(self, conclude: Callable[[], None]) -> None:
        """Call `conclude` at the end, while the user can still be told something. It may be called twice."""
        atexit.register(conclude)

    def say(self, message: str) -> None:
        """Write to the console, every time. The user may not be looking there."""
        print(f"tf-dap: {message}", file=sys.stderr, flush=True)

    def tell(self, message: str) -> None:
        """Show a notification, every time. A debugger that has none writes to the console."""
        self.say(message)

    def say_once(self, message: str) -> None:
        """`say`, unless `say_once` or `alert` has been given the same text before."""
        if self._is_new(message):
            self.say(message)

    def alert(self, message: str) -> None:
        """`tell`, unless `say_once` or `alert` has been given the same text before."""
        if self._is_new(message):
            self.tell(message)

    def tell_of_missed_stop(self, stop: Stop, path: str, line: int) -> None:
        """The program is ending, and has not come back to the line where a finding was to stop."""
        self.alert(f"{stop.title}: {stop.text}")

    def _is_new(self, message: str) -> bool:
        claim = object()  # of several threads, only one gets its own claim back
        return self._said.setdefault(message, claim) is claim

    def working(self, title: str) -> contextlib.AbstractContextManager[None]:
        return slow_work.announced(title, self._in_progress)

    def waiting_for_user(self) -> contextlib.AbstractContextManager[None]:
        """Around every stop, also one that the debugger makes by itself. That time is no slow work of ours."""
        return slow_work.stopped(self._in_progress)

    @contextlib.contextmanager
    def _in_progress(self, title: str) -> Iterator[None]:
        """Show that slow work is going on. This context is entered on a thread of its own."""
        self.say(f"{title}...")
        yield

    def report(self, path: str, line: int, status: BreakpointStatus) -> None:
        """Mark a breakpoint whose status has changed, if the debugger can. The runtime also says the reason."""

    # Stops in plain Python

    def note_python_hit(self, frame: Frame) -> None:
        """Tell the runtime if the debugger met a breakpoint without us. A traced function can also run eagerly."""
        if self.services and isinstance(frame, FrameType):
            self.services.on_python_hit(self.canonical(frame.f_code.co_filename), frame.f_lineno)

    def _hook_breakpoint_calls(self) -> None:
        """Send `breakpoint()` to `_on_breakpoint_call`, unless the user has chosen a hook.

        The patch outlasts `tf_dap.disable()`, as the debugger does. Python's own hook would start a second pdb.
        """
        if not os.environ.get("PYTHONBREAKPOINT"):
            patches.wrap(sys, "breakpointhook", self._on_breakpoint_call)

    def _on_breakpoint_call(self, hook: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        is_part_of_a_graph = self.services and self.services.on_breakpoint_call()
        if not is_part_of_a_graph:
            self._break_in_python(hook, *args, **kwargs)

    def _break_in_python(self, hook: Callable[..., None], /, *args: object, **kwargs: object) -> None:
        """Stop after a `breakpoint()` that is no part of a graph. `hook` is what it would have called without us."""
        hook(*args, **kwargs)

    def on_exception(self, error: BaseException, frame: Callable[[], ShadowFrame], leaves_user_code: bool) -> None:
        """Apply the debugger's own exception filters, if it has any."""

    # What the debugger follows

    @abc.abstractmethod
    def hide(self, path_prefix: str) -> None:
        """Never stop in these files, nor show their frames."""

    @abc.abstractmethod
    def muted(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the debugger gets no trace events from the calling thread."""

    def muted_for_import(self) -> contextlib.AbstractContextManager[None]:
        """Like `muted`, for seconds of library code that starts no thread of the user's."""
        return self.muted()

    @abc.abstractmethod
    def unmuted(self) -> contextlib.AbstractContextManager[None]:
        """A context in which the debugger follows the Python that the calling thread runs."""

    @abc.abstractmethod
    def canonical(self, filename: str) -> str:
        """The form of a path by which the debugger keeps its breakpoints."""

    @abc.abstractmethod
    def is_users(self, filename: str) -> bool: ...

    @abc.abstractmethod
    def can_stop_in(self, filename: str) -> bool:
        """Whether a stop in this file is possible, so that its lines are worth recording."""


def _require_way_back(frame: object) -> None:
    reason = frame.no_way_back() if isinstance(frame, ShadowFrame) else IN_PYTHON
    if reason:
        raise Refused(f"It can go back no further: {reason}.")
