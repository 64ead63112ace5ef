"""One armed `Session.run`. The session runs on another thread, and its probes are served on the caller's."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import tensorflow as tf

from tf_dap.sessions.clones import Clone
from tf_dap.sessions.copy import GraphCopy
from tf_dap.sessions.functions import RunFunction
from tf_dap.sessions.probes import Probe, Purpose
from tf_dap.sessions.scope import ProbedScope
from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.source_map.events import Event
from tf_dap.tf_internals import Tensors, execution, sessions
from tf_dap.walk.definition import Node
from tf_dap.walk.pilot import Pilot
from tf_dap.walk.plan import Plan

Start = Callable[[Callable[[], Any]], Future[Any]]


class Watch(Protocol):
    """Looks for faults in what the probes bring."""

    def catch_up(self, scope: ProbedScope) -> None: ...
    def arrived(self, probe: Probe, scope: ProbedScope) -> None: ...
    def failed(self, error: Any, scopes: list[ProbedScope]) -> None: ...


class ProbedRun:
    """Serves every armed run with the same fetches and feeds, one at a time."""

    def __init__(self, function: RunFunction, armed: Breakpoints, copy: GraphCopy) -> None:
        self._copy = copy
        self._lock = threading.Lock()
        self._inbox: queue.SimpleQueue[tuple[Clone, Probe, Tensors, Future[Tensors]] | None] = queue.SimpleQueue()
        with copy.lock:
            self._clone = Clone(Plan.of(function), armed, copy.substitutes, self._hand_over)
            copy.add(self._clone.nodes)
            self._clone.nodes.clear()

    def _hand_over(self, clone: Clone, probe: Probe, tensors: Tensors) -> Tensors:
        reply: Future[Tensors] = Future()
        self._inbox.put((clone, probe, tensors, reply))
        return reply.result()

    def run(self, session: Any, request: sessions.Request, pilot: Pilot, start: Start, watch: Watch | None) -> Any:
        scopes: dict[Clone, ProbedScope] = {}
        read = functools.partial(self._copy.read_variable, session)
        with self._lock, execution.eagerly():
            outcome = start(lambda: self._copy.stand_in.run(session, self._clone.request(request)))
            outcome.add_done_callback(lambda _: self._inbox.put(None))
            interruption: BaseException | None = None
            while True:
                reply = None
                try:
                    if (call := self._inbox.get()) is None:
                        break
                    clone, probe, tensors, reply = call
                    if interruption:
                        raise interruption
                    if clone not in scopes:
                        scopes[clone] = ProbedScope(clone, scopes[clone.parent] if clone.parent else None, read)
                    reply.set_result(_serve(probe, tensors, scopes[clone], pilot, watch))
                    if probe.purpose is Purpose.EXIT:
                        del scopes[clone]
                except BaseException as error:  # the run must end before the caller hears of it
                    interruption = error
                    if reply and not reply.done():
                        reply.set_exception(StopIteration("the run was interrupted"))
            if interruption:
                raise interruption
            try:
                return outcome.result()
            except tf.errors.OpError as error:
                execution.reword(error, error.message.replace(self._clone.prefix, ""))
                if watch:
                    watch.failed(error, list(scopes.values()))
                raise


def _serve(probe: Probe, tensors: Tensors, scope: ProbedScope, pilot: Pilot, watch: Watch | None) -> Tensors:
    if watch and scope.begins_new_pass(probe):
        watch.catch_up(scope)
    scope.arrive(probe, tensors)
    if watch:
        watch.arrived(probe, scope)
    steps = scope.plan.steps
    if probe.purpose is Purpose.EVENT and isinstance(event := steps[probe.position], Event):
        pilot.step_by_line()
        follows = pilot.follows()
        if pilot.breakpoints().arm(event) or (follows and follows.event(event)):
            pilot.reached(event, scope)
    elif probe.purpose is Purpose.RAN and isinstance(node := steps[probe.position - 1], Node):
        pilot.ran(node, scope)
    elif probe.purpose is Purpose.BACK and isinstance(node := steps[probe.position - 1], Node):
        pilot.came_back(scope.plan.sites[node], scope)
    return [scope.values[slot] for slot in probe.returns]
