"""Connects one walk to the debugger."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tf_dap.hosts.host import Host
from tf_dap.runtime.faults import contained
from tf_dap.shadow.stage import Stage
from tf_dap.tape.events import NO_STOPS, Breakpoints, Event
from tf_dap.tf_internals import execution
from tf_dap.walk.scope import Scope
from tf_dap.walk.walker import Follows


class Pilot:
    """A call made from the console or a condition never stops, but may still need a walk for its random ops."""

    def __init__(self, host: Host, below: Callable[[], Any]) -> None:
        self._host = host
        self._stage = Stage(host, below)
        self.is_silent = host.is_evaluating()

    def breakpoints(self) -> Breakpoints:
        return NO_STOPS if self.is_silent else self._host.breakpoints()

    def follows(self) -> Follows | None:
        return None if self.is_silent else self._stage.follows()

    def reached(self, event: Event, scope: Scope) -> None:
        with contained(self._host, "showing a stop"), execution.gradient_tapes_running():
            self._stage.reached(event, scope)

    def came_back(self, site: Event | None, scope: Scope) -> None:
        with contained(self._host, "showing a stop"), execution.gradient_tapes_running():
            self._stage.came_back(site, scope)

    def warn(self, message: str) -> None:
        self._host.say_once(message)

    def finish(self) -> None:
        if not self.is_silent:
            self._stage.finish()
