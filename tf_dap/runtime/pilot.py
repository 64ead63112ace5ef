"""Connects one walk to the debugger."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from tf_dap.datasets.pipelines import Pipelines
from tf_dap.debugger import contained
from tf_dap.faults.fault import Fault
from tf_dap.frames.op_frames import Op
from tf_dap.frames.shadow import FaultText
from tf_dap.frames.stepper import Stepper
from tf_dap.hosts.host import Host
from tf_dap.sessions.tensor_filters import TensorFilters, first_passed
from tf_dap.source_map.breakpoints import NO_STOPS, Breakpoints
from tf_dap.source_map.events import Event
from tf_dap.tf_internals import execution
from tf_dap.walk.cache import Cache
from tf_dap.walk.definition import Node
from tf_dap.walk.functions import Function
from tf_dap.walk.pilot import Follows
from tf_dap.walk.scope import Scope


class Pilot:
    """A call made from the console or a condition never stops, but may still need a walk for its random ops."""

    def __init__(self, host: Host, below: Callable[[], Any], pipelines: Pipelines, kernels: Cache | None) -> None:
        self._host = host
        self._stepper = Stepper(host, below)
        self._pipelines = pipelines
        self._kernels = kernels
        self.is_silent = host.is_evaluating()
        self.tensor_filters: TensorFilters = {}

    def breakpoints(self) -> Breakpoints:
        return NO_STOPS if self.is_silent else self._host.breakpoints()

    def follows(self) -> Follows | None:
        return None if self.is_silent else self._stepper.follows()

    def step_by_line(self) -> None:
        if self._host.motion().by_op:
            self._host.say_once("In a Session.run, steps go by line. Set a function breakpoint to stop at an op.")
            self._host.step_by_op(False)

    def show_fault(self, fault: Fault) -> None:
        scope, shown_in = fault.scope, fault.shown_in or fault.scope
        forward = shown_in.plan.nodes.get(fault.gradient.name) if fault.gradient and shown_in is not scope else None
        in_forward_pass = shown_in.standing_at(forward) if forward else contextlib.nullcontext()
        with self._showing(), scope.standing_at(fault.node), in_forward_pass:
            op = _op(fault.node, scope)._replace(site=fault.site)
            self._stepper.fault(FaultText(fault.title, fault.describe()), op, scope, shown_in)

    def reached(self, event: Event, scope: Scope) -> None:
        with self._showing():
            self._stepper.reached(event, scope)

    def before(self, node: Node, scope: Scope) -> None:
        if not self.is_silent and self._host.motion().by_op:
            with self._showing():
                self._stepper.before(lambda: _op(node, scope), scope)

    def ran(self, node: Node, scope: Scope) -> None:
        names = self.breakpoints().on_node(node.name, node.op)
        self._host.names_that_met_a_node.update(names)
        with self._showing():
            with self._host.evaluating():
                passed = first_passed(self.tensor_filters, node, scope)
            if passed:
                self._host.say(passed)
                self._host.step_into()
            self._stepper.ran(_op(node, scope), scope, names, ends_step=bool(passed))

    def came_back(self, site: Event | None, scope: Scope) -> None:
        if not self.is_silent:
            with self._showing():
                self._stepper.came_back(site, scope)

    def wants_twin(self, function: Function) -> bool:
        return not self.is_silent and self._pipelines.wants_twin(function)

    def twin(self, function: Function) -> str:
        return self._pipelines.twin(function, self._kernels)

    def warn(self, message: str) -> None:
        self._host.say_once(message)

    def finish(self) -> None:
        if not self.is_silent:
            self._stepper.finish()

    @contextlib.contextmanager
    def _showing(self) -> Iterator[None]:
        with contained(self._host, "showing a stop"), execution.gradient_tapes_running():
            yield


def _op(node: Node, scope: Scope) -> Op:
    plan = scope.plan
    return Op(node.name, node.op, [*map(plan.ref_of, node.inputs)], [*map(plan.ref_of, node.outputs)], plan.sites[node])
