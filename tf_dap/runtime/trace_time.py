"""Stops and steps in Python that runs while the recorder listens and the debugger is muted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tf_dap.hosts.host import Host
from tf_dap.record.activation import Activation
from tf_dap.record.tracers import Tracer
from tf_dap.runtime.containment import contained, report_fault
from tf_dap.runtime.mirror import Mirror
from tf_dap.shadow.debugger import Step, arrive, ends_step_at_line
from tf_dap.tape.events import Statement


class TraceTime:
    def __init__(self, host: Host, tracer: Tracer, mirror: Mirror, stop_while_tracing: bool) -> None:
        self._host = host
        self._tracer = tracer
        self._mirror = mirror
        self._stop_while_tracing = stop_while_tracing
        self._is_silent = host.is_evaluating()
        self._stepping_in_trace = False  # after a pause or an exception, steps go on where the user is

    def line(self, activation: Activation, statement: Statement, python_only: bool) -> None:
        if self._is_silent:
            return
        motion = self._host.motion()
        if motion.step is Step.NONE:
            self._stepping_in_trace = False
        stops_here = python_only or self._stop_while_tracing
        may_step = stops_here or self._stepping_in_trace or motion.step is Step.PAUSE
        ends_step = may_step and ends_step_at_line(motion, activation.call)
        if not stops_here:
            statement = statement._replace(binds=frozenset())
        if ends_step or self._host.breakpoints().on(activation.call.routine, statement):
            with self._interruption(activation):
                if arrive(self._host, self._frame(activation), statement, ends_step):
                    self._stepping_in_trace = not python_only

    def returned(self, activation: Activation) -> None:
        if self._is_silent:
            return
        motion, call, caller = self._host.motion(), activation.call, activation.caller
        is_leaving = motion.call is call
        if is_leaving or motion.caller is call:
            self._host.step_into()
        if not (caller and call.direct):
            return
        if is_leaving:
            ends_on_calling_line = motion.step is Step.OUT or self._host.step_over_ends_on_return
        else:
            ends_on_calling_line = motion.step is Step.INTO
        if ends_on_calling_line and (caller.is_python_only or self._stop_while_tracing or self._stepping_in_trace):
            with self._interruption(caller), self._host.evaluating():
                self._host.stop(self._frame(caller), None)

    def raised(self, activation: Activation, error: BaseException, leaves_user_code: bool) -> None:
        if not self._is_silent:
            with self._interruption(activation):
                self._host.on_exception(error, lambda: self._frame(activation), leaves_user_code)
            self._stepping_in_trace |= self._host.motion().call is activation.call

    def called_breakpoint(self, activation: Activation, python_only: bool) -> None:
        if not self._is_silent and (python_only or self._stop_while_tracing):
            self._host.step_over(self._frame(activation))

    def warn(self, message: str) -> None:
        self._host.say_once(message)

    def failed(self, error: Exception) -> None:
        report_fault(self._host, "recording a graph, so it runs undebugged", error)

    def _frame(self, activation: Activation) -> Any:
        return self._mirror.of_stack(activation.levels[-1].frame, activation)

    @contextlib.contextmanager
    def _interruption(self, top: Activation | None) -> Iterator[None]:
        with contained(self._host, "showing a stop"), self._tracer.sending_to(None):
            yield
        while top:
            self._tracer.reattach(level.frame for level in top.levels)
            top = top.caller
