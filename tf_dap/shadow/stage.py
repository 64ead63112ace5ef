"""Stops and steps during one walk."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tf_dap.shadow.debugger import Debugger, Motion, Step, arrive, ends_step_at_line
from tf_dap.shadow.graph_frame import Execution, GraphFrame
from tf_dap.tape.events import Call, Event, Kind
from tf_dap.tape.snapshots import NotAvailable


class Stage:
    def __init__(self, debugger: Debugger, below: Callable[[], Any]) -> None:
        """`below` gives the frame that called the graph."""
        self._debugger = debugger
        self._below = functools.cache(below)
        self._shown: set[Call] = set()
        self._returning = False  # a step has left a function, and ends once the op that ran it is done

    def follows(self) -> Callable[[Event], bool] | None:
        motion = self._debugger.motion()
        return None if motion.step is Step.NONE else functools.partial(_matters_to, motion)

    def reached(self, event: Event, execution: Execution) -> None:
        frame = GraphFrame(event, execution, self._below)
        self._shown.add(event.call)
        if event.kind is Kind.RETURN:
            self._returned(event, execution)
        elif event.kind is Kind.BREAK:
            self._debugger.step_over(frame)
        elif not _is_passed_over(event, execution):
            ends_step = ends_step_at_line(self._debugger.motion(), event.call)
            if arrive(self._debugger, frame, event.statement, ends_step):
                self._returning = False

    def came_back(self, site: Event | None, execution: Execution) -> None:
        if self._returning and site:
            self._land(site, execution)

    def finish(self) -> None:
        """An op error can end the graph before the frame that a step waits for goes on."""
        if self._debugger.motion().call in self._shown:
            self._debugger.step_into()

    def _returned(self, event: Event, execution: Execution) -> None:
        motion = self._debugger.motion()
        if motion.step is Step.OVER and motion.call is event.call:
            self._debugger.step_into()
            if event.call.direct and not self._debugger.step_over_ends_on_return:
                return
        elif motion.step is Step.OUT and motion.caller is event.call:
            self._debugger.step_into()
        if event.caller is None:
            self._returning = True
        elif event.resumes_caller:
            self._land(event.caller, execution)

    def _land(self, line: Event, execution: Execution) -> None:
        """Stop on a calling line, if the step in progress ends there."""
        motion = self._debugger.motion()
        if motion.step is Step.INTO or (motion.step is Step.OUT and motion.caller is line.call):
            self._returning = False
            self._shown.add(line.call)
            with self._debugger.evaluating():
                self._debugger.stop(GraphFrame(line, execution, self._below), None)


def _matters_to(motion: Motion, event: Event) -> bool:
    if event.kind is not Kind.RETURN:
        return event.kind is Kind.LINE and ends_step_at_line(motion, event.call)
    if motion.step is Step.OUT:
        return event.call in (motion.call, motion.caller) or bool(event.caller and event.caller.call is motion.caller)
    return motion.step is Step.INTO or event.call is motion.call


def _is_passed_over(event: Event, execution: Execution) -> bool:
    try:
        return any(execution.tensor(flag) for flag in event.unless)
    except NotAvailable:
        return False
