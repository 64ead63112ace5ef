"""Connects one call of a graph to the debugger."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from tf_dap.debugger import contained
from tf_dap.engine.protocols import StepInProgress
from tf_dap.engine.target import Target
from tf_dap.faults import progress
from tf_dap.faults.fault import Fault
from tf_dap.frames import fault_frames
from tf_dap.frames.debugger import SteppingDebugger
from tf_dap.frames.op_frames import Op
from tf_dap.frames.shadow import FaultText
from tf_dap.frames.stepper import Stepper
from tf_dap.graph.definition import Node
from tf_dap.record.variable_log import SourceLine
from tf_dap.sessions.tensor_filters import TensorFilters, first_passed
from tf_dap.source_map.breakpoints import NO_STOPS, Breakpoints, DataBreakpoint
from tf_dap.source_map.events import Event
from tf_dap.tf_internals import execution


class CallObserver:
    """Shows the engine's positions as frames. A call made from the console or a condition never stops."""

    def __init__(self, debugger: SteppingDebugger, below: Callable[[], Any], is_silent: bool) -> None:
        """`below` gives the frame that called the graph."""
        self._debugger = debugger
        self._below = below
        self._stepper = Stepper(debugger, below)
        self.is_silent = is_silent
        self.tensor_filters: TensorFilters = {}

    def breakpoints(self) -> Breakpoints:
        return NO_STOPS if self.is_silent else self._debugger.breakpoints()

    def step(self) -> StepInProgress | None:
        return None if self.is_silent else self._stepper.step_in_progress()

    def step_by_line(self) -> None:
        if self._debugger.motion().by_op:
            self._debugger.say_once("In a Session.run, steps go by line. Set a function breakpoint to stop at an op.")
            self._debugger.step_by_op(False)

    def at_line(self, event: Event, target: Target) -> None:
        with self._showing(target):
            self._stepper.at_line(event, target)

    def before_op(self, node: Node, target: Target) -> None:
        if not self.is_silent and self._debugger.motion().by_op:
            with self._showing(target):
                self._stepper.before_op(_op(node, target), target)

    def after_op(self, node: Node, target: Target) -> None:
        debugger, names = self._debugger, self.breakpoints().on_node(node.name, node.op)
        debugger.names_that_met_a_node.update(names)
        with self._showing(target):
            with debugger.evaluating():
                passed = first_passed(self.tensor_filters, node, target.activation)
            if passed:
                debugger.say(passed)
                debugger.step_into()
            self._stepper.after_op(_op(node, target), target, names, ends_step=bool(passed))

    def came_back(self, site: Event | None, target: Target) -> None:
        if site and self._stepper.is_returning:
            with self._showing(target):
                self._stepper.land(site, target)

    def show_fault(self, fault: Fault, target: Target) -> None:
        """Stop in `target`. For a fault in a gradient that is the forward pass, and the op is elsewhere."""
        function = target.chain()[-1].scope.function
        forward = function.trace.results.forward_name
        name = f"the gradient of {forward}" if forward else function.source_map.name
        facts = {"call": f"{target.activation.call_number} of {name}"}
        text = FaultText(fault.title, fault.describe(), facts | progress.of_this_thread())
        own = fault.target if fault.forward else target
        with self._showing(target):
            if fault.stage:
                fault_frames.stop(self._debugger, self._below(), text, fault.stage)
            else:
                self._stepper.at_fault(text, _op(fault.node, own)._replace(site=fault.site), own, target)

    def stop_at_op(
        self, title: str, description: str, node: Node, target: Target, line: SourceLine | None = None
    ) -> None:
        with self._showing(target):
            text = FaultText(title, description, progress.of_this_thread())
            self._stepper.at_fault(text, _op(node, target)._replace(line=line), target, target)

    def stop_at_line(self, title: str, description: str, line: SourceLine | None) -> None:
        """At a line that has long run, and is no part of the graph."""
        with self.contained("showing a stop"):
            text = FaultText(title, description, progress.of_this_thread())
            fault_frames.stop(self._debugger, self._below(), text, line)

    def show_write(self, node: Node, target: Target, point: DataBreakpoint) -> None:
        with self._showing(target):
            self._stepper.at_write(_op(node, target), target, point)

    def warn(self, message: str) -> None:
        self._debugger.alert(message)

    def is_interruption(self, error: Exception) -> bool:
        return isinstance(error, self._debugger.interruptions)

    def contained(self, while_doing: str) -> AbstractContextManager[None]:
        return contained(self._debugger, while_doing)

    def finish(self) -> None:
        if not self.is_silent:
            self._stepper.finish()

    @contextlib.contextmanager
    def _showing(self, target: Target) -> Iterator[None]:
        with self.contained("showing a stop"), execution.gradient_tapes_running(), target.activation.variables_shown():
            yield


def _op(node: Node, target: Target) -> Op:
    plan = target.activation.plan
    inputs, outputs = ([plan.ref_of(slot, target.scope) for slot in slots] for slots in (node.operands, node.outputs))
    return Op(node.name, node.op, inputs, outputs, plan.sites[node])
