"""Runs the user's Python: the conditions and log messages of breakpoints, and console input in a graph frame."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import os
import re
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, TypeAlias

from tf_dap.hosts import isolating
from tf_dap.hosts.frames import Frame
from tf_dap.source_map.snapshots import ABSENT, NotAvailable, Refused
from tf_dap.stops import console, constructing_lines
from tf_dap.stops.graph_frame import GraphFrame
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.tf_internals import error_text

Evaluator: TypeAlias = Callable[[str, dict[str, Any], Mapping[str, Any]], object]

_FAILURES = (Exception, SystemExit)  # Ctrl+C during a condition is still meant for the program
_NAME = re.compile(r"(?<![.\w])[^\W\d]\w*")  # an identifier that does not follow a dot
_MODULE_OF_CLASS = re.compile(r"^[\w.<>]+\.(?=\w+\b)")


class ConditionResult(enum.Enum):
    """What came of a breakpoint's condition."""

    FALSE = enum.auto()
    TRUE = enum.auto()
    FAILED = enum.auto()

    @property
    def stops(self) -> bool:
        """A condition that fails stops too, so that the user can mend it."""
        return self is not ConditionResult.FALSE


def evaluate(source: str, global_names: dict[str, Any], local_names: Mapping[str, Any]) -> object:
    """Like `eval`, but a source is compiled only once. Compiling is a tenth of a short loop's time."""
    return eval(_compiled(source), global_names, local_names)


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source.strip(), "<string>", "eval", dont_inherit=True)


@functools.lru_cache(maxsize=256)
def _names_in(source: str) -> frozenset[str]:
    return frozenset(_NAME.findall(source))


class BreakpointExpressions:
    """Evaluates conditions and log messages. A failure never reaches the program, and each is reported once.

    `point` is the debugger's own object for the breakpoint. The frame can be real or a shadow.
    """

    def __init__(self, say: Callable[[str], None], evaluator: Evaluator = evaluate) -> None:
        self._say = say
        self._evaluate = evaluator
        self._reported: weakref.WeakKeyDictionary[object, dict[str, object]] = weakref.WeakKeyDictionary()
        """By breakpoint, the titles of its expressions whose failure has been reported."""

    def test(
        self, point: object, source: str, frame: Frame, false_on: tuple[type, ...] = (), title: str = ""
    ) -> ConditionResult:
        """Evaluate a condition. `title` is what a report of its failure calls it.

        A condition that raises one of the errors in `false_on` is reported, but counts as false. So does, with no
        report, a condition that fails on a line which the program never gets to, and one that
        waits for the graph on a line that constructs a layer.
        """
        if is_meant_for_graph(source, frame):
            return ConditionResult.FALSE
        try:
            with as_on_the_line(frame, source):
                is_true = bool(self._evaluate(source, frame.f_globals, frame.f_locals))
            return ConditionResult.TRUE if is_true else ConditionResult.FALSE
        except _FAILURES as error:
            if constructing_lines.is_for_another_stop(_names_in(source), error, frame):
                return ConditionResult.FALSE
            title = title or f"condition `{source.strip()}`"
            counts_as_false = isinstance(error, false_on)
            if counts_as_false and title in self._reported.get(point, ()):
                return ConditionResult.FALSE  # without the cost of `is_reached`
            if not is_reached(frame):
                return ConditionResult.FALSE
            self._report(point, title, frame, error)
            return ConditionResult.FALSE if counts_as_false else ConditionResult.FAILED

    def message(self, point: object, source: str, frame: Frame) -> str:
        """Evaluate a log message. The result is empty if that fails."""
        if is_meant_for_graph(source, frame):
            return ""
        try:
            with as_on_the_line(frame, source):
                value = self._evaluate(source, frame.f_globals, frame.f_locals)
                return "" if value is None else str(value)
        except _FAILURES as error:
            if not constructing_lines.is_for_another_stop(_names_in(source), error, frame):
                self._report(point, "log message", frame, error)
            return ""

    def _report(self, point: object, title: str, frame: Frame, error: BaseException) -> None:
        reported = self._reported.setdefault(point, {})
        claim = object()  # of several threads that fail at once, only one gets its own back
        if reported.setdefault(title, claim) is claim:
            place = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            self._say(f"Breakpoint at {place}: The {title} {_what_went_wrong(error)}")


