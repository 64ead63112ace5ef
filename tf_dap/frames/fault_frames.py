"""Stops for a fault that no line of a graph has: an eager write, or a tf.data stage."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from tf_dap.frames.debugger import RUNNING, SteppingDebugger
from tf_dap.frames.python_frames import AnyFrame
from tf_dap.frames.shadow import FaultText, ShadowFrame
from tf_dap.tf_internals.pipelines import Stage


class _StageFrame(ShadowFrame):
    """The line that made a stage, on top of the code that reads the dataset. Its function has long returned."""

    def __init__(self, stage: Stage, back: AnyFrame) -> None:
        super().__init__(stage.code, stage.line, None)
        self._back = back
        self._console_names: dict[str, Any] = {}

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


def stop(debugger: SteppingDebugger, innermost: AnyFrame, text: FaultText, stage: Stage | None) -> None:
    """Stop at the stage's line if there is one, and else in the user's innermost frame."""
    frame: AnyFrame | None = innermost
    while frame and not debugger.is_users(frame.f_code.co_filename):
        frame = frame.f_back
    shown = _StageFrame(stage, frame or innermost) if stage else frame or innermost
    with debugger.evaluating():
        debugger.stop_at_fault(shown, text)
    if isinstance(shown, ShadowFrame) and shown.call is None and debugger.motion() is not RUNNING:
        debugger.step_into()  # that frame has no next line
