"""Puts tracks on their lines, and sends the client their measurements.

A client can set a track before the program starts, and the program must be the first to import NumPy and TensorFlow.
So the modules that need those are imported where they are used.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tf_dap.debugger import contained
from tf_dap.features.viewer.protocol import NO_TENSORFLOW, Arguments, ViewerError
from tf_dap.features.viewer.tracked_statement import TrackedStatement, statement_to_track
from tf_dap.features.viewer.tracks import Owner, Track
from tf_dap.hosts.dap_client import DapClient, LineHook, RequestError
from tf_dap.hosts.expressions import as_on_the_line, is_meant_for_graph
from tf_dap.hosts.frames import Frame
from tf_dap.hosts.host import Host
from tf_dap.source_map.breakpoints import TracedLines
from tf_dap.source_map.events import Event
from tf_dap.util.json_types import Json

if TYPE_CHECKING:
    import tensorflow as tf


def answer(handler: Callable[[Arguments], Json], fields: Json) -> Json:
    """The body of the reply to one of the viewer's requests."""
    try:
        return handler(Arguments(fields))
    except ViewerError as error:
        raise RequestError(str(error)) from None


class _PlacedTrack:
    """The `GraphTrack` of a track on its line. It sends the client what a frame or a graph has measured."""

    def __init__(self, track: Track, path: str, statement: TrackedStatement, host: Host, client: DapClient) -> None:
        self.expression = track.expression
        self.path = path
        self.statement = statement
        self._track = track
        self._host = host
        self._client = client

    def measure_in(self, frame: Frame) -> None:
        """Measure a pass that has reached Python. Constructing the line's layer is no pass."""
        if is_meant_for_graph(self.expression, frame):
            return
        owner = self._owner_of(frame)
        with as_on_the_line(frame, self.expression):
            body = self._track.measure(frame, owner, self._describe)
        self._send(body)

    def begins_at(self, event: Event, lines: TracedLines) -> bool:
        return self.statement.begins_at(event, lines)

    def summary_function(self, dtype: tf.DType) -> object:
        from tf_dap.features.viewer import summary

        return summary.function_for(dtype)

    def report(self, stack: Sequence[Event], measurement: Sequence[tf.Tensor]) -> None:
        from tf_dap.features.viewer import owners, summary

        with contained(self._host, "sending a track's step"):
            body = self._track.next_step(owners.owner_at(stack), lambda: summary.describe(measurement))
            self._send(body)

    def _owner_of(self, frame: Frame) -> Owner:
        if not self._host.services:  # without TensorFlow there are no layers
            return Owner()
        from tf_dap.features.viewer import owners

        return owners.owner_of(frame)

    def _describe(self, value: object) -> Json:
        if "numpy" not in sys.modules:
            raise ViewerError(NO_TENSORFLOW)
        from tf_dap.features.viewer import capture, host_summary

        services = self._host.services
        view_of = services.view_of if services else lambda _: None
        return host_summary.describe(capture.cells_of(value, view_of))

    def _send(self, body: Json | None) -> None:
        if body:
            self._client.send_event("tensorTracked", body)


class _TrackKey(NamedTuple):
    expression: str
    id: str  # the client's choice


class Tracking:
    """The program's tracks. Only the thread that reads the client's requests changes them."""

    def __init__(self, host: Host, client: DapClient) -> None:
        self._host = host
        self._client = client
        self._tracks: dict[_TrackKey, _PlacedTrack] = {}

    def install(self) -> None:
        self._client.answer("tensorTrack", functools.partial(answer, self._track))
        self._client.overhear("disconnect", lambda: self._set_tracks({}))
        if self._client.is_attached():  # under `tf_dap.enable()`, the client could not set its tracks until now
            self._client.send_event("tensorTrackable", {})

    def end(self, expression: str) -> None:
        """End all tracks of an expression."""
        self._set_tracks({key: track for key, track in self._tracks.items() if key.expression != expression})

    def _track(self, arguments: Arguments) -> Json:
        """Answer `tensorTrack`, which sets or moves a track, or ends it if the request names no place."""
        key = _TrackKey(arguments.text("expression"), arguments.text("id", ""))
        if "path" not in arguments and "line" not in arguments:
            self._set_tracks({other: track for other, track in self._tracks.items() if other != key})
            return {}
        path = self._client.local_path(arguments.text("path"))
        statement = statement_to_track(path, arguments.integer("line", least=1), arguments.flag("after"))
        if not self._host.can_stop_in(path):
            raise ViewerError(f'{path} is not debugged. For a library, set "justMyCode" to false.')
        track = Track(key.expression, key.id)
        placed = _PlacedTrack(track, self._host.canonical(path), statement, self._host, self._client)
        self._set_tracks({**self._tracks, key: placed})
        return {"line": statement.line}

    def _set_tracks(self, tracks: dict[_TrackKey, _PlacedTrack]) -> None:
        if tracks == self._tracks:
            return
        self._tracks = tracks
        by_place: dict[tuple[str, int], list[_PlacedTrack]] = {}
        for track in tracks.values():
            for line in track.statement.lines:
                by_place.setdefault((track.path, line), []).append(track)
        self._client.watch_lines({(path, line): _hook(found, line) for (path, line), found in by_place.items()})


def _hook(tracks: Sequence[_PlacedTrack], line: int) -> LineHook:
    """The hook for a line of these tracks' statements. A graph measures a track at its statement's first line."""

    def visit(frame: Frame) -> None:
        for track in tracks:
            if track.statement.begins(frame, line):
                track.measure_in(frame)

    return LineHook(visit, [track for track in tracks if track.statement.line == line])
