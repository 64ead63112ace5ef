"""What a walk asks of whoever steers it."""

from __future__ import annotations

from typing import Protocol

from tf_dap.source_map.breakpoints import Breakpoints
from tf_dap.source_map.events import Event
from tf_dap.walk.definition import Node
from tf_dap.walk.functions import Function
from tf_dap.walk.scope import Scope


class Follows(Protocol):
    """What a step in progress needs to see."""

    def event(self, event: Event) -> bool: ...

    def ops_at(self, depth: int) -> bool:
        """Whether it goes op by op in a function that is this many calls deep."""


class Pilot(Protocol):
    """Says where a walk must pause, and is given those places."""

    def breakpoints(self) -> Breakpoints: ...
    def follows(self) -> Follows | None: ...
    def step_by_line(self) -> None: ...
    def reached(self, event: Event, scope: Scope) -> None: ...
    def before(self, node: Node, scope: Scope) -> None: ...

    def ran(self, node: Node, scope: Scope) -> None:
        """For a node that has a breakpoint."""

    def came_back(self, site: Event | None, scope: Scope) -> None:
        """A node that was entered has finished."""

    def wants_twin(self, function: Function) -> bool:
        """Whether tf.data must be given a twin of this function, which calls back into a walk."""

    def twin(self, function: Function) -> str: ...
    def warn(self, message: str) -> None: ...
