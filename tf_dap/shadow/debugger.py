"""What shadow frames ask of the debugger that shows them."""

from __future__ import annotations

import enum
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from tf_dap.shadow.frames import ShadowFrame
from tf_dap.tape.events import Breakpoints, Call, Statement


class Step(enum.Enum):
    NONE = enum.auto()  # also a step over or out of a real frame, which no shadow can end
    INTO = enum.auto()
    OVER = enum.auto()
    OUT = enum.auto()
    PAUSE = enum.auto()


class Motion(NamedTuple):
    step: Step
    call: Call | None = None  # in which a step over or out began
    caller: Call | None = None


RUNNING = Motion(Step.NONE)


class Debugger(Protocol):
    """Each method is about the calling thread."""

    step_over_ends_on_return: bool
    """Whether stepping over a function's last line stops on the calling line, or on the one after."""

    def breakpoints(self) -> Breakpoints: ...
    def motion(self) -> Motion: ...
    def step_into(self) -> None: ...
    def step_over(self, frame: ShadowFrame) -> None: ...

    def evaluating(self) -> AbstractContextManager[None]:
        """Around anything that runs the user's expressions. Nothing stops meanwhile."""

    def is_hit(self, frame: ShadowFrame, line: int) -> bool:
        """Apply the condition, hit count and log message of the breakpoint on `line`."""

    def stop(self, frame: ShadowFrame, breakpoint_line: int | None) -> None:
        """Returns once the user resumes."""

    def say(self, message: str) -> None: ...


def ends_step_at_line(motion: Motion, call: Call) -> bool:
    if motion.step is Step.OVER:
        return call is motion.call
    if motion.step is Step.OUT:
        return call is motion.caller
    return motion.step is not Step.NONE


def arrive(debugger: Debugger, frame: ShadowFrame, statement: Statement, ends_step: bool) -> bool:
    """Do what a debugger does when a frame reaches a line. True if it stopped."""
    assert frame.call
    with debugger.evaluating():
        armed = sorted(debugger.breakpoints().on(frame.call.routine, statement))
        hits = [line for line in armed if debugger.is_hit(frame, line)]
        if hits or ends_step:
            debugger.stop(frame, hits[0] if hits else None)
        return bool(hits) or ends_step
