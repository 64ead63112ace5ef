"""Calls a function whenever a line is reached, with or without a breakpoint of the user's there.

pydevd holds one breakpoint for a line, so a probe takes its place and passes everything else on to it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from _pydevd_bundle.pydevd_api import PyDevdAPI
from _pydevd_bundle.pydevd_breakpoints import LineBreakpoint

Visit = Callable[[Any], None]

_NO_ID = -1


class _Probe:
    has_condition = True  # so that pydevd asks `handle_hit_condition`, before it looks at `condition`

    def __init__(self, visit: Visit, line: int, users: Any) -> None:
        self._visit = visit
        self.users = users
        self._point = users or LineBreakpoint(_NO_ID, line, "False", "None", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._point, name)

    def handle_hit_condition(self, frame: Any) -> bool:
        self._visit(frame)
        return not self._point.has_condition or bool(self._point.handle_hit_condition(frame))


class Probes:
    """Only pydevd's reader thread changes them, as it does the breakpoints."""

    def __init__(self, db: Any) -> None:
        self._db = db
        self._visits: Mapping[tuple[str, int], Visit] = {}
        consolidate, remove_all = db.consolidate_breakpoints, PyDevdAPI.remove_all_breakpoints

        def consolidate_and_probe(*args: Any) -> None:
            consolidate(*args)
            self._restore()

        def remove_all_but_probes(*args: Any) -> None:
            remove_all(*args)
            self._restore()

        db.consolidate_breakpoints = consolidate_and_probe
        PyDevdAPI.remove_all_breakpoints = remove_all_but_probes

    def replace(self, visits: Mapping[tuple[str, int], Visit]) -> None:
        """Each key is a canonical path and a line."""
        paths = {path for path, _ in (*self._visits, *visits)}
        self._visits = visits
        self._place(paths)

    def _restore(self) -> None:
        if self._visits:
            self._place({path for path, _ in self._visits})

    def _place(self, paths: set[str]) -> None:
        for path in paths:
            armed = self._db.breakpoints.get(path, {}).items()
            users = {line: point.users if isinstance(point, _Probe) else point for line, point in armed}
            points = {line: point for line, point in users.items() if point}
            for (probed_path, line), visit in self._visits.items():
                if probed_path == path:
                    points[line] = _Probe(visit, line, points.get(line))
            self._db.breakpoints[path] = points
        self._db.on_breakpoints_changed()
