"""Works out whether each breakpoint can fire, and says why when it cannot."""

from __future__ import annotations

import ast
import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from tf_dap.debugger import Debugger
from tf_dap.engine.api import Line, Plan
from tf_dap.graph.functions import Function, Library
from tf_dap.source_map.events import Event, Statement, UserFunction
from tf_dap.source_map.stamps import edit_notice
from tf_dap.source_map.status import BreakpointStatus
from tf_dap.tracing.code_index import CodeIndex
from tf_dap.tracing.source import source_of

_Place = tuple[UserFunction, Statement]
"""A statement of the user's that has been traced."""

SKIPPED = (
    "Python did not reach this line while TensorFlow traced the function, so no graph holds it so far. "
    "Conditions on Python values are decided once, at trace time."
)
DISCARDED = (
    "This line ran only in a trace that TensorFlow does not execute, such as the first one, which creates variables. "
    "Set stopWhileTracing to stop there."
)
NO_GRAPH = (
    "This line was traced only into a scratch graph, as Keras does to infer shapes, and no graph executes it so far. "
    "Set stopWhileTracing to stop there."
)
NEVER_RAN = "This line was traced into a graph that the program never called."
NEXT_ITERATOR = (
    "It applies from the next iterator over this dataset, such as the next epoch's. "
    "Set liveDatasets to reach iterators that are already running."
)
FAILED = "Its graph was never built, because tracing failed: {}"
MAY_HAVE_FAILED = "It never stopped, and a trace that may have led here failed: {}"
JOINED = "No stop is possible here: another replica's collective op is waiting for this one's, and would hang."
NOT_RECORDED = (
    "Graphs traced before this library file had a breakpoint cannot stop in it. Start again with the breakpoint set."
)
NOT_IN_RECORDING = "The recorded call has no such line, or this file is not the one that it ran."
_MAY_YET_STOP = (SKIPPED, DISCARDED, NO_GRAPH)  # another trace, or an eager call, can still reach the line


class ReportingDebugger(Debugger, Protocol):
    """A debugger that can mark a breakpoint in the editor."""

    names_that_met_a_node: set[str]

    def report(self, path: str, line: int, status: BreakpointStatus) -> None: ...


