"""Keeps the run map of each of the user's files up to date, as graphs are built."""

from __future__ import annotations

import ast
import collections
import threading
import tokenize
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType

import tensorflow as tf

from tf_dap.debugger import Debugger, contained
from tf_dap.features.editor import run_map
from tf_dap.features.editor.graph_survey import GraphSurvey, survey_graph, type_of
from tf_dap.features.editor.retraces import Retraces, TraceContext
from tf_dap.features.editor.run_map import FunctionNotes, LineNotes, ProfiledTime, RunMap
from tf_dap.source_map.events import Call, Event, Kind, SourceMap, UserFunction
from tf_dap.tf_internals import graphs, nesting, tracing
from tf_dap.tracing.source import SourceFile, nested_code

MAX_LISTED_NODES = 12
MAX_LISTED_OUTPUTS = 3
MAX_TYPES = 4

# Attributes that we put on a graph.
_IS_SEEN = "_tf_dap_noted"  # building a gradient registers a graph again
_COUNTED_FUNCTIONS = "_tf_dap_counted"  # see `_Trace.counted_functions`
_HELD_BACK_TRACES = "_tf_dap_waiting"  # the traces that count once the graph is used for more than shapes


class _File:
    """One of the user's files, with the notes on it so far."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.notes = RunMap(run_map.fingerprint(text))
        self._source = SourceFile(text)
        self._targets_by_line: dict[int, list[str]] = {}
        with warnings.catch_warnings(action="ignore"):  # Python has already shown them once
            module_code = compile(text, path, "exec", dont_inherit=True)
        self._code_objects = set(nested_code(module_code))

    def is_source_of(self, code: CodeType) -> bool:
        """Whether this text gave that code. It did not if the file was edited after the program had loaded it."""
        return code in self._code_objects

    def targets(self, line: int) -> list[str]:
        """What the statement on a line assigns, such as `x` or `self.h`. A line with several statements has none."""
        if line not in self._targets_by_line:
            clauses = self._source.clauses(line)
            targets = run_map.assignment_targets(clauses[0]) if len(clauses) == 1 else ()
            self._targets_by_line[line] = [ast.unparse(target) for target in targets]
        return self._targets_by_line[line]

    def line_notes(self, event: Event) -> LineNotes:
        return self.notes.lines.setdefault(event.statement.line, LineNotes())

    def function_notes(self, key: str) -> FunctionNotes:
        return self.notes.functions.setdefault(key, FunctionNotes())


_FunctionInFile = tuple[_File, str]
"""A file, and the key of one of its functions."""


@dataclass(eq=False)
class _Trace:
    """All that one graph adds to the notes."""

    name: str
    survey: GraphSurvey
    files: dict[Call, _File]  # for each finished call of a user's function, and each line that put a model together
    outermost_call: Call | None  # only its arguments can cause a retrace. The arguments of its callees are effects.
    context: TraceContext | None  # None, as the above, if only Keras' own functions were traced
    counted_functions: set[_FunctionInFile]
    """The functions whose count of traces includes this trace.

    TensorFlow repeats a first trace that makes variables. The two traces share this set, and so count as one.
    """
    is_noted: bool = False


class RunNotes:
    """Adds each new graph to the run maps of the files that made the graph."""

    def __init__(self, debugger: Debugger) -> None:
        self._debugger = debugger
        self._files_by_path: dict[str, _File] = {}
        self._files_by_function: dict[UserFunction, _File | None] = {}
        self._retraces: dict[tuple[UserFunction, str], Retraces] = collections.defaultdict(Retraces)
        self._lock = threading.RLock()  # replicas trace on threads of their own
        self._is_watching_reuse = False
        run_map.prune()

    def add(self, graph: tf.Graph, source_map: SourceMap) -> None:
        """Note a graph that TensorFlow is registering as a function."""
        if getattr(graph, _IS_SEEN, False) or source_map.abandoned:
            return
        setattr(graph, _IS_SEEN, True)
        with self._lock:
            trace = self._read_trace(graph, source_map)
            if not trace:
                return
            if tracing.is_for_shape_inference(graph):
                self._hold_back([trace], graph)
            else:
                self._note(trace)

    def add_times(
        self, lines: Sequence[tuple[Event, ProfiledTime]], functions: Sequence[tuple[UserFunction, ProfiledTime]]
    ) -> None:
        """Note a profile's times. A line keeps its first time, so that validation does not replace training."""
        with self._lock:
            changed_files = set()
            for event, time in lines:
                if file := self._file_of(event.call.function):
                    line_notes = file.line_notes(event)
                    line_notes.time = line_notes.time or time
                    changed_files.add(file)
            for function, time in functions:
                if file := self._file_of(function):
                    function_notes = file.function_notes(_key_of(function))
                    function_notes.time = function_notes.time or time
                    changed_files.add(file)
            self._save(changed_files)

    def _read_trace(self, graph: tf.Graph, source_map: SourceMap) -> _Trace | None:
        """None for a branch or a loop body, and for a graph that has none of the user's lines."""
        survey = survey_graph(graph, source_map, self._targets_of)
        if not survey:
            return None
        lines = [line for line, _ in (*survey.ops_by_line, *survey.layer_outputs)]
        model_calls = {line.call for line in lines if line.call.is_model_line}
        files = {}
        for call in survey.finished_calls | model_calls:
            if file := self._file_of(call.function):
                files[call] = file
        if not files:
            return None
        tf_function = tracing.tf_function_of(graph)
        counted_functions = _counted_functions(graph, tf_function)
        first_line = _first_line(source_map, files)
        if not first_line:
            return _Trace(source_map.name, survey, files, None, None, counted_functions)
        context = TraceContext.of(graph, first_line, tf_function)
        return _Trace(source_map.name, survey, files, first_line.call, context, counted_functions)

    def _hold_back(self, traces: list[_Trace], graph: tf.Graph | None) -> None:
        """Put off noting traces that Keras made only to infer shapes.

        A real call with the same signature would still use their graphs, or a graph around them. So each of those
        graphs keeps the traces, until `_on_reuse` hears of such a call.
        """
        for holder in nesting.graphs_around(graph):
            if nesting.outer_graph(holder):  # not the default graph, which would keep these traces for ever
                held_back = getattr(holder, _HELD_BACK_TRACES, [])
                without_duplicates = list(dict.fromkeys(held_back + traces))
                setattr(holder, _HELD_BACK_TRACES, without_duplicates)
        if not self._is_watching_reuse:
            self._is_watching_reuse = True
            tracing.on_trace_reused(self._on_reuse)

    def _on_reuse(self, graph: tf.Graph) -> None:
        """Called whenever a tf.function finds a graph that it has already traced."""
        traces = getattr(graph, _HELD_BACK_TRACES, None)
        if not traces:
            return
        with contained(self._debugger, "noting a graph for the editor"), self._lock:
            calling_graph = graphs.graph_being_built()
            if tracing.is_for_shape_inference(calling_graph):
                self._hold_back(traces, calling_graph)
            else:
                setattr(graph, _HELD_BACK_TRACES, [])
                for trace in traces:
                    self._note(trace)

    def _note(self, trace: _Trace) -> None:
        if trace.is_noted:
            return
        trace.is_noted = True
        _note_nodes(trace)
        _note_types(trace)
        _note_layer_outputs(trace)
        _note_functions(trace)
        self._note_retrace(trace)
        self._save(set(trace.files.values()))

    def _note_retrace(self, trace: _Trace) -> None:
        if not (trace.outermost_call and trace.context):
            return
        function = trace.outermost_call.function
        if cause := self._retraces[function, trace.name].explain(trace.context):
            file = trace.files[trace.outermost_call]
            file.function_notes(_key_of(function)).retrace = cause

    def _save(self, files: set[_File]) -> None:
        for file in files:
            try:
                run_map.save(file.path, file.notes)
            except OSError as error:
                folder = run_map.location(file.path).parent
                self._debugger.say_once(f"The editor gets no hints from this run: {folder}: {error.strerror}")

    def _targets_of(self, event: Event) -> Sequence[str]:
        file = self._file_of(event.call.function)
        is_lambda = event.call.function.code.co_name == "<lambda>"  # the assignment on a lambda's line is not its own
        if not file or is_lambda:
            return ()
        return file.targets(event.statement.line)

    def _file_of(self, function: UserFunction) -> _File | None:
        if function not in self._files_by_function:
            self._files_by_function[function] = self._find_file(function)
        return self._files_by_function[function]

    def _find_file(self, function: UserFunction) -> _File | None:
        """A function's file. It is None if the file is not the user's, cannot be read, or no longer has that code."""
        if not self._debugger.is_users(function.code.co_filename):
            return None
        known = self._files_by_path.get(function.path)
        if known and known.is_source_of(function.code):
            return known
        try:
            with tokenize.open(function.path) as source:
                text = source.read()
            if known and known.notes.source == run_map.fingerprint(text):
                return None
            file = _File(function.path, text)
        except (OSError, SyntaxError, ValueError):
            return None
        self._files_by_path[function.path] = file
        return file if file.is_source_of(function.code) else None


