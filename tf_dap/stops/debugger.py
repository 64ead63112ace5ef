"""What shadow frames ask of the debugger that shows them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import NamedTuple, Protocol

from tf_dap.debugger import Debugger
from tf_dap.source_map.events import Call, Statement
from tf_dap.source_map.stamps import edit_notice
from tf_dap.stops.reported import ReportedFindings
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.stops.stop import END_OF_STEP, Point, Stop


class StepKind(enum.Enum):
    """The kind of step that the user has asked for."""

    NONE = enum.auto()  # also a step over or out of a real frame, which no shadow can end
    INTO = enum.auto()
    OVER = enum.auto()
    OUT = enum.auto()
    PAUSE = enum.auto()


class Motion(NamedTuple):
    """How a thread is to go on."""

    step: StepKind
    call: Call | None = None  # in which a step over or out began
    caller: Call | None = None
    by_op: bool = False  # a step by instruction


RUNNING = Motion(StepKind.NONE)

NO_EARLIER = "This is the start of the call, so it can go back no further."


class Back(enum.Enum):
    """The ways to go back in time."""

    STEP = enum.auto()
    CONTINUE = enum.auto()
    RESTART = enum.auto()


class Reverse(NamedTuple):
    """The user's request to go back."""

    how: Back
    by_op: bool = False
    frame: object = None  # to restart


class Visit(enum.Enum):
    """Whether a line is shown for the first time in its pass, or again because the user has gone back."""

    FIRST = enum.auto()  # hit counts count it, and logpoints log
    AGAIN_AFTER_STOP = enum.auto()
    AGAIN_AFTER_NO_STOP = enum.auto()


class SteppingDebugger(Debugger, Protocol):
    """A debugger that can stop and step in shadow frames. Each method is about the calling thread."""

    names_that_met_a_node: set[str]
    reported: ReportedFindings
    step_over_ends_on_return: bool
    """Whether stepping over a function's last line stops on the calling line, or on the one after."""

    def motion(self) -> Motion: ...
    def step_into(self) -> None: ...
    def step_by_op(self, by_op: bool) -> None: ...

    def step_over(self, frame: ShadowFrame, is_new: bool = True) -> None:
        """Unless `is_new`, this only aims the user's own step at another frame."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Around anything that runs the user's expressions. Nothing stops meanwhile."""

    def is_hit(self, frame: ShadowFrame, point: Point) -> bool:
        """Apply the breakpoint's condition, hit count and log message."""

    def is_hit_again(self, frame: ShadowFrame, point: Point, has_stopped: bool) -> bool:
        """For a pass that is over. Nothing is counted or logged, and a hit count is due if it `has_stopped` there."""

    def is_reversing(self) -> bool:
        """Whether the user has left the latest stop backwards."""

    def take_reverse(self) -> Reverse | None: ...

    def tell(self, message: str) -> None:
        """Answer something that the user has just done. It is a notification like `alert`, but shown every time."""

    def show_stop(self, frame: ShadowFrame | FrameType, stop: Stop) -> None:
        """Stop the thread with `frame` on top of its stack. Returns once the user resumes."""

    def on_exception(self, error: BaseException, frame: Callable[[], ShadowFrame], leaves_user_code: bool) -> None:
        """Apply the exception filters to an error that the muted debugger did not see."""


def ends_step_at_line(motion: Motion, call: Call) -> bool:
    if motion.step is StepKind.OVER:
        return bool(motion.call and motion.call.is_peer_of(call))
    if motion.step is StepKind.OUT:
        return call is motion.caller
    return motion.step is not StepKind.NONE


def stop_if_hit(
    debugger: SteppingDebugger,
    frame: ShadowFrame,
    statement: Statement,
    ends_step: bool,
    names: Sequence[str] = (),
    visit: Visit = Visit.FIRST,
) -> bool:
    """Stop at a line if one of its breakpoints is hit, or if it ends the user's step. True if it stopped."""
    assert frame.call
    with debugger.evaluating():
        armed: list[Point] = [*sorted(debugger.breakpoints().on(frame.call.function, statement)), *names]
        if visit is Visit.FIRST:
            hits = [point for point in armed if debugger.is_hit(frame, point)]
        else:
            has_stopped = visit is Visit.AGAIN_AFTER_STOP
            hits = [point for point in armed if debugger.is_hit_again(frame, point, has_stopped)]
        if not (hits or ends_step):
            return False
        if not frame.is_reached():  # this compiles and runs the ops before the line, so it is asked last
            return False
        if notice := edit_notice(frame.call.function.path, frame.call.function.stamp):
            debugger.say_once(notice)
        frame.follow_other_threads(debugger.say_once)
        debugger.show_stop(frame, Stop.at(hits[0]) if hits else END_OF_STEP)
        return True
