"""A frame of the user's while a graph executes it."""

from __future__ import annotations

import ast
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Protocol

from tf_dap.frames.restore import Restorer
from tf_dap.frames.shadow import ShadowFrame
from tf_dap.source_map.events import Event
from tf_dap.source_map.snapshots import ABSENT, Ref, cell_value

_ALWAYS_AT_HAND = {"tf": "tensorflow", "np": "numpy", "tfd": None}


class Execution(Protocol):
    """A graph function that is running: the engine's `Target`, as far as frames need it and without TensorFlow."""

    @property
    def depth(self) -> int: ...

    def stack(self, top: Event | None) -> Sequence[tuple[Event, Execution]]: ...
    def tensor(self, ref: Ref) -> Any: ...
    def fit(self, ref: Ref, value: object, index: tuple[Any, ...] = ()) -> Any: ...
    def replace(self, ref: Ref, tensor: Any) -> None: ...
    def facts(self, event: Event) -> Mapping[str, str]: ...
    def is_reached(self) -> bool: ...


class GraphFrame(ShadowFrame):
    """A frame whose locals are a running graph's tensors.

    Everything is worked out on first use, so a false condition pays only for the names that it reads.
    """

    op_name: str | None = None
    """Of the op that the stop is about, if it is about one."""
    console_helpers: Callable[[GraphFrame], object] | None = None

    def __init__(
        self, event: Event, execution: Execution, below: Callable[[], Any], top: GraphFrame | None = None
    ) -> None:
        super().__init__(event.call.function.code, event.statement.line, event.call)
        self.event = event
        self.execution = execution
        self.innermost = execution
        """The graph that holds the op which runs next. It can be library code that this frame has called."""
        self._below = below
        self._top = top
        self._restorer = Restorer(execution.tensor)
        self._restored: dict[str, Any] = {}
        self.extras: dict[str, Any] = {}
        """Names made in the console."""

    @functools.cached_property
    def _callers(self) -> list[GraphFrame]:
        return [GraphFrame(*place, self._below, self) for place in self.execution.stack(self.event)[1:]]

    def stack(self) -> list[GraphFrame]:
        top = self._top or self
        return [top, *top._callers]

    @property
    def f_back(self) -> Any:
        stack = self.stack()
        return self._below() if self is stack[-1] else stack[stack.index(self) + 1]

    @property
    def f_locals(self) -> MutableMapping[str, Any]:
        return _Locals(self)

    @property
    def f_globals(self) -> dict[str, Any]:
        real = self.event.call.globals
        as_traced = {name: self._restore(name) for name in self.event.globals if name not in self.event.locals}
        differs = any(value is not real.get(name, ABSENT) for name, value in as_traced.items())
        return {**real, **as_traced} if differs else real

    def is_reached(self) -> bool:
        return self.execution.is_reached()

    def facts(self) -> Mapping[str, str]:
        return self.execution.facts(self.event)

    def note(self, expression: str) -> str | None:
        """What there is to say about a name, attribute or item, beyond its value."""
        try:
            path = ast.unparse(ast.parse(expression.strip()))
            self.lookup(re.split(r"[.\[]", path)[0])
        except (SyntaxError, KeyError):
            return None
        return self._restorer.notes.get(path)

    def refresh(self) -> None:
        """Forget the values that were shown. The console may have changed one, or a copy that it was handed."""
        for frame in self.stack():
            frame._restored.clear()
            frame._restorer.notes.clear()

    def lookup(self, name: str) -> Any:
        if name in self.extras:
            return self.extras[name]
        if name in self.event.locals or name in self.event.globals:
            return self._restore(name)
        if name in _ALWAYS_AT_HAND and name not in self.event.call.globals:
            helpers = GraphFrame.console_helpers
            return sys.modules[module] if (module := _ALWAYS_AT_HAND[name]) else helpers and helpers(self)
        raise KeyError(name)

    def namespace(self) -> dict[str, Any]:
        """All that an expression can name, but for the globals that the function does not use."""
        at_hand = [name for name in _ALWAYS_AT_HAND if name not in self.event.call.globals]
        return {name: self.lookup(name) for name in (*at_hand, *self.event.globals, *self.f_locals)}

    def _restore(self, name: str) -> Any:
        if name not in self._restored:
            call = self.event.call
            if name in self.event.locals:
                snapshot, now = (
                    self.event.locals[name],
                    cell_value(call.cells[name]) if name in call.cells else ABSENT,
                )
            else:
                snapshot, now = self.event.globals[name], call.globals.get(name, ABSENT)
            self._restored[name] = self._restorer.restore(snapshot, name, now)
        return self._restored[name]


class _Locals(MutableMapping[str, Any]):
    """A graph frame's `f_locals`. Writes only make console names. The user's own are set through `assignment`."""

    def __init__(self, frame: GraphFrame) -> None:
        self._frame = frame

    def __getitem__(self, name: str) -> Any:
        return self._frame.lookup(name)

    def __contains__(self, name: object) -> bool:
        return name in self._frame.event.locals or name in self._frame.extras

    def __iter__(self) -> Iterator[str]:
        return iter({**self._frame.event.locals, **self._frame.extras})

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, name: str, value: Any) -> None:
        if name not in self._frame.event.locals and name not in self._frame.event.globals:
            self._frame.extras[name] = value

    def __delitem__(self, name: str) -> None:
        del self._frame.extras[name]