def _first_line(source_map: SourceMap, files: dict[Call, _File]) -> Event | None:
    """The first line of the outermost of the user's functions."""
    in_functions = (event for event in source_map.events if not event.call.is_model_line)
    lines = [event for event in in_functions if event.kind is Kind.LINE and event.call in files]
    # TensorFlow may first call something else of the user's, such as an argument's `__eq__`.
    for line in lines:
        if line.call.function.code.co_name == source_map.name:
            return line
    return lines[0] if lines else None


def _counted_functions(graph: tf.Graph, tf_function: tracing.TfFunction | None) -> set[_FunctionInFile]:
    """The `_Trace.counted_functions` of a graph: a new set, unless the graph repeats its tf.function's first trace."""
    original = tf_function.first_graph if tf_function and tf_function.repeats_first else graph
    counted: set[_FunctionInFile] = getattr(original, _COUNTED_FUNCTIONS, set())
    setattr(graph, _COUNTED_FUNCTIONS, counted)
    return counted


def _note_nodes(trace: _Trace) -> None:
    """List the nodes that each line made in this graph, in place of the line's nodes in any earlier graph."""
    cleared_lines: set[tuple[_File, int]] = set()
    for event, ops in trace.survey.ops_by_line:
        file = trace.files.get(event.call)
        if not file:
            continue
        notes = file.line_notes(event)
        if (file, event.statement.line) not in cleared_lines:
            cleared_lines.add((file, event.statement.line))
            notes.nodes = []
            notes.node_count = 0
        notes.node_count += len(ops)
        room = MAX_LISTED_NODES - len(notes.nodes)
        for op in ops[:room]:
            output_types = ", ".join(map(type_of, op.outputs[:MAX_LISTED_OUTPUTS]))
            notes.nodes.append([op.name, op.type, output_types])


