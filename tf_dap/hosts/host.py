"""What the runtime needs from a debugger, beyond what shadow frames do."""

from __future__ import annotations

import abc
import atexit
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tf_dap.breakpoints.status import BreakpointStatus
from tf_dap.frames.debugger import SteppingDebugger
from tf_dap.frames.graph_frame import GraphFrame
from tf_dap.frames.shadow import ShadowFrame
from tf_dap.source_map.breakpoints import FaultFilters

if TYPE_CHECKING:  # it imports NumPy, which the program must be the first to do
    from tf_dap.values.views import View

T = TypeVar("T")

OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


class Services(Protocol):
    """What the runtime offers a host once TensorFlow is there."""

    def view_of(self, value: object) -> View | None: ...
    def preview(self, value: object) -> str | None: ...
    def ops_of(self, frame: GraphFrame) -> View: ...
    def instruction_pointer(self, frame: GraphFrame) -> str: ...
    def disassemble(self, reference: int, offset: int, count: int) -> list[dict[str, Any]]: ...
    def status(self, path: str, line: int) -> BreakpointStatus: ...
    def on_python_hit(self, path: str, line: int) -> None: ...
    def on_breakpoints_changed(self) -> None: ...

    def on_breakpoint_call(self) -> bool:
        """True if the runtime has dealt with this call of breakpoint()."""

    def frames_of(self, traceback: TracebackType) -> ShadowFrame | None:
        """The user's innermost frame, if the traceback passes through code that AutoGraph generated."""


class _ThreadState(threading.local):
    evaluating: int = 0


class Host(SteppingDebugger, abc.ABC):
    interruptions: tuple[type[Exception], ...] = ()

    def __init__(self) -> None:
        self._thread = _ThreadState()
        self.is_enabled = True
        self.fault_filters = FaultFilters()
        self.names_that_met_a_node: set[str] = set()  # of function breakpoints
        self._said: set[str] = set()
        self.settrace: Callable[[Any], None] = sys.settrace

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        self._thread.evaluating += 1
        try:
            yield
        finally:
            self._thread.evaluating -= 1

    def evaluate(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Run the user's expression. It may trace a graph, and a trace function's own calls give no events."""
        with self.evaluating(), self.muted():
            return sys.call_tracing(functools.partial(function, *args, **kwargs), ())

    def is_evaluating(self) -> bool:
        return self._thread.evaluating > 0 or not self.is_enabled

    def require_faults(self, filters: FaultFilters) -> None:
        """The program's own choice, which holds whatever a client asks for."""
        self.fault_filters = filters

    def at_exit(self, conclude: Callable[[], None]) -> None:
        """While the user can still be told something. It may be called twice."""
        atexit.register(conclude)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(message)

    @abc.abstractmethod
    def connect(self, services: Services) -> None: ...

    @abc.abstractmethod
    def hide(self, path_prefix: str) -> None:
        """Never stop in these files, nor show their frames."""

    @abc.abstractmethod
    def muted(self) -> contextlib.AbstractContextManager[None]:
        """The debugger hears nothing of the calling thread."""

    def muted_for_import(self) -> contextlib.AbstractContextManager[None]:
        """For seconds of library code that starts no thread of the user's."""
        return self.muted()

    @abc.abstractmethod
    def unmuted(self) -> contextlib.AbstractContextManager[None]:
        """The debugger follows the Python that the calling thread runs."""

    @abc.abstractmethod
    def canonical(self, filename: str) -> str: ...

    @abc.abstractmethod
    def is_users(self, filename: str) -> bool: ...

    @abc.abstractmethod
    def can_stop_in(self, filename: str) -> bool: ...

    @abc.abstractmethod
    def report(self, path: str, line: int, status: BreakpointStatus) -> None:
        """The verdict on a breakpoint has changed."""

    def on_exception(self, error: BaseException, frame: Callable[[], ShadowFrame], leaves_user_code: bool) -> None:
        """pdb has no exception filters."""
