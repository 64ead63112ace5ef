"""Decides which faults the user hears of, and shows them."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Hashable
from types import TracebackType

import tensorflow as tf

from tf_dap.debugger import Debugger, contained
from tf_dap.engine.target import Target
from tf_dap.faults import fault as faults
from tf_dap.faults.fault import Fault
from tf_dap.faults.origins import Cause
from tf_dap.graph.functions import Library
from tf_dap.record.source_maps import source_map_of
from tf_dap.source_map.events import Event
from tf_dap.tf_internals import sessions


class FaultMemory:
    """What has been continued past in this process."""

    def __init__(self) -> None:
        self.quiet: set[Hashable] = set()
        self.last_error = ""
        self.has_checked = False


class FaultStops:
    """Decides, during one call of a graph, whether a fault is news, and shows it."""

    def __init__(self, debugger: Debugger, memory: FaultMemory, show: Callable[[Fault, Target], None]) -> None:
        self._debugger = debugger
        self._memory = memory
        self._show = show
        self.variables_are_damaged = Cause.VARIABLE in memory.quiet
        memory.has_checked = True

    def contained(self) -> contextlib.AbstractContextManager[None]:
        return contained(self._debugger, "checking for faults, so some may be missed")

    def wants(self, fault: Fault) -> bool:
        filters = self._debugger.breakpoints().faults
        if fault.error:
            # An error in a tf.data function comes up again at the op that reads the dataset.
            is_echo = (
                "Iterator" in fault.node.op and self._memory.last_error and self._memory.last_error in str(fault.error)
            )
            return filters.op_errors and not (is_echo or fault.is_excluded(filters.op_error_exclusions))
        if fault.key() in self._memory.quiet or fault.is_excluded(filters.nan_exclusions):
            self._memory.quiet.add(Cause.VARIABLE)
            return False
        return filters.nan

    def show_as_it_was(self, fault: Fault) -> None:
        """Stop at a fault in a part of the graph that has already run."""
        target, node = fault.place()
        with fault.activation.standing_at(fault.node), target.activation.standing_at(node):
            self.show(fault, target)

    def show(self, fault: Fault, target: Target) -> None:
        if fault.error:
            self._memory.last_error = str(fault.error).rpartition("}} ")[2].partition("\n")[0]
        else:
            self._memory.quiet.update([fault.key(), Cause.VARIABLE])
        self._show(fault, target)

    def warn(self, message: str) -> None:
        self._debugger.say_once(message)


def hint_at_uncaught_op_errors(debugger: Debugger, library: Library) -> None:
    """After the traceback of an op error, print the op's line and how to stop there."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        previous(kind, error, traceback)
        if isinstance(error, tf.errors.OpError) and not debugger.breakpoints().faults.op_errors:
            with contextlib.suppress(Exception):
                if line := _line_of(error, library):
                    function = line.call.function
                    place = f"{function.code.co_filename}, line {line.statement.line}, in {function.code.co_name}"
                    print(f"tf-dap: The op that failed comes from {place}.", file=sys.stderr)
                if line or faults.failed_node_names(error.message):
                    print(f"tf-dap: {_HINT}", file=sys.stderr, flush=True)

    sys.excepthook = hook


_HINT = (
    'To stop there with live values, turn on the exception filter "TensorFlow: op errors" (tf_op_error), '
    "or pass --op-errors to tf-dap run."
)


def _line_of(error: tf.errors.OpError, library: Library) -> Event | None:
    if error.op is not None:
        return source_map_of(error.op.graph).site_of(sessions.position(error.op))
    names = faults.failed_node_names(error.message)
    callers = [function for function in library if function.name in error.message]
    functions = {inner for caller in callers for inner in caller.descendants()} or {f for f in library if f.has_run}
    lines = {}
    for function in functions:
        for position, name in function.trace.nodes:
            if any(full == name or full.endswith(f"/{name}") for full in names):
                gradient = function.source_map.gradient_at(position)
                source_map, position = (
                    (gradient.source_map, gradient.position) if gradient else (function.source_map, position)
                )
                if site := source_map.site_of(position):
                    lines[site.call.function, site.statement] = site
    return next(iter(lines.values())) if len(lines) == 1 else None
