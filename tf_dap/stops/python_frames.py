"""Shows real frames as the user wrote them, with AutoGraph's pieces put back together.

AutoGraph runs a generated copy of the user's function. The body of each `if` and loop becomes a nested function, a
*block*, which library code calls. The debugger is shown one frame for the function and all of its blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any, TypeAlias

from tf_dap.source_map.events import Call
from tf_dap.source_map.snapshots import Unknown
from tf_dap.stops.restore import Restorer
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.tf_internals import generated_code
from tf_dap.tracing.code_index import CodeIndex, FunctionSource
from tf_dap.tracing.converted import ConvertedFile
from tf_dap.tracing.surroundings import assign_local, frames_between, locals_of
from tf_dap.tracing.traced_call import Level, TracedCall

AnyFrame: TypeAlias = FrameType | ShadowFrame


class _Locals(MutableMapping[str, Any]):
    """The `f_locals` of a `PythonFrame`. The frame's own names go through `read` and `write`."""

    def __init__(
        self, read: Callable[[], Mapping[str, Any]], write: Callable[[str, Any], None], extras: dict[str, Any]
    ) -> None:
        self._read = read
        self._write = write
        self._extras = extras  # the names that the console and the debugger add

    def __getitem__(self, name: str) -> Any:
        own = self._read()
        return own[name] if name in own else self._extras[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self._read(), **self._extras})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._read():
            self._write(name, value)
        else:
            self._extras[name] = value

    def __delitem__(self, name: str) -> None:
        del self._extras[name]


class PythonFrame(ShadowFrame):
    """A real frame, shown with the user's code, line and names in place of AutoGraph's.

    `traced` is given for a function of the user's. Without it, the frame is shown as it is, on top of `back`, and with
    those names from `defaults` that it lacks.
    """

    def __init__(
        self,
        frame: FrameType,
        line: int,
        back: AnyFrame | None,
        traced: TracedCall | None = None,
        defaults: Callable[[], Mapping[str, object]] = dict,
    ) -> None:
        if traced:
            super().__init__(traced.call.function.code, line, traced.call)
            self._locals = _Locals(functools.partial(_values_of, traced), traced.assign, traced.console_names)
        else:
            super().__init__(frame.f_code, line, None)
            added = functools.cache(defaults)
            self._locals = _Locals(lambda: {**added(), **locals_of(frame)}, functools.partial(assign_local, frame), {})
        self._globals = frame.f_globals
        self._back = back

    @property
    def f_back(self) -> AnyFrame | None:
        return self._back

    @property
    def f_locals(self) -> MutableMapping[str, Any]:
        return self._locals

    @property
    def f_globals(self) -> dict[str, Any]:
        return self._globals


@dataclass
class _Entry:
    """One entry of a traceback, as it is to be shown."""

    frame: FrameType
    line: int
    traced: TracedCall | None = None  # set if the frame is AutoGraph's copy of a user's function


class PythonFrames:
    """Makes the frames that a debugger shows for a real stack or traceback."""

    def __init__(self, code_index: CodeIndex) -> None:
        self._code_index = code_index

    def of_stack(self, frame: FrameType | None, top: TracedCall | None) -> Any:
        """The frame to show for `frame`. `top` is the innermost call that the recorder is following.

        If none of the recorder's calls is on the stack, the result is `frame` itself.
        """
        calls_by_frame: dict[FrameType, TracedCall] = {}
        while top:
            calls_by_frame[top.levels[0].frame] = top
            top = top.caller
        stack = list(frames_between(frame, None))
        stack.reverse()
        for depth, outer in enumerate(stack):
            if outer in calls_by_frame:
                return self._shown_stack(stack[depth:], calls_by_frame)
        return frame

    def _shown_stack(self, frames: list[FrameType], calls_by_frame: Mapping[FrameType, TracedCall]) -> AnyFrame | None:
        """Chain up what to show for `frames`, which are given outermost first, and return the innermost."""
        shown: AnyFrame | None = frames[0].f_back
        skip_through: FrameType | None = None  # a function's innermost block; the frames that lead to it are left out
        for frame in frames:
            if traced := calls_by_frame.get(frame):
                shown = PythonFrame(frame, traced.statement.line, shown, traced)
                is_in_block = len(traced.levels) > 1
                skip_through = traced.levels[-1].frame if is_in_block else None
            elif frame is skip_through:
                skip_through = None
            elif skip_through is None and not self._is_autographs(frame):
                shown = PythonFrame(frame, frame.f_lineno, shown)
        return shown

    def of_traceback(self, traceback: TracebackType) -> list[PythonFrame]:
        """The frames to show for a traceback, outermost first. The list is empty if AutoGraph had no part in it."""
        entries = list(_entries(traceback))
        if not any(self._code_index.is_generated(entry.frame.f_code) for entry in entries):
            return []
        shown: list[PythonFrame] = []
        for entry in self._merged(entries):
            back = shown[-1] if shown else traceback.tb_frame.f_back
            shown.append(PythonFrame(entry.frame, entry.line, back, entry.traced))
        return shown

    def _merged(self, entries: Iterable[_Entry]) -> list[_Entry]:
        """Fold each block into its function, and drop AutoGraph's own frames."""
        merged: list[_Entry] = []
        for entry in entries:
            is_generated = self._code_index.is_generated(entry.frame.f_code)
            role = self._code_index.role(entry.frame) if is_generated else None
            if role is None or role.converted is None:
                if not self._is_autographs(entry.frame):
                    merged.append(entry)
            elif isinstance(role.part, FunctionSource):
                merged.append(_as_users_function(entry, role.part, role.converted))
            else:
                _fold_into_function(entry, role.converted, merged)
        return merged

    def _is_autographs(self, frame: FrameType) -> bool:
        return self._code_index.is_generated(frame.f_code) or generated_code.is_autograph(frame)


def _entries(traceback: TracebackType | None) -> Iterator[_Entry]:
    while traceback:
        yield _Entry(traceback.tb_frame, traceback.tb_lineno)
        traceback = traceback.tb_next


def _as_users_function(entry: _Entry, source: FunctionSource, converted: ConvertedFile) -> _Entry:
    """The entry to show for AutoGraph's copy of a function."""
    call = Call(source.function, entry.frame.f_globals, direct=False)
    line = source.lambda_body.line if source.lambda_body else converted.user_line(entry.line)
    traced = TracedCall(call, source, converted, Level(entry.frame, None))
    return _Entry(entry.frame, line or 0, traced)


def _fold_into_function(block: _Entry, converted: ConvertedFile, merged: list[_Entry]) -> None:
    """Move the innermost user's function in `merged` on to a block's line, and give it the block's names."""
    while merged and not merged[-1].traced:  # the library frames that ran this block
        merged.pop()
    if not merged:
        return
    function = merged[-1]
    assert function.traced
    function.traced.levels.append(Level(block.frame, None))
    function.frame = block.frame
    function.line = converted.user_line(block.line) or function.line


def _values_of(traced: TracedCall) -> dict[str, object]:
    """A call's names. A value that died with its block is rebuilt from its snapshot."""
    restorer = Restorer(lambda ref: Unknown("it is a symbolic tensor, which has no value yet"))
    return {name: restorer.restore(value, name) for name, value in traced.values().items()}