@contextlib.contextmanager
def as_on_the_line(frame: Frame, source: str) -> Iterator[None]:
    """Around a condition, a log message or a track, which sees what its line sees and leaves the program as it is."""
    on_the_line: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if isinstance(frame, GraphFrame):
        on_the_line = frame.as_on_the_line(_names_in(source))
    with isolating.isolated_for_breakpoint(frame, source), on_the_line:
        yield


def is_meant_for_graph(source: str, frame: Frame) -> bool:
    """Whether an expression reads a name such as `outputs`, while Python only constructs the line's layer."""
    return constructing_lines.is_meant_for_graph(_names_in(source), frame)


def is_reached(frame: Frame) -> bool:
    """Whether the program gets to a frame's line. In a graph an earlier op may fail, and finding out can be costly."""
    return not isinstance(frame, ShadowFrame) or frame.is_reached()


def _what_went_wrong(error: BaseException) -> str:
    """The end of a sentence that begins "The condition"."""
    cause = cause_of(error)
    if "truth value of an array with more than one element" in cause:
        return "gives several truth values, so it is neither true nor false. Use tf.reduce_any or tf.reduce_all."
    if type(error).__name__ == "OperatorNotAllowedInGraphError":
        return "needs the value of a symbolic tensor, which has none while its graph is being built."
    first_line = cause.partition("\n")[0]
    return "failed: " + error_text.without_op_tags(first_line)


def refusal_behind(error: BaseException) -> str | None:
    """Why a value is not available, if that is what led to an error.

    Keras and TensorFlow wrap and reword errors. So the reason is sought along the chain of causes, and then in the
    message, which may quote the `repr` of an `Unknown`.
    """
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, NotAvailable):
            return error_text.innermost(cause)
        cause = cause.__cause__ or cause.__context__
    quoted = re.search(r"<not available: ([^>]*)>", str(error))
    return quoted[1] if quoted else None


def cause_of(error: BaseException) -> str:
    """An error in the user's Python as text, with no traceback."""
    if isinstance(error, Refused):
        return str(error)
    if refusal := refusal_behind(error):
        return f"That is not available: {refusal}."
    parts = traceback.format_exception_only(error)
    text = next(part for part in parts if not part.startswith(" "))  # a SyntaxError begins with its source, indented
    return _MODULE_OF_CLASS.sub("", text.strip())


@contextlib.contextmanager
def console_input(frame: GraphFrame, source: str, say: Callable[[str], None]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Around all console input, watches and hovers in a graph frame, under any host.

    Yield the source with its assignments redirected to the graph, and the local names to run it with. The block runs
    it: `run_in_console` for PyCharm and pdb, and pydevd's own evaluator for debugpy.
    """
    with isolating.isolated(frame, source), console.prepared(frame, source, say) as (redirected, names):
        yield redirected, names


def run_in_console(frame: GraphFrame, source: str, say: Callable[[str], None], is_statement: bool) -> object:
    """Give an expression's value, or run statements as Python's prompt does. Assignments reach the graph."""
    with console_input(frame, source, say) as (redirected, names):
        code = _compiled_as_at_a_prompt(redirected) if is_statement else _compiled(source)
        # One namespace, because a lambda or comprehension sees only the global one.
        real_globals = frame.event.call.globals
        scope = {**real_globals, "globals": lambda: real_globals, **names}
        before = dict(scope)
        result = eval(code, scope)
        for name, value in scope.items():
            if value is not before.get(name, ABSENT):
                names[name] = value
        for deleted in before.keys() - scope.keys():
            names.pop(deleted, None)
    return result


def _compiled_as_at_a_prompt(source: str) -> CodeType:
    """Compile any number of statements so that the value of each expression among them is printed."""
    statements = ast.parse(source.strip(), "<console>").body
    return compile(ast.Interactive(statements), "<console>", "single")
