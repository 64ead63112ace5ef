"""Finds the source map of a graph."""

from __future__ import annotations

import tensorflow as tf

from tf_dap.source_map.events import SourceMap

# An attribute, not a weak table: a recorded object can hold the graph, and only a cycle is collected.
_ATTRIBUTE = "_tf_dap_source_map"


def has_source_map(graph: tf.Graph) -> bool:
    return hasattr(graph, _ATTRIBUTE)


def source_map_of(graph: tf.Graph) -> SourceMap:
    source_map: SourceMap | None = getattr(graph, _ATTRIBUTE, None)
    if source_map is None:
        source_map = SourceMap(getattr(graph, "name", "graph"))
        setattr(graph, _ATTRIBUTE, source_map)
    return source_map
