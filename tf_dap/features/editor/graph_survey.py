"""Works out, from a graph and its source map, which line made each op and what each assignment gave.

A *block* here is a branch or a loop body. A block has a graph of its own, but counts as part of the graph around it.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_dap.source_map.events import Call, Event, Kind, SourceMap
from tf_dap.source_map.snapshots import Constant, Instance, Items, NotAvailable, Ref, RefFinder, Snapshot
from tf_dap.stops.restore import Restorer
from tf_dap.tf_internals import graphs, nesting
from tf_dap.tracing.source_maps import source_map_of
from tf_dap.values.text import heading

_BLOCKS_ATTRIBUTE = "_tf_dap_blocks"  # of a graph, which holds its `_Blocks` as it holds its source map
_COMPOSITE_FORMS: dict[type, str] = {tf.RaggedTensor: "ragged", tf.SparseTensor: "sparse"}
_INSIDE_A_LINE = (Kind.LINE, Kind.POSITION, Kind.BREAK)

TargetsOfLine = Callable[[Event], Sequence[str]]
"""Gives the names, such as `x` or `self.h`, that an event's statement assigns."""


@dataclass
class GraphSurvey:
    """What each line made and assigned in one graph, including the graph's blocks."""

    op_count: int = 0
    ops_by_call: collections.Counter[Call] = field(default_factory=collections.Counter)  # with the ops of its callees
    finished_calls: set[Call] = field(default_factory=set)
    """The calls that returned. AutoGraph also traces a loop's body alone, as a dry run of just part of a call."""
    ops_by_line: list[tuple[Event, list[tf.Operation]]] = field(default_factory=list)
    assignments: list[tuple[Event, str, str]] = field(default_factory=list)
    """A line, one of its targets, and the dtype and shape that the target got."""
    layer_outputs: list[tuple[Event, str]] = field(default_factory=list)
    """A line that constructs or wires a layer, and the dtype and shape that the layer gave."""
    last_lines: list[Event] = field(default_factory=list)
    """Of a block: the lines whose assignments can be seen only from the next line, which is outside the block."""


_Blocks = dict[int, list[GraphSurvey]]
"""The surveys of a graph's blocks, by the position of the graph's event during which each block was traced."""


class TensorTypes:
    """Gives the dtype and shape of the tensors in snapshots that were taken in one graph."""

    def __init__(self, graph: tf.Graph | None) -> None:
        self._graphs = {source_map_of(each).serial: each for each in nesting.graphs_around(graph)}

    def describe(self, snapshot: Snapshot) -> str | None:
        """A tensor's dtype and shape as text, such as `float32[?,10]`, or None for any other value."""
        kind = type(snapshot)
        if kind is Ref:
            return self._describe_graph_tensor(snapshot)
        if kind is Instance and snapshot.kind in _COMPOSITE_FORMS:
            return self._describe_composite(snapshot)
        if kind is Constant:
            return heading(*snapshot.heading)
        return None

    def _describe_graph_tensor(self, ref: Ref) -> str | None:
        stands_for_variable = ref.is_variable or ref.traced_with
        if stands_for_variable or ref.source_map not in self._graphs:
            return None
        return type_of(self._tensor(ref))

    def _describe_composite(self, snapshot: Instance) -> str | None:
        components = RefFinder().new_refs([snapshot])
        if not all(ref.source_map in self._graphs for ref in components):
            return None
        value = Restorer(self._tensor).restore(snapshot, "")
        if type(value) not in _COMPOSITE_FORMS:
            return None
        return f"{type_of(value)} {_COMPOSITE_FORMS[snapshot.kind]}"

    def _tensor(self, ref: Ref) -> tf.Tensor:
        if ref.source_map not in self._graphs:
            raise NotAvailable("it belongs to another graph")
        return self._graphs[ref.source_map].get_tensor_by_name(ref.name)


def type_of(tensor: Any) -> str:
    """The dtype and static shape, as text, of any kind of tensor, variable or TensorSpec."""
    shape = None if tensor.shape.rank is None else list(tensor.shape)
    return heading(tensor.dtype.name, shape)


def survey_graph(graph: tf.Graph, source_map: SourceMap, targets_of: TargetsOfLine) -> GraphSurvey | None:
    """Survey a graph that TensorFlow has just registered.

    A block is registered before the graph around it. So for a block the result is None, and the block's survey is left
    on the outer graph, to become part of that graph's survey.
    """
    blocks: _Blocks = getattr(graph, _BLOCKS_ATTRIBUTE, {})
    setattr(graph, _BLOCKS_ATTRIBUTE, {})
    survey = GraphSurvey()
    _add_ops(survey, graph, source_map.events, blocks)
    types = TensorTypes(graph)
    _add_assignments(survey, types, source_map.events, blocks, targets_of)
    _add_layer_outputs(survey, types, source_map.events)
    outer_graph = nesting.enclosing_graph(graph)
    if outer_graph is None:
        return survey
    _leave_on_outer_graph(survey, outer_graph)
    return None


