"""Turns one thread's calls, lines and returns into the events of source maps.

Some lines that run during a trace are *Python-only*: they go into no graph that will be run, so Python itself must stop
there. Examples are a layer's `build`, and code under `tf.init_scope`.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FrameType
from typing import Any, NamedTuple, Protocol, TypeVar, TypeVarTuple

import tensorflow as tf

from tf_dap.source_map.events import Call, Event, KerasPart, Kind, SourceMap, Statement, UserFunction
from tf_dap.source_map.snapshots import ABSENT, Ref, Snapshot, has_tensors
from tf_dap.tf_internals import error_text, graphs, layer_calls, replicas
from tf_dap.tracing import closures, prints, surroundings
from tf_dap.tracing.code_index import CodeIndex, FunctionSource
from tf_dap.tracing.converted import Block, ConvertedFile
from tf_dap.tracing.object_log import ObjectLogWriter
from tf_dap.tracing.open_lines import OpenLine, OpenLines
from tf_dap.tracing.snapshotter import Snapshotter
from tf_dap.tracing.source_maps import source_map_of
from tf_dap.tracing.traced_call import CalleeReturn, CallingInstruction, Level, TracedCall

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_MAX_FAILURE_LENGTH = 300  # characters


class TraceObserver(Protocol):
    """Does the debugger's work during a trace, while the debugger itself is muted."""

    def line(self, traced: TracedCall, statement: Statement, python_only: bool) -> None:
        """A statement is about to run."""

    def returned(self, traced: TracedCall) -> None:
        """A call has ended, by a return or an error."""

    def raised(self, traced: TracedCall, error: BaseException, leaves_user_code: bool) -> None:
        """An error has been raised in a call. It is reported again as it leaves the user's code for a library."""

    def called_breakpoint(self, traced: TracedCall, python_only: bool) -> None:
        """The program has called `breakpoint()`."""

    def warn(self, message: str) -> None:
        """Tell the user something about the trace."""

    def failed(self, error: Exception) -> None:
        """The recorder has failed, and has abandoned its source maps."""


class _DeferredPrint(NamedTuple):
    """A `print` that was left to the graph, as Python would have shown it during the trace."""

    texts: list[str]
    options: dict[str, Any]


