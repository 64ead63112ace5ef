"""Notes in the source map what each call of a Keras layer, loss or optimizer has taken and made."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from tf_dap.source_map.events import LayerCall, PartRole, SettingCall
from tf_dap.source_map.snapshots import Ref
from tf_dap.tf_internals import graphs, keras_settings, layer_calls
from tf_dap.tf_internals.keras_parts import Callee
from tf_dap.tracing.source_maps import ref_of, source_map_of


def note_call(layer: object, first_op: int, inputs: object, result: object) -> None:
    """A layer has returned. The first item in its result counts as its output, if that is a symbolic tensor."""
    output = _first_tensor(result)
    graph = graphs.graph_being_built()
    if graph is None or output is None:
        return
    op_numbers = range(first_op, graphs.op_count(graph))
    if op_numbers:
        call = LayerCall(str(graphs.name_of(layer)), op_numbers, output, _first_tensor(inputs), weakref.ref(layer))
        source_map_of(graph).layer_calls.append(call)


def note_setting(callee: Callee, part: object, arguments: Mapping[str, object], result: object) -> None:
    """A loss, an optimizer or all the metrics of a model have returned."""
    graph = graphs.graph_being_built()
    if graph is None:
        return
    tensors = {name: ref_of(value) for name, value in arguments.items() if isinstance(value, graphs.SymbolicTensor)}
    call = SettingCall(PartRole.OPTIMIZER, (), weakref.ref(part), graphs.op_count(graph), tensors)
    if callee is Callee.LOSS:
        is_masked = "y_pred" in tensors and layer_calls.mask_of(arguments["y_pred"]) is not None
        call = call._replace(
            role=PartRole.LOSS,
            names=keras_settings.builtin_names_of(part),
            takes_logits=bool(keras_settings.option_of(part, "from_logits")),
            reads_past_activation=keras_settings.reads_past_activation(part, arguments.get("y_pred")),
            skips_rows=is_masked or keras_settings.option_of(part, "ignore_class") is not None,
        )
    elif callee is Callee.ALL_METRICS:
        call = call._replace(role=PartRole.METRIC, names=tuple(result) if isinstance(result, dict) else ())
    elif callee is not Callee.OPTIMIZER:
        return
    source_map_of(graph).setting_calls.append(call)


def _first_tensor(nested: object) -> Ref | None:
    """The first item in nested lists, tuples and dicts, if that is a symbolic tensor."""
    while isinstance(nested, list | tuple | dict):
        items = [nested[key] for key in sorted(nested, key=str)] if isinstance(nested, dict) else nested
        nested = next(iter(items), None)
    return ref_of(nested) if isinstance(nested, graphs.SymbolicTensor) else None
