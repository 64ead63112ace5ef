"""Connects the tensor viewer's requests to pydevd's frames, breakpoints and threads."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable

from _pydevd_bundle import pydevd_vars
from _pydevd_bundle.pydevd_api import PyDevdAPI
from _pydevd_bundle.pydevd_xml import ExceptionOnEvaluate

from tf_dap import patches
from tf_dap.hosts.debugpy import replies, standby
from tf_dap.hosts.debugpy.line_watches import LineWatches
from tf_dap.hosts.debugpy.requests import Refusal, Requests
from tf_dap.hosts.expressions import as_on_the_line
from tf_dap.hosts.frames import Frame
from tf_dap.hosts.host import Host, Services
from tf_dap.hosts.pydevd.objects import PyDB
from tf_dap.viewer import capture, tracks
from tf_dap.viewer.history import History
from tf_dap.viewer.protocol import Arguments, Json, ViewerError
from tf_dap.viewer.service import Service


def install(db: PyDB, requests: Requests, host: Host, services: Services) -> None:
    viewer = _Viewer(db, host, services)
    requests.answer_in_frame("tensorOpen", lambda frame, fields: _answer(functools.partial(viewer.open, frame), fields))
    for command, handler in {
        "tensorClose": viewer.close,
        "tensorSelect": viewer.service.select,
        "tensorRead": viewer.service.read,
        "tensorFind": viewer.service.find,
        "tensorExport": viewer.export,
        "tensorTrack": viewer.track,
    }.items():
        requests.answer(command, functools.partial(_answer, handler))
    requests.answer("disconnect", lambda _: viewer.stop_tracking())


def _answer(handler: Callable[[Arguments], Json], fields: Json) -> Json:
    try:
        return handler(Arguments(fields))
    except ViewerError as error:
        raise Refusal(str(error)) from None


class _Viewer:
    """Answers the viewer's requests that need a frame, a breakpoint or a thread."""

    def __init__(self, db: PyDB, host: Host, services: Services) -> None:
        self._db = db
        self._host = host
        self._cells_of = functools.partial(capture.cells_of, view_of=services.view_of)
        self._history = History()
        self._watches = LineWatches(db)
        self._tracks: dict[str, tracks.Track] = {}
        self.service = Service(self._history)
        patches.wrap(db, "do_wait_suspend", self._wait)

    def _wait(self, wait: Callable[..., None], *args: object, **kwargs: object) -> None:
        try:
            wait(*args, **kwargs)
        finally:
            self._history.on_resume()

    def open(self, frame: Frame, arguments: Arguments) -> Json:
        expression = arguments.text("expression")
        value = pydevd_vars.evaluate_expression(self._db, frame, expression, False)
        if isinstance(value, ExceptionOnEvaluate):
            raise ViewerError(tracks.explain(value.result))
        cells = self._host.evaluate(self._cells_of, value)
        return {"history": self._history.add(expression, cells, frame.f_code.co_filename, frame.f_lineno)}

    def close(self, arguments: Arguments) -> Json:
        self._history.forget(arguments.text("expression"))
        self._set_track(arguments.text("expression"), None)
        return {}

    def track(self, arguments: Arguments) -> Json:
        expression = arguments.text("expression")
        if "path" not in arguments and "line" not in arguments:
            self._set_track(expression, None)
            return {}
        path = PyDevdAPI().filename_to_server(arguments.text("path"))
        line = tracks.line_to_watch(path, arguments.integer("line", least=1), arguments.flag("after"))
        if not self._host.can_stop_in(path):
            raise ViewerError(f'{path} is not debugged. For a library, set "justMyCode" to false.')
        self._set_track(expression, tracks.Track(expression, self._host.canonical(path), line))
        return {"line": line}

    def stop_tracking(self) -> None:
        """Drop every track, so that a program which its client has left goes on with nothing armed."""
        for expression in list(self._tracks):
            self._set_track(expression, None)

    def _set_track(self, expression: str, track: tracks.Track | None) -> None:
        self._tracks.pop(expression, None)
        if track:
            self._tracks[expression] = track
        at_place: dict[tuple[str, int], list[tracks.Track]] = {}
        for each in self._tracks.values():
            at_place.setdefault((each.path, each.line), []).append(each)
        self._watches.replace({place: functools.partial(self._measure, found) for place, found in at_place.items()})

    def _measure(self, found: list[tracks.Track], frame: Frame) -> None:
        for track in found:
            with as_on_the_line(frame, track.expression):
                body = track.measure(frame, self._cells_of)
            if body:
                self._db.writer.add_command(replies.event("tensorTracked", body))

    def export(self, arguments: Arguments) -> Json:
        """Start an export on a thread, because debugpy's adapter takes no other request while one is unanswered."""
        write, body = self.service.prepare_export(arguments), {"path": arguments.text("path")}

        def run() -> None:
            try:
                write()
            except Exception as error:
                body["error"] = tracks.explain(error)
            self._db.writer.add_command(replies.event("tensorExported", body))

        thread = standby.hidden_thread(run)
        thread.start()
        atexit.register(thread.join)
        return {}