class StatusTracker:
    """Follows which traced lines a graph has run, and keeps each breakpoint's status up to date."""

    def __init__(
        self, debugger: ReportingDebugger, code_index: CodeIndex, library: Library, stop_while_tracing: bool
    ) -> None:
        self._debugger = debugger
        self._code_index = code_index
        self._library = library
        self._stop_while_tracing = stop_while_tracing
        self._running: set[_Place] = set()
        """The places that can stop in some graph that has run."""
        self._in_unarmed_iterators: set[_Place] = set()
        """The places in tf.data functions whose latest iterator started with no way to stop in it."""
        self._unsupported_always: dict[_Place, str] = {}
        """Why a place cannot stop, even though it is in `_running`."""
        self._unsupported_in_a_graph: dict[_Place, str] = {}
        """Why a place cannot stop in one graph. That counts only while the place is not in `_running`."""
        self._hit_by_python: set[tuple[str, int]] = set()  # paths and lines, as are the keys below
        self._reported: dict[tuple[str, int], BreakpointStatus] = {}
        self._recording_lines: dict[tuple[str, int], int] | None = None
        """While a recording is open: for each line that it has, the line on which a breakpoint there stops."""

    def on_first_run(self, root: Function, is_pipeline: bool = False) -> None:
        """Note the lines of a graph that is about to run for the first time, and of its tf.data functions."""
        places: set[_Place] = set()
        for function in _functions_of(root):
            if function.has_collectives and Plan.of(function).among_collectives:
                self._note_unsupported(function, JOINED)
                places |= _places_outside_collectives(Plan.of(function))
            else:
                places |= _places(function)
        for top in (root, *root.pipelines):
            for function, reason in top.out_of_reach():
                self._note_unsupported(function, _no_stop(reason))
        self._running |= places
        if not is_pipeline and (places or self._unsupported_in_a_graph):
            self.review()

    def _note_unsupported(self, function: Function, message: str) -> None:
        self._unsupported_in_a_graph.update(dict.fromkeys(_places(function), message))

    def on_iterator(self, root: Function, is_instrumented: bool) -> None:
        """Note that an iterator has started which runs the tf.data function `root`."""
        places: set[_Place] = set()
        for member in _functions_of(root):
            places |= _places(member)
        if is_instrumented:
            self._in_unarmed_iterators = self._in_unarmed_iterators - places
        else:
            self._in_unarmed_iterators = self._in_unarmed_iterators | places
        if not root.has_run:
            root.has_run = True
            self.on_first_run(root, is_pipeline=True)
        # Only the pipeline's own lines are judged, because Keras starts an iterator before it traces the model.
        for function, statement in places:
            for line in self._debugger.breakpoints().on(function, statement):
                self._update(function.path, line)

    def on_unsupported(self, root: Function, reason: str) -> None:
        """Note that nothing can stop in this function, or in any that it calls."""
        for function in root.descendants():
            self._unsupported_always.update(dict.fromkeys(_places(function), _no_stop(reason)))
        self.review()

    @contextlib.contextmanager
    def limited_to(self, lines: Iterable[Event]) -> Iterator[None]:
        """Around an open recording, in which only these lines can stop."""
        recording_lines = {}
        for event in lines:
            for line in event.statement.binds:
                recording_lines[event.call.function.path, line] = event.statement.line
        self._recording_lines = recording_lines
        try:
            self.review()
            yield
        finally:
            self._recording_lines = None

    def on_python_hit(self, path: str, line: int) -> None:
        """Note that the debugger has met a breakpoint in eager code, which shows that it can fire."""
        if (path, line) not in self._hit_by_python:
            self._hit_by_python.add((path, line))
            if (path, line) in self._reported:
                self._update(path, line)

    def review(self, at_exit: bool = False) -> None:
        """Update every breakpoint's status. At exit, also say why each one that cannot fire never did."""
        for path, lines in self._debugger.breakpoints().lines.items():
            for line in sorted(lines):
                status = self._update(path, line, at_exit)
                if at_exit and status.message and not status.can_fire:
                    self._say(path, line, status.message)
        if at_exit:
            self._say_unmatched_names()

    def _say_unmatched_names(self) -> None:
        unmatched = self._debugger.breakpoints().names - self._debugger.names_that_met_a_node
        for name in sorted(unmatched):
            if not name.isidentifier():  # an identifier may name a Python function
                self._debugger.say_once(f"Breakpoint on {name}: No op that ran in a graph has that name or type.")

    def on_new_breakpoint(self, path: str, line: int) -> BreakpointStatus:
        """The status with which to answer the request that sets a breakpoint."""
        status = self._judge(path, line, at_exit=False)
        functions = self._functions_in(path)
        notice = edit_notice(path, functions[-1].stamp) if functions else None
        if notice:
            status = status._replace(message=notice)
            self._debugger.say_once(notice)
        self._reported[path, line] = status
        if status.message == NEXT_ITERATOR:  # the breakpoint seems armed, so nobody would read its tooltip
            self._say(path, line, NEXT_ITERATOR)
        return status

    def _say(self, path: str, line: int, message: str) -> None:
        self._debugger.say_once(f"Breakpoint at {os.path.basename(path)}:{line}: {message}")

    def _update(self, path: str, line: int, at_exit: bool = False) -> BreakpointStatus:
        """Judge a breakpoint, report its status if that has changed, and return the status."""
        status = self._judge(path, line, at_exit)
        if status != self._reported.get((path, line), BreakpointStatus(line)):
            self._reported[path, line] = status
            self._debugger.report(path, line, status)
            if status.message and _is_said_at_once(status.message):
                self._say(path, line, status.message)
        return status

    def _judge(self, path: str, line: int, at_exit: bool) -> BreakpointStatus:
        """A breakpoint's status. With nothing known against it, a breakpoint can fire."""
        if self._recording_lines is not None:
            stop_line = self._recording_lines.get((path, line))
            return BreakpointStatus(stop_line) if stop_line else _cannot_fire(line, NOT_IN_RECORDING)

        functions = self._functions_in(path)
        places = _places_on(line, functions)
        if message := _first_message(self._unsupported_always, places):
            return _cannot_fire(line, message)
        for function, statement in places:
            if (function, statement) in self._running:
                is_armed = self._in_unarmed_iterators.isdisjoint(places)
                return BreakpointStatus(statement.line, True, None if is_armed else NEXT_ITERATOR)
        if (path, line) in self._hit_by_python or any(line in function.ran_as_python for function in functions):
            return BreakpointStatus(line)
        return self._judge_never_run(path, line, functions, places, at_exit)

    def _judge_never_run(
        self, path: str, line: int, functions: list[UserFunction], places: list[_Place], at_exit: bool
    ) -> BreakpointStatus:
        """The status of a line that neither a graph nor eager code has run so far."""
        reason = None if self._stop_while_tracing else _recorders_unsupported_reason(line, functions)
        if reason:
            return _cannot_fire(line, _no_stop(reason))
        traced_in = [function for function, _ in places]
        enclosing = [function for function in functions if function.traced and _has_line(function, line)]
        for function in traced_in + enclosing:
            if function.failure:
                return _cannot_fire(line, FAILED.format(function.failure))

        if places:  # the line was traced
            message = None if self._stop_while_tracing else self._why_not_running(places, at_exit)
            return _cannot_fire(line, message) if message else BreakpointStatus(line)
        if enclosing:  # its function was traced without it
            for function in enclosing:
                if not function.builds_model and (at_exit or self._is_running(function)):
                    return _cannot_fire(line, SKIPPED)
            return BreakpointStatus(line)
        if path in self._code_index.passed_over:
            return BreakpointStatus(line, True, NOT_RECORDED)
        if at_exit and self._code_index.last_failure and _is_in_a_function(path, line):
            return _cannot_fire(line, MAY_HAVE_FAILED.format(self._code_index.last_failure))
        return BreakpointStatus(line)

    def _why_not_running(self, places: list[_Place], at_exit: bool) -> str | None:
        """Why no graph has run a traced line. The result is None if its graph may still be called."""
        if message := _first_message(self._unsupported_in_a_graph, places):
            return message
        if any(self._is_running(function) for function, _ in places):
            return DISCARDED
        if not any(function.compiled for function, _ in places):
            return NO_GRAPH
        return NEVER_RAN if at_exit else None

    def _is_running(self, function: UserFunction) -> bool:
        """Whether a graph that has run holds any line of this function."""
        return any((function, statement) in self._running for statement in function.traced.copy())

    def _functions_in(self, path: str) -> list[UserFunction]:
        return [function for function in self._code_index.functions() if function.path == path]


