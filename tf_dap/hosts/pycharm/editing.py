"""Sends Evaluate, the console and Set Value in a graph frame through the rules for setting values."""

from __future__ import annotations

import ast
import codeop
import contextlib
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from _pydevd_bundle import pydevd_comm, pydevd_console_integration, pydevd_vars, pydevd_xml

from tf_dap.frames import console
from tf_dap.frames.graph_frame import GraphFrame
from tf_dap.hosts.host import Host
from tf_dap.hosts.pycharm.hooks import around
from tf_dap.source_map.snapshots import Refused

_CONDITION_EVALUATORS = ("_pydevd_bundle.pydevd_frame", "_pydevd_bundle.pydevd_cython")


def install(host: Host) -> None:
    def evaluate(original: Callable[..., Any], thread_id: str, frame_id: str, text: str, is_exec: bool) -> Any:
        frame, source = pydevd_vars.find_frame(thread_id, frame_id), as_python(text)
        if not isinstance(frame, GraphFrame):
            return original(thread_id, frame_id, source, is_exec)
        try:
            return _run(host, frame, source, is_exec)
        except Exception as error:
            return pydevd_xml.ExceptionOnEvaluate(error)

    def run_in_console(original: Callable[..., Any], thread_id: str, frame_id: str, text: str, db: Any) -> Any:
        """Gives whether more lines are needed, and whether it failed. IPython would write its names into the frame."""
        frame, source = pydevd_vars.find_frame(thread_id, frame_id), as_python(text)
        if not isinstance(frame, GraphFrame):
            return original(thread_id, frame_id, text, db)
        with contextlib.suppress(SyntaxError, ValueError, OverflowError):
            if codeop.compile_command(source) is None:
                return True, False
        try:
            _run(host, frame, source, is_exec=True)
        except Exception as error:
            print(_cause(error), file=sys.stderr)
            return False, True
        return False, False

    def set_value(original: Callable[..., None], request: Any, db: Any) -> None:
        """pydevd would swallow a refusal and report success."""
        frame, target = pydevd_vars.find_frame(request.thread_id, request.frame_id), as_python(request.attr)
        if not isinstance(frame, GraphFrame):
            original(request, db)
            return
        try:
            _run(host, frame, f"{target} = ({as_python(request.expression)}\n)", is_exec=True)
            shown = pydevd_xml.var_to_xml(_run(host, frame, target, is_exec=False), "")
            reply = db.cmd_factory.make_variable_changed_message(request.sequence, f"<xml>{shown}</xml>")
        except Exception as error:
            reply = db.cmd_factory.make_error_message(request.sequence, _cause(error))
        db.writer.add_command(reply)

    for owner, name, wrapper in (
        (pydevd_vars, "evaluate_expression", evaluate),
        (pydevd_console_integration, "console_exec", run_in_console),
        (pydevd_comm.InternalChangeVariable, "do_it", set_value),
    ):
        around(owner, name, wrapper)
        around(owner, name, host.evaluate)
    for module in filter(None, map(sys.modules.get, _CONDITION_EVALUATORS)):
        around(module, "eval_expression", host.evaluate)


def as_python(text: str) -> str:
    """PyCharm joins a row's name to its parent's with a dot, as in `x.[0:1000].[3]`. Valid Python stays as it is."""
    source = text.replace("@LINE@", "\n")
    try:
        ast.parse(source.strip())
    except (SyntaxError, ValueError):
        return re.sub(r"(?:\.\[\d+:\d+\])*\.(\[\d+(?::\d+)?\])", r"\1", source)
    return source


def _run(host: Host, frame: GraphFrame, source: str, is_exec: bool) -> Any:
    with console.prepared(frame, source, host.say) as (redirected, names):
        visible = {**frame.event.call.globals, **names}  # a lambda or comprehension sees only these
        if not is_exec:
            return eval(source.strip(), visible, names)
        statements = ast.parse(redirected.strip(), "<console>").body
        return exec(compile(ast.Interactive(statements), "<console>", "single"), visible, names)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, Refused) else "".join(traceback.format_exception_only(error)).strip()
