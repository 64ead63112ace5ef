"""Objects that debuggers take for Python frames, as they do for the lines of a Django template."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, MutableMapping
from types import CodeType, FrameType, ModuleType
from typing import Any

from tf_dap.source_map.events import Call

IN_PYTHON = "this is Python, which has really run. Only a call of a graph can be gone through again"


class ShadowFrame:
    f_builtins = vars(builtins)
    f_lasti = 0
    f_trace: Any = None
    f_trace_lines = True
    f_trace_opcodes = False

    def __init__(self, code: CodeType, line: int, call: Call | None) -> None:
        self.f_code = code
        self._line = line
        self.call = call
        """Set for the user's functions; the library frames between them have none."""

    @property
    def f_lineno(self) -> int:
        return self._line

    @f_lineno.setter
    def f_lineno(self, line: int) -> None:
        raise ValueError("cannot jump in graph code: the order of its ops was fixed when it was traced")

    @property
    def f_back(self) -> Any:
        raise NotImplementedError

    @property
    def f_locals(self) -> MutableMapping[str, Any]:
        raise NotImplementedError

    @property
    def f_globals(self) -> dict[str, Any]:
        raise NotImplementedError

    def is_reached(self) -> bool:
        """False if an op before this line fails, so the program never gets here. It may compile and run a graph."""
        return True

    def follow_other_threads(self, say: Callable[[str], None]) -> None:
        """Bring the frame up to what other threads have written. A frame of Python's has its real values anyway."""

    def no_way_back(self) -> str | None:
        """Why a stop in this frame cannot go back, if it cannot."""
        return IN_PYTHON

    def python_caller(self) -> Any:
        """The frame of Python's own from which this frame is reached."""
        return self.f_back

    def calling_call(self) -> Call | None:
        frame = self.f_back
        while isinstance(frame, ShadowFrame) and frame.call is None:
            frame = frame.f_back
        return frame.call if isinstance(frame, ShadowFrame) else None


def frames_from(frame: FrameType | ShadowFrame | None) -> Iterator[FrameType | ShadowFrame]:
    """Yield a frame and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def own_names(frame: FrameType | ShadowFrame) -> list[tuple[str, object]]:
    """A frame's locals. At module level those are the globals, without what Python and imports have put there."""
    found = list(frame.f_locals.items())
    if frame.f_code.co_name != "<module>":
        return found
    return [(name, value) for name, value in found if not (name.startswith("__") or isinstance(value, ModuleType))]
