"""Notes in the source map which ops each call of a Keras layer has made."""

from __future__ import annotations

from tf_dap.source_map.events import LayerCall
from tf_dap.tf_internals import graphs
from tf_dap.tracing.source_maps import ref_of, source_map_of


def note_call(layer: object, first_op: int, result: object) -> None:
    """A layer has returned. The first item in its result counts as its output, if that is a symbolic tensor."""
    output = _first_item(result)
    graph = graphs.graph_being_built()
    if graph is None or not isinstance(output, graphs.SymbolicTensor):
        return
    op_numbers = range(first_op, graphs.op_count(graph))
    if op_numbers:
        call = LayerCall(str(graphs.name_of(layer)), op_numbers, ref_of(output))
        source_map_of(graph).layer_calls.append(call)


def _first_item(nested: object) -> object:
    """The first item in nested lists, tuples and dicts. None if the way there leads to an empty container."""
    while isinstance(nested, list | tuple | dict):
        items = nested.values() if isinstance(nested, dict) else nested
        nested = next(iter(items), None)
    return nested