def _note_types(trace: _Trace) -> None:
    """Add the dtype and shape of each assigned name to those that the name had in earlier graphs."""
    for event, target, tensor_type in trace.survey.assignments:
        if file := trace.files.get(event.call):
            known_types = file.line_notes(event).types.setdefault(target, [])
            if tensor_type not in known_types and len(known_types) < MAX_TYPES:
                known_types.append(tensor_type)


def _note_layer_outputs(trace: _Trace) -> None:
    """List the shapes that each line's layers gave in this graph, in place of those in any earlier graph."""
    outputs: dict[tuple[_File, int], list[str]] = {}
    for event, tensor_type in trace.survey.layer_outputs:
        if file := trace.files.get(event.call):
            notes = file.line_notes(event)
            notes.is_layers_line = bool(event.call.part)
            notes.outputs = outputs.setdefault((file, event.statement.line), [])
            if tensor_type not in notes.outputs and len(notes.outputs) < MAX_TYPES:
                notes.outputs.append(tensor_type)


def _note_functions(trace: _Trace) -> None:
    """Count ops and traces. A function that one graph calls twice is traced once, with the ops of both calls."""
    op_counts: collections.Counter[_FunctionInFile] = collections.Counter()
    for call, file in trace.files.items():
        if call.is_model_line:
            continue
        op_counts[file, _key_of(call.function)] += trace.survey.ops_by_call[call]
    for (file, key), op_count in op_counts.items():
        notes = file.function_notes(key)
        notes.ops = op_count
        if (file, key) not in trace.counted_functions:
            trace.counted_functions.add((file, key))
            notes.traces += 1


def _key_of(function: UserFunction) -> str:
    return run_map.function_key(function.code.co_name, function.code.co_firstlineno)
