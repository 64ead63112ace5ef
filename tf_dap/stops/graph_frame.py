"""A frame of the user's while a graph executes it."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from types import CodeType, ModuleType
from typing import Any, ClassVar, Protocol, TypeVar

from tf_dap.source_map.backward import Tape
from tf_dap.source_map.events import Call, Event, Replica
from tf_dap.source_map.snapshots import ABSENT, Ref, Snapshot, cell_value, live_or_snapshot
from tf_dap.stops import call_guard, stale
from tf_dap.stops.draws import Draws
from tf_dap.stops.restore import AS_NOW, Restorer
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.tracing.frameworks import is_framework_module

T = TypeVar("T")
_ALWAYS_AVAILABLE = {"tf": "tensorflow", "np": "numpy", "tf_dap": "tf_dap", "tfd": None}
"""The names that every expression can use, each with its module. `tfd` is made for each frame."""


class _Evaluating(threading.local):
    """The frame in which one thread is evaluating an expression."""

    frame: GraphFrame | None = None


evaluating = _Evaluating()


class FrameValues(Protocol):
    """Where a frame gets its tensors from. It is a protocol so that this module need not import TensorFlow.

    A frame's `execution` and `innermost` are both the engine's `FrameView` of a `Place`. The first is the place in the
    frame's own graph function, and the second is that of the op which runs next.
    """

    @property
    def depth(self) -> int: ...

    def stack(self, top: Event | None) -> Sequence[tuple[Event, FrameValues]]: ...
    def tensor(self, ref: Ref) -> Any: ...
    def fit(self, ref: Ref, value: object, index: tuple[Any, ...] = ()) -> Any: ...
    def replace(self, ref: Ref, tensor: Any) -> None: ...
    def facts(self, event: Event) -> Mapping[str, str]: ...
    def is_reached(self) -> bool: ...
    def no_way_back(self) -> str | None: ...
    def notice_assignments(self) -> None: ...
    def follow_other_threads(self) -> str | None: ...
    def events(self) -> list[Event]: ...
    def cached(self, make: Callable[[list[Event]], T]) -> T: ...
    def console_names(self, call: Call) -> dict[str, object]: ...


class GraphFrame(ShadowFrame):
    """A frame whose locals are a running graph's tensors.

    A name is restored when it is first read, so a false condition pays only for the names that it reads. A hover or
    console input restores all the names of the frame.
    """

    op_name: str | None = None
    """The name of the op that the stop is about, if it is about an op."""
    is_amid_line = False
    """Whether some of the line's ops or calls may have run."""
    # These need TensorFlow, so `Runtime._equip_stops` sets them.
    console_helpers: ClassVar[Callable[[GraphFrame], object]]
    console_tape: ClassVar[Callable[[Tape], object]]
    with_batch: ClassVar[Callable[[Any, Callable[[], object]], Any]]
    enter_layer_call: ClassVar[Callable[[Mapping[str, object], Replica | None], AbstractContextManager[None]]]

    def __init__(
        self, event: Event, execution: FrameValues, below: Callable[[], Any], top: GraphFrame | None = None
    ) -> None:
        """`below` gives the frame that called the graph. `top` is the innermost frame, if this is not that one."""
        super().__init__(_code_of(event.call), event.statement.line, event.call)
        self.event = event
        self.execution = execution
        self.innermost = execution
        """The graph that holds the op which runs next. It can be library code that this frame has called."""
        self._below = below
        self._top = top
        self._restorer = self._new_restorer()
        self._restored: dict[str, Any] = {}
        self._unrecorded: set[str] = set()  # what the calls in the latest expression may have read
        self.remarks: list[str] = []
        """What the helpers that the latest expression called have to add to its value."""
        self.remarked: dict[str, str] = {}  # by expression

    def _new_restorer(self) -> Restorer:
        return Restorer(self.execution.tensor, self.event.moment, GraphFrame.console_tape)

    def take_remarks(self) -> str:
        """The remarks as one text with no repeats. They are then forgotten."""
        remarks = self.remarks
        self.remarks = []
        return "; ".join(dict.fromkeys(remarks))

    @functools.cached_property
    def extras(self) -> dict[str, Any]:
        """Names made in the console."""
        return self.execution.console_names(self.event.call)

    @functools.cached_property
    def _callers(self) -> list[GraphFrame]:
        callers = self.execution.stack(self.event)[1:]
        return [GraphFrame(event, execution, self._below, top=self) for event, execution in callers]

    def stack(self) -> list[GraphFrame]:
        """All the graph frames of the stop, innermost first."""
        top = self._top or self
        return [top, *top._callers]

    @property
    def f_back(self) -> Any:
        stack = self.stack()
        if self is stack[-1]:
            return self._python_frames
        return stack[stack.index(self) + 1]

    @functools.cached_property
    def _python_frames(self) -> Any:
        """What to show below the graph's frames. Below a layer's line, the `fit` line has the name `batch`."""
        batch = self.event.call.batch
        if batch is None:
            return self._below()
        return GraphFrame.with_batch(self._below(), lambda: self.restored(batch))

    def python_caller(self) -> Any:
        return self._below()

    @property
    def f_locals(self) -> MutableMapping[str, Any]:
        return _Locals(self)

    @property
    def f_globals(self) -> dict[str, Any]:
        """The module's own globals, or a copy if a global that the function reads has changed since the trace."""
        real = self.event.call.globals
        as_traced = {name: self._restore(name) for name in self.event.globals if name not in self.event.locals}
        differs = any(value is not real.get(name, ABSENT) for name, value in as_traced.items())
        return {**real, **as_traced} if differs else real

    def is_reached(self) -> bool:
        return self.execution.is_reached()

    def no_way_back(self) -> str | None:
        return self.execution.no_way_back()

    def follow_other_threads(self, say: Callable[[str], None]) -> None:
        top = self.stack()[0]
        if notice := top.execution.follow_other_threads():
            self.refresh()
            say(notice)

    def facts(self) -> Mapping[str, str]:
        return self.execution.facts(self.event)

    def stale_values(self) -> dict[str, str]:
        """What the graph took from Python when it was traced, and would not get if it were traced again."""
        return stale.rows(self.execution.events()) | self.execution.cached(Draws.among).rows

    def note(self, expression: str) -> str | None:
        """What there is to say about a name, attribute or item, beyond its value."""
        if remark := self.remarked.get(expression):
            return remark
        try:
            node = ast.parse(expression.strip(), mode="eval").body
            if note := self._note_on_origin(node):
                return note
            if not _is_plain_path(node):
                return None
            owner = self._owner_in(node)
        except Exception:
            return None
        attribute = node.attr if isinstance(node, ast.Attribute) else ""
        return self._restorer.note(ast.unparse(node), owner, attribute)

    def _note_on_origin(self, node: ast.expr) -> str | None:
        """The note for a value that Python drew at random during the trace, or that comes from Python as it is now."""
        if isinstance(node, ast.Name):
            draws = self.execution.cached(Draws.among)
            if drawn := draws.note(self.event, node.id):
                return drawn
        if self._is_pythons_own(node):
            return AS_NOW
        has_call = any(isinstance(part, ast.Call) for part in ast.walk(node))
        if self._unrecorded and has_call:
            return f"with {', '.join(sorted(self._unrecorded))} {AS_NOW}"
        return None

    def _owner_in(self, path: ast.expr) -> object:
        """The value of `a.b` for the path `a.b.c` or `a.b[0]`, and for a bare name its own value."""
        owner = path.value if isinstance(path, ast.Attribute | ast.Subscript) else path
        code = compile(ast.Expression(owner), "<note>", "eval")
        return eval(code, self.event.call.globals, self.f_locals)

    def _is_pythons_own(self, node: ast.expr) -> bool:
        """Whether an expression asks a library for its state, or names a changed global that the line does not."""
        names = [part.id for part in ast.walk(node) if isinstance(part, ast.Name)]
        if len(names) != 1:
            return False
        name = names[0]
        if name in self.extras:
            return False
        event = self.event
        found = self.f_locals.get(name, event.call.globals.get(name))
        if isinstance(found, ModuleType):
            return _asks_for_library_state(node, found)
        is_recorded = name in event.locals or name in event.globals
        if is_recorded or not event.moment:
            return False
        return stale.is_changed_global(event.moment.log, name)

    def refresh(self) -> None:
        """Forget the values that were shown. The console may have changed one, or a copy that it was handed."""
        for frame in self.stack():
            frame._restored.clear()
            frame._restorer = frame._new_restorer()

    @contextlib.contextmanager
    def as_on_the_line(self, names: Iterable[str] | None = None) -> Iterator[None]:
        """Around evaluating an expression, so that the code which it calls behaves as it would on this line.

        `names` are those in the expression, if they are known and speed matters.
        """
        outer = evaluating.frame
        evaluating.frame = self
        event = self.event
        try:
            may_call_code = names is None or any(map(self._may_be_called, names))
            if not (may_call_code or event.call.replica):
                yield
                return
            self._unrecorded = set()
            layer_call = self.restored(event.layer_call) or {}
            with GraphFrame.enter_layer_call(layer_call, event.call.replica), self._guarding_calls():
                yield
        finally:
            evaluating.frame = outer

    def _guarding_calls(self) -> AbstractContextManager[object]:
        """A context that refuses a call which would read a Python value other than the graph's."""
        moment = self.event.moment
        if not moment:
            return contextlib.nullcontext()
        return call_guard.refused_in_calls(moment, self._restorer.unread_attributes, self._unrecorded)

    def _may_be_called(self, name: str) -> bool:
        """False for a tensor, a number, a module or an attribute's name, which run no code of the program's."""
        found = self.recorded_value(name)
        if issubclass(type(found), ModuleType):
            return not is_framework_module(vars(found).get("__name__"))
        return type(found) not in (Ref, type(None), bool, int, float, str)

    def recorded_value(self, name: str) -> Any:
        """What a name stands for, with nothing computed or rebuilt: a `Ref` for a tensor, and None if it is unknown."""
        for namespace in (self.event.locals, self.event.call.globals, self.extras):
            if name in namespace:
                return live_or_snapshot(namespace[name])
        return None

    def lookup(self, name: str) -> Any:
        """The value of a name in an expression. After a KeyError, Python goes on to the module's globals."""
        is_recorded_global = name in self.event.globals and name not in self.extras
        if name in self.event.locals or is_recorded_global:
            return self._restore(name)
        if name in self.extras:
            return self.extras[name]
        if name in _ALWAYS_AVAILABLE and name not in self.event.call.globals:
            module = _ALWAYS_AVAILABLE[name]
            return sys.modules[module] if module else GraphFrame.console_helpers(self)
        raise KeyError(name)

    def restored(self, snapshot: Snapshot) -> Any:
        return self._restorer.restore(snapshot, "")

    def namespace(self) -> dict[str, Any]:
        """All that an expression can name, but for the globals that the function does not use."""
        available = [name for name in _ALWAYS_AVAILABLE if name not in self.event.call.globals]
        return {name: self.lookup(name) for name in (*available, *self.event.globals, *self.f_locals)}

    def _restore(self, name: str) -> Any:
        """The value that a recorded local or global had on this line. It is rebuilt only once."""
        if name in self._restored:
            return self._restored[name]
        call = self.event.call
        if name in self.event.locals:
            snapshot = self.event.locals[name]
            now = cell_value(call.cells[name]) if name in call.cells else ABSENT
        else:
            snapshot = self.event.globals[name]
            now = call.globals.get(name, ABSENT)
        self._restored[name] = self._restorer.restore(snapshot, name, now)
        return self._restored[name]


def _code_of(call: Call) -> CodeType:
    """What a frame shows as its code. On the line of a Keras part, the frame has the part's name."""
    code = call.function.code
    return code.replace(co_name=call.part.name, co_qualname=call.part.name) if call.part else code


def _is_plain_path(node: ast.expr) -> bool:
    """Whether an expression is a name, attribute or item that can be evaluated again with no side effect."""
    if not isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        return False
    return not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))


def _asks_for_library_state(node: ast.expr, module: ModuleType) -> bool:
    """True for a library's call with no arguments, as in `time.time()`, and for anything inside `os` or `sys`."""
    is_call_without_arguments = isinstance(node, ast.Call) and not (node.args or node.keywords)
    reads_the_process = module.__name__ in ("os", "sys") and not isinstance(node, ast.Name)
    return (is_call_without_arguments or reads_the_process) and is_framework_module(module.__name__)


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