def _cannot_fire(line: int, message: str) -> BreakpointStatus:
    return BreakpointStatus(line, False, message)


def _no_stop(reason: str) -> str:
    return f"No stop is possible here: {reason}."


def _is_said_at_once(message: str) -> bool:
    """Whether a status goes to the console as soon as it is known, and not only at exit.

    A failed trace waits, because Keras catches some errors of a trace and then tries another way.
    """
    is_failed_trace = message.startswith(FAILED.format(""))
    return not (is_failed_trace or message in _MAY_YET_STOP or message == NOT_IN_RECORDING)


def _functions_of(root: Function) -> set[Function]:
    """The families of a graph function and of its tf.data functions."""
    return {member for top in (root, *root.pipelines) for member in top.family}


def _places(function: Function) -> set[_Place]:
    return {(event.call.function, event.statement) for event in function.distinct_events}


def _places_outside_collectives(plan: Plan) -> set[_Place]:
    """The places at which no replica's collective op is waiting for another's."""
    places = set()
    for position, entry in enumerate(plan.entries):
        if isinstance(entry, Line) and position not in plan.among_collectives:
            places.add((entry.event.call.function, entry.event.statement))
    return places


def _places_on(line: int, functions: Iterable[UserFunction]) -> list[_Place]:
    """The traced statements that a breakpoint on this line would stop at."""
    places = []
    for function in functions:
        for statement in function.traced.copy():  # another thread may be tracing
            if line in statement.binds:
                places.append((function, statement))
    return places


def _first_message(messages: Mapping[_Place, str], places: Iterable[_Place]) -> str | None:
    for place in places:
        if place in messages:
            return messages[place]
    return None


def _recorders_unsupported_reason(line: int, functions: Iterable[UserFunction]) -> str | None:
    """The reason, noted during a trace, why no graph can stop on this line."""
    for function in functions:
        for statement, reason in function.unsupported_reasons.copy().items():
            if line in statement.binds:
                return reason
    return None


def _has_line(function: UserFunction, line: int) -> bool:
    """Whether a line is in a function's own body. The `def` line belongs to the code around the function."""
    code = function.code
    return line != code.co_firstlineno and any(line == own_line for _, _, own_line in code.co_lines())


def _is_in_a_function(path: str, line: int) -> bool:
    for node in ast.walk(source_of(path).tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda) and node.lineno <= line <= (node.end_lineno or 0):
            return True
    return False
