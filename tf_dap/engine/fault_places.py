"""What a guard needs in order to stop at a fault: where the fault can still be repaired, and whether it can."""

from __future__ import annotations

from collections.abc import Callable

from tf_dap.engine.dry_runs import live_call_of
from tf_dap.engine.place import Place
from tf_dap.engine.plan import Line, Plan, PlanEntry
from tf_dap.engine.segment import Failed
from tf_dap.engine.xla_lists import Operand
from tf_dap.graph import ops
from tf_dap.graph.definition import Node
from tf_dap.source_map.events import Kind
from tf_dap.source_map.snapshots import Unknown


def start_of_line(op: Place) -> Place:
    """How far a stop for an op can go back on its line, so that a repair reaches all that the line computes."""
    plan = op.plan
    position = op.position
    while op.site and position > op.run.committed:
        entry = plan.entries[position - 1]
        if not _is_pending_part_of_line(entry, op):
            break
        position -= 1
    return op.moved_to(position).about(op.node)


def _is_pending_part_of_line(entry: PlanEntry, op: Place) -> bool:
    """Whether an entry belongs to an op's line, and has not really run. A layer that the line calls is part of it."""
    if isinstance(entry, Line):
        return entry.event.kind is Kind.PART_END and entry.event.caller is op.site
    return isinstance(entry, Node) and op.plan.sites.get(entry) is op.site and not op.run.has_really_run(entry)


def is_edited_after(place: Place) -> bool:
    """Whether the user has set a value at a later position, in this run or in one around it."""
    for each in place.with_parents():
        for edits in live_call_of(each).run_state.edits.values():
            if any(edit.position > each.position for edit in edits):
                return True
    return False


def take_repairs_at(place: Place, on_use: Callable[[], None]) -> None:
    """Until the next commit, an edit of what the place's op is computed from counts from this place."""
    live_call_of(place).take_repairs_at(place.position, place.node, on_use)


def abandon(place: Place, failed: Failed) -> None:
    """Before a stop for an error amid writes: mark what was read from those variables as no longer available."""
    live_call_of(place).abandon(failed.until)


def lose_written_variables(place: Place, reason: str) -> None:
    """Before a stop for an error that may have freed the variables which the run writes: never show what they hold."""
    call = live_call_of(place)
    for slot in call.plan.state.written_arguments:
        call.run_state.add_edit(slot, 0, Unknown(reason))


def inside(op: Place, body: Plan, reason: str) -> Place:
    """The start of a function of a call, branch or loop, for a stop that must not run anything to get there.

    The function has those arguments that are cached. The others, and all of a loop's, are not available for `reason`.
    """
    outer = live_call_of(op)
    arguments: list[Operand] = []
    for slot in op.node.inputs[ops.first_argument(op.node.op) :]:
        variable = outer.variable_behind(slot)
        if variable is not None and not outer.has_pending_write(variable, op.position):
            arguments.append(op.variables([variable])[variable])
            continue
        value = None if variable is not None or op.node.op in ops.WHILES else op.cached_value(slot)
        arguments.append(Unknown(reason) if value is None else value)
    return Place.at(outer.inner(body, arguments, is_real=False, via=op.node), 0)
