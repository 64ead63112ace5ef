"""Stops and steps in the Python that runs while TensorFlow traces a function.

The debugger is muted during a trace, and the recorder reports each line here. A line that goes into the graph does not
stop now, but later, when the graph runs. A line that only Python will ever run, such as one in a layer's `build`, stops
now. The option `stopWhileTracing` makes every line stop now as well.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from tf_dap.debugger import contained, report_internal_error
from tf_dap.source_map.events import Statement
from tf_dap.stops.debugger import StepKind, SteppingDebugger, ends_step_at_line, stop_if_hit
from tf_dap.stops.python_frames import PythonFrames
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.stops.stop import END_OF_STEP
from tf_dap.tracing.traced_call import TracedCall
from tf_dap.tracing.tracers import Tracer


class TraceTime:
    """The recorder's observer: it decides where a trace stops, and hands those stops to the debugger."""

    def __init__(
        self, debugger: SteppingDebugger, tracer: Tracer, python_frames: PythonFrames, stop_while_tracing: bool
    ) -> None:
        self._debugger = debugger
        self._tracer = tracer
        self._python_frames = python_frames
        self._stop_while_tracing = stop_while_tracing
        self._is_console_call = debugger.is_evaluating()  # then nothing stops
        self._is_stepping_in_trace = False
        """Whether the user stands on a line of graph code, after a pause or an exception. Steps then go on from it."""

    def line(self, traced: TracedCall, statement: Statement, python_only: bool) -> None:
        """A statement is about to run. Stop there if a step ends on it or a breakpoint applies."""
        if self._is_console_call:
            return
        motion = self._debugger.motion()
        if motion.step is StepKind.NONE:
            self._is_stepping_in_trace = False
        breakpoints_apply = python_only or self._stop_while_tracing
        steps_apply = breakpoints_apply or self._is_stepping_in_trace or motion.step is StepKind.PAUSE
        ends_step = steps_apply and ends_step_at_line(motion, traced.call)
        if not breakpoints_apply:
            statement = statement.without_breakpoints()
        if not (ends_step or self._debugger.breakpoints().on(traced.call.function, statement)):
            return
        with self._recording_paused(traced):
            has_stopped = stop_if_hit(self._debugger, self._frame(traced), statement, ends_step)
            if has_stopped:
                self._is_stepping_in_trace = not python_only

    def returned(self, traced: TracedCall) -> None:
        """A call is returning. Carry a step on to its caller, and stop on the calling line if the step ends there."""
        if self._is_console_call:
            return
        motion = self._debugger.motion()
        step_began_here = motion.call is traced.call
        if step_began_here or motion.caller is traced.call:
            self._debugger.step_into()  # the frame that the step waits for is gone, so any next line ends it
        caller = traced.caller
        if not (caller and traced.call.direct):
            return
        if step_began_here:
            ends_on_calling_line = motion.step is StepKind.OUT or self._debugger.step_over_ends_on_return
        else:
            ends_on_calling_line = motion.step is StepKind.INTO
        steps_apply = caller.is_python_only or self._stop_while_tracing or self._is_stepping_in_trace
        if ends_on_calling_line and steps_apply:
            with self._recording_paused(caller), self._debugger.evaluating():
                self._debugger.show_stop(self._frame(caller), END_OF_STEP)

    def raised(self, traced: TracedCall, error: BaseException, leaves_user_code: bool) -> None:
        """A call has raised an exception. Apply the debugger's exception filters."""
        if self._is_console_call:
            return
        with self._recording_paused(traced):
            self._debugger.on_exception(error, lambda: self._frame(traced), leaves_user_code)
        if not leaves_user_code:
            self._stop_where_tracing_fails(traced, error)
        if self._debugger.motion().call is traced.call:
            self._is_stepping_in_trace = True

    def _stop_where_tracing_fails(self, traced: TracedCall, error: BaseException) -> None:
        """Stop at the breakpoint on a line that has failed to trace, since no graph will ever run that line."""
        if traced.is_python_only or self._stop_while_tracing:  # the breakpoint has had its turn
            return
        function = traced.call.function
        statement = traced.statement
        if not self._debugger.breakpoints().on(function, statement):
            return
        if isinstance(error, StopIteration | GeneratorExit) or traced.source.file.may_catch(statement.line):
            return
        with self._recording_paused(traced):
            place = f"{os.path.basename(function.path)}:{statement.line}"
            kind = type(error).__name__
            self._debugger.say(f"Tracing fails at {place}, so its tensors have only shapes. {kind}: {error}")
            stop_if_hit(self._debugger, self._frame(traced), statement, ends_step=False)

    def called_breakpoint(self, traced: TracedCall, python_only: bool) -> None:
        """The user's code has called `breakpoint()`. If it is to stop during the trace, stop on the next line."""
        if not self._is_console_call and (python_only or self._stop_while_tracing):
            self._debugger.step_over(self._frame(traced))

    def warn(self, message: str) -> None:
        self._debugger.say_once(message)

    def failed(self, error: Exception) -> None:
        report_internal_error(self._debugger, "recording a graph, so it runs undebugged", error)

    def _frame(self, traced: TracedCall) -> ShadowFrame:
        frame: ShadowFrame = self._python_frames.of_stack(traced.levels[-1].frame, traced)
        return frame

    @contextlib.contextmanager
    def _recording_paused(self, top: TracedCall | None) -> Iterator[None]:
        """Around a stop. Afterwards the recorder takes back the frames of `top` and its callers from the debugger."""
        with contained(self._debugger, "showing a stop"), self._tracer.sending_to(None):
            yield
        while top:
            self._tracer.reattach(level.frame for level in top.levels)
            top = top.caller
