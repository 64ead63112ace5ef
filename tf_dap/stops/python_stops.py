"""Stops for a finding that no line of a graph has: an eager write, a tf.data stage, or an unused weight."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from tf_dap.stops.debugger import RUNNING, SteppingDebugger
from tf_dap.stops.python_frames import AnyFrame
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.stops.stop import Stop
from tf_dap.tf_internals.pipelines import Stage
from tf_dap.tracing.variable_log import SourceLine


class _PastFrame(ShadowFrame):
    """The line that made a stage or a weight, on top of the code that uses it. Its function has long returned."""

    def __init__(self, made_at: Stage | SourceLine, back: AnyFrame, names: Mapping[str, object]) -> None:
        super().__init__(made_at.code, made_at.line, None)
        self._back = back
        self._console_names: dict[str, Any] = dict(names)

    @property
    def f_back(self) -> AnyFrame:
        return self._back

    @property
    def f_locals(self) -> MutableMapping[str, Any]:
        return self._console_names

    @property
    def f_globals(self) -> dict[str, Any]:
        frame: AnyFrame | None = self._back
        while frame and frame.f_code.co_filename != self.f_code.co_filename:
            frame = frame.f_back
        return frame.f_globals if frame else self._console_names


def users_frame(debugger: SteppingDebugger, innermost: AnyFrame) -> AnyFrame:
    """The user's innermost frame, if the stack has any."""
    frame: AnyFrame | None = innermost
    while frame and not debugger.is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame or innermost


def show(
    debugger: SteppingDebugger,
    innermost: AnyFrame,
    stop: Stop,
    made_at: Stage | SourceLine | None,
    names: Mapping[str, object] | None = None,
) -> None:
    """Stop at the line that made the culprit if there is one, and else in the user's innermost frame."""
    frame = users_frame(debugger, innermost)
    shown = _PastFrame(made_at, frame, names or {}) if made_at else frame
    with debugger.evaluating():
        debugger.show_stop(shown, stop)
    if isinstance(shown, ShadowFrame) and shown.call is None and debugger.motion() is not RUNNING:
        debugger.step_into()  # that frame has no next line
