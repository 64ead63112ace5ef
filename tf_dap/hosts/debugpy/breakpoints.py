"""Tells the client which breakpoints can fire. pydevd calls them all verified."""

from __future__ import annotations

import functools
from types import CodeType, FrameType
from typing import Any

import pydevd
import pydevd_file_utils
from _pydevd_bundle.pydevd_breakpoints import LineBreakpoint
from _pydevd_bundle.pydevd_process_net_command_json import PyDevJsonCommandProcessor

from tf_dap.breakpoints.status import BreakpointStatus
from tf_dap.hosts.debugpy import replies
from tf_dap.hosts.host import Services
from tf_dap.source_map.breakpoints import Breakpoints, FaultFilters


def install(db: Any, services: Services) -> None:
    describe = PyDevJsonCommandProcessor._create_breakpoint_from_add_breakpoint_result

    def describe_with_status(processor: Any, py_db: Any, source: Any, number: int, result: Any) -> Any:
        described = describe(processor, py_db, source, number, result)
        if described["verified"]:
            path = pydevd_file_utils.canonical_normalized_path(processor.api.filename_to_server(source.path))
            described.update(_fields(services.status(path, described["line"])))
        return described

    PyDevJsonCommandProcessor._create_breakpoint_from_add_breakpoint_result = describe_with_status
    for method, position in (
        ("do_wait_suspend", 1),
        ("handle_breakpoint_condition", 2),
        ("handle_breakpoint_expression", 2),
    ):
        _notice_hits(db, method, position, services)
    changed = db.on_breakpoints_changed

    def changed_and_report(*args: Any, **kwargs: Any) -> None:
        changed(*args, **kwargs)
        services.on_breakpoints_changed()

    db.on_breakpoints_changed = changed_and_report
    pydevd.eval = lambda source, *namespaces: eval(_compiled(source), *namespaces)


@functools.lru_cache(maxsize=256)
def _compiled(condition: str) -> CodeType:
    """pydevd would compile it again in each pass, which is a tenth of a short loop's time."""
    return compile(condition.lstrip(" \t"), "<string>", "eval", dont_inherit=True)


def _notice_hits(db: Any, method: str, frame_position: int, services: Services) -> None:
    """A function that is traced can also run eagerly, where pydevd stops in it without us."""
    original = getattr(db, method)

    def noticed(*args: Any, **kwargs: Any) -> Any:
        if isinstance(frame := args[frame_position], FrameType):
            path = pydevd_file_utils.canonical_normalized_path(frame.f_code.co_filename)
            services.on_python_hit(path, frame.f_lineno)
        return original(*args, **kwargs)

    setattr(db, method, noticed)


def armed_in(db: Any, faults: FaultFilters) -> Breakpoints:
    points = {path: by_line.copy() for path, by_line in db.breakpoints.copy().items() if by_line}
    conditions = {
        (path, line): point.condition
        for path, by_line in points.items()
        for line, point in by_line.items()
        if type(point) is LineBreakpoint and point.condition and not point.hit_condition
    }
    lines = {path: frozenset(by_line) for path, by_line in points.items()}
    return Breakpoints(lines, frozenset(db.function_breakpoint_name_to_breakpoint), faults, conditions)


def report(db: Any, path: str, line: int, status: BreakpointStatus) -> None:
    if point := db.breakpoints.get(path, {}).get(line):
        body = {"reason": "changed", "breakpoint": {"id": point.breakpoint_id, **_fields(status)}}
        db.writer.add_command(replies.event("breakpoint", body))


def _fields(status: BreakpointStatus) -> dict[str, Any]:
    message = {"message": status.message} if status.message else {}
    return {"verified": status.can_fire, "line": status.line, **message}
