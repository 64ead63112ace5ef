"""Finds the tape of a graph."""

from __future__ import annotations

from typing import Any

from tf_dap.source_map.events import SourceMap

# An attribute, not a weak table: a recorded object can hold the graph, and only a cycle is collected.
_ATTRIBUTE = "_tf_dap_tape"


def has_source_map(graph: Any) -> bool:
    return hasattr(graph, _ATTRIBUTE)


def source_map_of(graph: Any) -> SourceMap:
    source_map: SourceMap | None = getattr(graph, _ATTRIBUTE, None)
    if source_map is None:
        source_map = SourceMap(getattr(graph, "name", "graph"))
        setattr(graph, _ATTRIBUTE, source_map)
    return source_map