def _leave_on_outer_graph(block: GraphSurvey, outer_graph: tf.Graph) -> None:
    blocks: _Blocks = getattr(outer_graph, _BLOCKS_ATTRIBUTE, {})
    latest_position = len(source_map_of(outer_graph).events) - 1
    blocks.setdefault(latest_position, []).append(block)
    setattr(outer_graph, _BLOCKS_ATTRIBUTE, blocks)


def _add_ops(survey: GraphSurvey, graph: tf.Graph, events: list[Event], blocks: _Blocks) -> None:
    """Credit each op to the line that made it and to the calls that were running, and take in the blocks' surveys."""
    ops = graph.get_operations()
    boundary_ops = graphs.boundary_ops(graph)
    survey.op_count = len(ops) - len(boundary_ops)
    for blocks_of_event in blocks.values():
        survey.op_count += sum(block.op_count for block in blocks_of_event)

    for position, event in enumerate(events):
        is_last = position == len(events) - 1
        ops_after = len(ops) if is_last else events[position + 1].ops_before
        new_ops = [op for op in ops[event.ops_before : ops_after] if op not in boundary_ops]
        line = event if event.kind in _INSIDE_A_LINE else event.caller
        _credit_line(survey, line, new_ops, blocks.get(position, []))
        if event.kind is Kind.RETURN:
            survey.finished_calls.add(event.call)


def _credit_line(survey: GraphSurvey, line: Event | None, ops: list[tf.Operation], blocks: list[GraphSurvey]) -> None:
    """Add the ops and blocks that one event made. `line` is None if none of the user's lines was running."""
    if not ops and not blocks:
        return
    if line and ops:
        survey.ops_by_line.append((line, ops))
    running_calls = {each.call for each in line.with_callers()} if line else set()
    op_count = len(ops) + sum(block.op_count for block in blocks)
    for call in running_calls:
        survey.ops_by_call[call] += op_count
    for block in blocks:
        for call, count in block.ops_by_call.items():
            if call not in running_calls:  # a running call has just been credited with the whole block
                survey.ops_by_call[call] += count
        survey.finished_calls |= block.finished_calls
        survey.ops_by_line += block.ops_by_line
        survey.assignments += block.assignments
        survey.layer_outputs += block.layer_outputs


def _add_assignments(
    survey: GraphSurvey, types: TensorTypes, events: list[Event], blocks: _Blocks, targets_of: TargetsOfLine
) -> None:
    """Find what each line assigned. A line's snapshots come before it runs, so the call's next line has the result."""
    awaiting_next_line: dict[Call, list[Event]] = {}
    for position, event in enumerate(events):
        if event.kind is Kind.RETURN:
            awaiting_next_line.pop(event.call, None)
        elif event.kind is Kind.LINE and not event.call.is_model_line:
            for line in awaiting_next_line.pop(event.call, []):
                if line.statement != event.statement:
                    _add_targets(survey, types, line, targets_of(line), next_line=event)
            awaiting_next_line[event.call] = [event]
        for block in blocks.get(position, []):
            for line in block.last_lines:
                awaiting_next_line.setdefault(line.call, []).append(line)
    for lines in awaiting_next_line.values():
        survey.last_lines += lines


def _add_layer_outputs(survey: GraphSurvey, types: TensorTypes, events: list[Event]) -> None:
    """A line that wires several layers, as `Dense(8)(Flatten()(x))` does, has the output of the last."""
    latest_outputs: dict[Call, Snapshot] = {}  # by the call of the line that constructs or wires the layer
    for event in events:
        if event.call.part and event.kind is Kind.LINE:
            latest_outputs[event.call] = event.locals.get("outputs")
        elif event.kind is Kind.PART_END and event.caller and event.caller.call.is_model_line:
            latest_outputs[event.caller.call] = event.locals.get("outputs")
        if event.kind is not Kind.LINE or event.call not in latest_outputs:
            continue
        outputs = latest_outputs.pop(event.call)
        tensors = outputs.flat() if type(outputs) is Items else [outputs]
        if text := ", ".join(filter(None, map(types.describe, tensors))):
            survey.layer_outputs.append((event, text))


def _add_targets(
    survey: GraphSurvey, types: TensorTypes, line: Event, targets: Sequence[str], next_line: Event
) -> None:
    for target in targets:
        if tensor_type := types.describe(_snapshot_of(target, next_line)):
            survey.assignments.append((line, target, tensor_type))


def _snapshot_of(target: str, event: Event) -> Snapshot:
    """What a target such as `x` or `self.h` held at an event, or None if that was not recorded."""
    name, _, attribute = target.partition(".")
    snapshot = event.locals.get(name, event.globals.get(name))
    if not attribute:
        return snapshot
    return snapshot.attributes.get(attribute) if type(snapshot) is Instance else None