class Recorder:
    """Follows one thread for as long as the thread is inside its outermost graph or converted function."""

    def __init__(self, code_index: CodeIndex, observer: TraceObserver, below: TracedCall | None = None) -> None:
        """If this thread traces one replica, `below` is the call on another thread that waits for it."""
        self._code_index = code_index
        self._observer = observer
        self._objects = ObjectLogWriter(code_index)
        self._snapshotter = Snapshotter(self._objects, code_index.as_written)
        self._layer_call: dict[str, object] = {}  # what Keras kept for the layer call of the last line
        self._source_maps: set[SourceMap] = set()  # that this recorder has written to
        self._functions_with_code = functools.cache(closures.functions_with_code)
        self._traced_functions: set[UserFunction] = set()
        self._deferred_prints: list[_DeferredPrint] = []
        self._has_failed = False
        self.top = below
        """The innermost running call."""
        self.open_lines = OpenLines()
        self.batch: Snapshot = None
        """The data of the Keras step that is being traced."""

    def finish(self) -> None:
        self.top = None
        self._functions_with_code.cache_clear()
        self._snapshotter.finish()
        self._layer_call.clear()
        self._guarded(self._objects.finish)

    # What the tracer reports

    def on_call(self, frame: FrameType) -> bool:
        """A frame begins or resumes. Return True to be told of its lines and its return."""
        return bool(self._guarded(self._enter_frame, frame))

    def on_line(self, frame: FrameType) -> None:
        traced = self._call_of(frame)
        if traced is None:
            return
        # If only this field and the argument hold the error, it has been handled. It keeps alive the frames it left.
        if sys.getrefcount(traced.last_error) == 2:
            traced.last_error = None
        if statement := self._guarded(self._begin_line, traced, frame):
            self._observer.line(traced, statement, traced.is_python_only)

    def on_exception(self, frame: FrameType, error: BaseException) -> None:
        traced = self._call_of(frame)
        if traced and traced.last_error is not error:
            traced.last_error = error
            self._observer.raised(traced, error, leaves_user_code=False)

    def on_return(self, frame: FrameType, raised: bool) -> None:
        traced = self._call_of(frame)
        if traced is None:
            return
        if block := traced.levels[-1].block:
            self._leave_block(traced, block, raised)
            return
        if raised and traced.last_error and not traced.call.direct:
            self._observer.raised(traced, traced.last_error, leaves_user_code=True)
        self._guarded(self._write_return, traced)
        self.top = traced.caller
        self._guarded(self._resume_open_line, traced.levels[0].graph)
        self._observer.returned(traced)

    # What the hooks report

    def on_breakpoint_call(self) -> bool:
        """Write an event for a call of `breakpoint()`. Return False if the recorder is following no function."""
        traced = self.top
        if traced is None:
            return False
        if not traced.is_python_only and not traced.unsupported_reason:
            self._guarded(self._write_event, Kind.BREAK, traced, graphs.graph_being_built(), ())
        self._observer.called_breakpoint(traced, traced.is_python_only)
        return True

    def on_print(self, caller: FrameType, values: Sequence[object], options: dict[str, object]) -> bool:
        """Write an event for a call of `print`. Return False if no graph of the user's would run that event."""
        traced = self.top
        graph = graphs.graph_being_built()
        if traced is None or graph is None:
            return False
        if traced.is_python_only or traced.unsupported_reason:
            return False
        if not self._code_index.is_users(caller.f_code):
            return False
        if not tf.compat.v1.executing_eagerly_outside_functions():  # a TensorFlow 1 program
            return False
        return bool(self._guarded(self._write_print, traced, graph, values, options))

    def on_failure(self, error: Exception) -> None:
        """The trace has ended with an error, so no graph will hold its lines."""
        while self._deferred_prints:  # they may be how the user finds out why
            texts, options = self._deferred_prints.pop(0)
            print(*texts, **options)
        failure = error_text.innermost(error)
        if not failure.startswith(type(error).__name__):
            failure = f"{type(error).__name__}: {failure}"
        failure = failure[:_MAX_FAILURE_LENGTH]
        self._code_index.last_failure = failure
        for function in self._traced_functions:
            function.failure = failure

    # Lines that put a Keras model together. Python ran them earlier, and their ops are only made now.

    def write_model_line(
        self, kind: Kind, call: Call, statement: Statement, values: Mapping[str, object]
    ) -> Event | None:
        """Write an event for such a line. A POSITION opens the line, until `open_lines.close` is called."""
        graph = graphs.graph_being_built()
        if graph is None or not graph.building_function or self._has_failed:
            return None
        source_map = source_map_of(graph)
        if source_map.abandoned:
            return None
        self._source_maps.add(source_map)
        if kind is Kind.LINE:
            call.function.traced.add(statement)
            call.function.builds_model = True
        caller = self.open_lines.calling_event(self.top, source_map)
        event = Event(kind, call, statement, graphs.op_count(graph), caller, self.snapshots_of(values), {})
        if call.part and values:
            event.moment = self._objects.next_line(source_map.serial, event.ops_before)
            event.layer_call = self._take_layer_call()
        source_map.events.append(event)
        if kind is Kind.POSITION:
            self.open_lines.open(OpenLine(event, source_map, self.top))
        return event

    def new_model_call(self, function: UserFunction, module: dict[str, Any], part: KerasPart | None = None) -> Call:
        """The `Call` for such a line, as it begins to run."""
        depth = self.open_lines.depth(self.top)
        call = Call(function, module, direct=False, replica=replicas.current(), depth=depth, is_model_line=True)
        call.part = part
        call.batch = self.batch
        return call

    def snapshots_of(self, values: Mapping[str, object]) -> dict[str, Snapshot]:
        return self._snapshotter.take(values, frozenset())

    def _resume_open_line(self, graph: tf.Graph | None) -> None:
        """A function that a layer called has returned, so the ops that follow are the layer's again."""
        line = self.open_lines.above(self.top)
        if line and graph and line.source_map is source_map_of(graph) and not line.source_map.abandoned:
            line.source_map.events.append(dataclasses.replace(line.event, ops_before=graphs.op_count(graph)))

    def _guarded(self, step: Callable[[*_Arguments], _Result], *args: *_Arguments) -> _Result | None:
        """Run a step, and abandon the source maps if it fails. Its exception would surface in the user's code."""
        if self._has_failed:
            return None
        try:
            return step(*args)
        except Exception as error:
            self._has_failed = True
            self.top = None
            for source_map in self._source_maps:
                source_map.abandon()
            self._observer.failed(error)
            return None

    # Calls and blocks

    def _call_of(self, frame: FrameType) -> TracedCall | None:
        """The innermost call, if this is its innermost frame."""
        if self.top and self.top.levels[-1].frame is frame:
            return self.top
        return None

    def _enter_frame(self, frame: FrameType) -> bool:
        """Begin a call or a block. False if the frame is neither."""
        role = self._code_index.role(frame)
        if role is None:
            return False
        graph = graphs.graph_being_built()
        if isinstance(role.part, FunctionSource):
            self.top = self._start_call(frame, role.part, role.converted, graph)
            return True
        if self.top and self.top.converted is role.converted:
            self.top.enter_block(frame, role.part, graph)
            return True
        return False

    def _start_call(
        self, frame: FrameType, source: FunctionSource, converted: ConvertedFile | None, graph: tf.Graph | None
    ) -> TracedCall:
        caller = self.top
        caller_frame = caller.levels[-1].frame if caller else None
        is_direct = surroundings.is_direct_call(frame, caller_frame)
        call = Call(source.function, frame.f_globals, is_direct, replica=replicas.current())
        call.depth = self.open_lines.depth(caller) + 1
        traced = TracedCall(call, source, converted, Level(frame, graph))
        if caller:
            _link_to_caller(traced, caller)
        if not traced.unsupported_reason:
            traced.unsupported_reason = surroundings.unsupported_reason(frame, caller_frame)
        if graph is not None and self._is_setup_code(traced):
            traced.python_only_in = graph
        if _is_python_only(traced, graph):
            return traced

        call.layer = surroundings.layer_name(frame, caller_frame)
        if call.layer is None and caller:
            call.layer = caller.call.layer
        call.cells = self._cells_that_python_may_rebind(traced, frame)
        self._objects.add_function(source, call.globals, call.cells)
        if not is_direct:
            # The graph takes in the settings of a built-in layer between the two, though the user never names them.
            for layer in surroundings.layers_between(frame, caller_frame):
                self._objects.add_object(layer)
        return traced

    def _is_setup_code(self, traced: TracedCall) -> bool:
        """Whether a call sets things up, as a layer's `build` does, which makes it and all it calls Python-only."""
        name = traced.call.function.code.co_name
        if name == "build":
            return surroundings.is_layer(type(traced.values().get("self")))
        if name == "__init__":  # a constructor that is handed tensors computes with them, like any function
            arguments = self._snapshotter.take(traced.values(), frozenset())
            return not any(map(has_tensors, arguments.values()))
        return name == "<module>"

    def _cells_that_python_may_rebind(self, traced: TracedCall, frame: FrameType) -> Mapping[str, CellType]:
        """The cells of the closure variables to which the program may give other values after the trace."""
        if not self._code_index.is_users(frame.f_code):
            return {}
        names = traced.source.rebound_free_variables
        if not names or _was_defined_in_this_trace(traced):
            return {}
        candidates = self._functions_with_code(traced.call.function.code)
        return closures.cells_of_frame(frame, candidates, names)

    def _leave_block(self, traced: TracedCall, block: Block, raised: bool) -> None:
        if block.is_loop_body and not raised:
            header = self._guarded(self._return_to_loop_header, traced, block)
            if header:
                self._observer.line(traced, header, traced.is_python_only)
        self._guarded(traced.leave_block, self._snapshotter)

    # Statements. The first three methods return the statement if the observer may stop there.

    def _begin_line(self, traced: TracedCall, frame: FrameType) -> Statement | None:
        """Begin the statement that starts at a frame's line, if there is one."""
        graph = graphs.graph_being_built()
        source = traced.source
        line = frame.f_lineno
        kind = Kind.LINE
        if source.lambda_body:
            if traced.has_started:
                return None  # a lambda is a single statement
            statement = source.lambda_body
        elif traced.converted:
            if line == traced.levels[-1].line:
                return None  # another pass of a comprehension, which Python 3.12 inlines
            traced.begin_generated_line(line)
            if line not in traced.converted.marks:
                return None
            kind, statement = traced.converted.marks[line]
            if statement == traced.statement and source.file.holds(statement.line, ast.FunctionDef):
                return None  # Python is back from the decorator that AutoGraph adds
        elif _is_python_only(traced, graph):
            statement = Statement.at(line)  # Python stops on each line, as it does under a plain debugger
        else:
            statement = source.file.statement(line)
            if traced.has_started and statement == traced.statement and not source.file.is_one_line_loop(line):
                return None  # a further line of the same statement
        return self._begin_statement(kind, traced, statement, graph)

    def _return_to_loop_header(self, traced: TracedCall, block: Block) -> Statement | None:
        """Begin a loop's header again after a pass, as eager code does. Generated code has no line for that."""
        values: dict[str, object] = {}
        for level in traced.levels:
            values.update(surroundings.locals_of(level.frame).items())
        exit_flags = {name: values.get(name) for name in block.exit_flags}
        for flag in exit_flags.values():
            if isinstance(flag, bool | graphs.EagerTensor) and flag:
                return None  # the pass ended with `break` or `return`
        taken = self._snapshotter.take(exit_flags, frozenset())
        symbolic_flags = tuple(flag for flag in taken.values() if type(flag) is Ref)
        return self._begin_statement(Kind.LINE, traced, block.header, graphs.graph_being_built(), symbolic_flags)

    def _begin_statement(
        self, kind: Kind, traced: TracedCall, statement: Statement, graph: tf.Graph | None, unless: tuple[Ref, ...] = ()
    ) -> Statement | None:
        """Move a call to a statement, and write the statement's event if a graph can stop there."""
        self._sample_stored_objects(traced)
        traced.statement = statement
        traced.is_first = not traced.has_started
        traced.has_started = True
        traced.last_callee = None
        traced.is_python_only = _is_python_only(traced, graph)
        function = traced.call.function
        if traced.is_python_only:
            function.ran_as_python.update(statement.binds)
        elif traced.unsupported_reason:
            function.unsupported_reasons[statement] = traced.unsupported_reason
        else:
            function.traced.add(statement)
            function.failure = None
            self._traced_functions.add(function)
            self._write_event(kind, traced, graph, unless)
        return statement if kind is Kind.LINE else None

    def _sample_stored_objects(self, traced: TracedCall) -> None:
        """Sample the objects whose attributes the last statement has set. The next statement may change them back."""
        if not traced.has_started:
            return
        for store in traced.source.file.stores.get(traced.statement.line, ()):
            values = traced.values()
            owner = values.get(store.owner, ABSENT) if store.owner else ABSENT
            self._objects.sample_after_store(owner, store.attribute)

    # Events

    def _write_return(self, traced: TracedCall) -> None:
        self._sample_stored_objects(traced)
        graph = traced.levels[0].graph
        if graph is None or source_map_of(graph) not in traced.latest:
            return
        event = self._write_event(Kind.RETURN, traced, graph)
        if event and traced.caller:
            traced.caller.last_callee = CalleeReturn(traced.called_from, event)

    def _write_print(
        self, traced: TracedCall, graph: tf.Graph, values: Sequence[object], options: dict[str, object]
    ) -> bool:
        """`options["file"]` is "stdout" or "stderr". Return whether an event was written."""
        event = self._write_event(Kind.PRINT, traced, graph)
        if event is None:
            return False
        texts = [str(value) for value in values]
        stream = getattr(sys, str(options["file"]))
        self._deferred_prints.append(_DeferredPrint(texts, {**options, "file": stream}))
        parts = {"values": list(values), "options": options, "tensors": prints.tensors_in_text(values, graph)}
        taken = self._snapshotter.take(parts, traced.source.mentioned)
        event.printed = (taken["values"], taken["options"], taken["tensors"])
        return True

    def _write_event(
        self, kind: Kind, traced: TracedCall, graph: tf.Graph | None, unless: tuple[Ref, ...] = ()
    ) -> Event | None:
        """Add an event at a call's statement to a graph's source map. None if that map has been abandoned."""
        assert graph is not None
        source_map = source_map_of(graph)
        if notice := source_map.abandon_if_full():
            self._observer.warn(notice)
        if source_map.abandoned:
            traced.call.function.unsupported_reasons[traced.statement] = source_map.abandoned
            return None
        self._source_maps.add(source_map)
        caller = traced.caller.latest.get(source_map) if traced.caller else None
        event = Event(kind, traced.call, traced.statement, graphs.op_count(graph), caller, {}, {}, unless)
        event.is_first = traced.is_first and kind is Kind.LINE
        if kind is not Kind.RETURN:
            source = traced.source
            event.locals = self._snapshotter.take(traced.values(), source.mentioned)
            event.globals = self._snapshotter.take(source.mentioned_globals(traced.call.globals), source.mentioned)
            event.moment = self._objects.next_line(source_map.serial, event.ops_before)
            event.layer_call = self._take_layer_call()
        source_map.events.append(event)
        traced.latest[source_map] = event
        return event

    def _take_layer_call(self) -> Snapshot:
        """A snapshot of what Keras keeps for the running layer call, or None outside of any layer.

        The snapshotter goes by `id`, so it is given the same dict for as long as the contents stay the same. The lines
        of one layer call then share a snapshot.
        """
        current = layer_calls.current()
        if repr(current) != repr(self._layer_call):
            self._layer_call = current
        if not self._layer_call:
            return None
        taken = self._snapshotter.take({"layer_call": self._layer_call}, frozenset())
        return taken["layer_call"]


def _link_to_caller(traced: TracedCall, caller: TracedCall) -> None:
    caller_frame = caller.levels[-1].frame
    traced.caller = caller
    traced.called_from = CallingInstruction(caller_frame.f_code, caller_frame.f_lasti)
    traced.python_only_in = caller.python_only_in
    traced.unsupported_reason = caller.unsupported_reason
    # One call into a library, such as a Sequential model, can call several of the user's functions in a row. The
    # return of the previous function then did not lead back to the caller.
    previous = caller.last_callee
    if not traced.call.direct and previous and previous.called_from == traced.called_from:
        previous.event.resumes_caller = False


def _was_defined_in_this_trace(traced: TracedCall) -> bool:
    """Whether a function is nested in one of its own callers."""
    code = traced.call.function.code
    caller = traced.caller
    while caller:
        if code in caller.call.function.code.co_consts:
            return True
        caller = caller.caller
    return False


def _is_python_only(traced: TracedCall, graph: tf.Graph | None) -> bool:
    """Whether a call's lines go into no function's graph, while `graph` is being built."""
    return graph is None or graph is traced.python_only_in or not graph.building_function
