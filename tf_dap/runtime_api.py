"""What a feature is given once the program has imported TensorFlow. `runtime/core.py` implements it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Generic, ParamSpec, Protocol, TypeAlias, TypeVar

import tensorflow as tf

from tf_dap.call_hooks import CallHook, Guards
from tf_dap.graph.functions import Library, Trace
from tf_dap.hosts.frames import Frame
from tf_dap.hosts.host import Host
from tf_dap.source_map.backward import BackwardPass
from tf_dap.source_map.filters import FilterChange
from tf_dap.stops.breakpoint_status import StatusTracker
from tf_dap.stops.frame_additions import FrameAdditions
from tf_dap.stops.observer import CallObserver
from tf_dap.stops.stop import Stop
from tf_dap.tf_internals import Tensors
from tf_dap.tracing.code_index import CodeIndex
from tf_dap.tracing.constructions import ConstructionLog
from tf_dap.tracing.variable_log import VariableLog

P = ParamSpec("P")
T = TypeVar("T")

GraphCall: TypeAlias = Callable[[str, Tensors, int], Tensors]
"""Runs the graph function of this name on these inputs. The number is that of its outputs."""


class Listeners(Generic[P]):
    """The functions to call when one kind of thing happens, in the order in which they were added."""

    def __init__(self) -> None:
        self._listeners: list[Callable[P, object]] = []

    def add(self, listener: Callable[P, object]) -> None:
        self._listeners.append(listener)

    def notify(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self._listeners:
            listener(*args, **kwargs)


class RuntimeEvents:
    """What a feature can listen to. A listener runs on the thread where the thing happens."""

    def __init__(self) -> None:
        self.filters_changed: Listeners[[FilterChange]] = Listeners()
        """Also once at the start."""
        self.watches_changed: Listeners[[]] = Listeners()
        """`Host.watches` or `Host.is_enabled` has changed. Also once at the start."""
        self.variable_made: Listeners[[tf.Variable]] = Listeners()
        self.backward_pass_traced: Listeners[[tf.Graph, BackwardPass]] = Listeners()
        self.function_added: Listeners[[tf.Graph]] = Listeners()
        """A graph is finished, and TensorFlow has registered it as a function. The listeners run muted."""
        self.trace_failed: Listeners[[Exception, CallObserver]] = Listeners()
        """Tracing has raised an error, which the program is about to get. The observer can stop before that."""
        self.trace_ended: Listeners[[]] = Listeners()
        """The thread's outermost trace is over, whether or not it has failed."""
        self.keras_loop_begun: Listeners[[]] = Listeners()
        """`fit`, `evaluate` or `predict` is about to take its first step. Its frame is on the stack."""
        self.fit_ending: Listeners[[]] = Listeners()
        """`fit` has taken its last step."""
        self.report_wanted: Listeners[[Path, Frame, Stop]] = Listeners()
        """Under `tf-dap run --report`, a filter has stopped in this frame. The path is the report's folder."""
        self.exiting: Listeners[[]] = Listeners()
        """The program is ending, and the user can still be told something. It may come twice."""


class RuntimeApi(Protocol):
    """The parts of the runtime that a feature may use, and the ways to plug in."""

    host: Host
    library: Library
    variables: VariableLog
    constructions: ConstructionLog
    code_index: CodeIndex
    statuses: StatusTracker
    events: RuntimeEvents
    frames: FrameAdditions
    """Takes a feature's scopes, rows and console helpers."""

    def add_call_hook(self, hook: CallHook) -> None:
        """Let a feature pause graph calls, to read their tensors or to stop."""

    def set_guards(self, guards: Guards) -> None:
        """Say who checks the real work of graph calls. Exactly one feature does this, while it plugs in."""

    def wrap_graph_calls(self, wrap: Callable[[GraphCall], GraphCall]) -> None:
        """Put a wrapper around every graph call from Python, armed or not. Call this only while plugging in."""

    def share(self, part: object) -> None:
        """Let the features that register later find this object by its class."""

    def shared(self, kind: type[T]) -> T:
        """The object of this class that an earlier feature has shared."""

    def muted(self) -> AbstractContextManager[None]:
        """A context in which neither the debugger nor the recorder follows this thread."""

    def muted_for_a_stop(self) -> AbstractContextManager[Frame]:
        """Like `muted`, around a stop outside any graph call. It gives the top of the stack that the stop shows."""

    def unfinished_trace(self, graph: tf.Graph) -> Trace:
        """What has been recorded of a graph that TensorFlow has not made a function of."""
