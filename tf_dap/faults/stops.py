"""Decides which faults the user hears of, and shows them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable

import tensorflow as tf

from tf_dap.debugger import Debugger, contained
from tf_dap.engine import variables
from tf_dap.engine.live_call import LiveCall
from tf_dap.engine.target import Activation, Target
from tf_dap.faults import messages, writes
from tf_dap.faults.fault import Fault
from tf_dap.faults.memory import Caller, FaultMemory


class FaultStops:
    """Decides, during one call of a graph, whether a fault is news, and shows it."""

    def __init__(self, debugger: Debugger, memory: FaultMemory, show: Callable[[Fault, Target], None]) -> None:
        self._debugger = debugger
        self.memory = memory
        self._show = show
        self._shown: dict[Hashable, int] = {}  # each with the count of edits before its stop
        self.edit_count = 0
        """How many values the user has set in this call."""
        memory.has_checked = True

    def contained(self) -> contextlib.AbstractContextManager[None]:
        return contained(self._debugger, "checking for faults, so some may be missed")

    def wants(self, fault: Fault) -> bool:
        """Whether to stop. A fault that is met again after its stop, with nothing edited, has been accepted."""
        filters, memory = self._debugger.breakpoints().faults, self.memory
        is_on = filters.nan if fault.origin else filters.op_errors
        is_excluded = fault.is_excluded(filters.nan_exclusions if fault.origin else filters.op_error_exclusions)
        was_shown = self._shown.get(fault.key()) == self.edit_count
        if fault.error:
            is_echo = "Iterator" in fault.node.op and is_echoed(memory, fault.error)
            return is_on and not (is_excluded or is_echo or was_shown)
        if not is_on:
            return False
        caller = _caller_of(fault.activation)
        if not (was_shown or is_excluded or memory.is_quiet(fault, caller)):
            return True
        if was_shown or is_excluded:
            memory.accept(caller, fault.key(), fault.label())
        memory.note_damage(fault)
        return False

    def show_as_it_was(self, fault: Fault) -> None:
        """Stop at a fault in a part of the graph that has already run, where nothing can be repaired."""
        target, node = fault.place()
        with fault.activation.standing_at(fault.node), target.activation.standing_at(node):
            self.show(fault, target)
        self.wants(fault)

    def show(self, fault: Fault, target: Target) -> None:
        self._shown[fault.key()] = self.edit_count
        if fault.error:
            self.memory.last_error = messages.kernels_words(fault.error).partition("\n")[0]
        self._show(fault, target)

    def warn(self, message: str) -> None:
        self._debugger.alert(message)


def is_echoed(memory: FaultMemory, error: tf.errors.OpError) -> bool:
    """An error in a tf.data function comes up again at the op that reads the dataset."""
    return bool(memory.last_error) and memory.last_error in error.message


def _caller_of(activation: Activation) -> Caller:
    while activation.parent:
        activation = activation.parent
    function = activation.plan.function
    if not isinstance(activation, LiveCall):  # a session's graph has its own variables
        return Caller(function.source_map.name, frozenset([function.source_map.serial]))
    handles = (activation.peek(slot) for slot in activation.plan.state.used_arguments)
    found = (variables.describe(handle) for handle in handles if handle is not None and variables.is_variable(handle))
    return Caller(function.source_map.name, frozenset(each for each in found if writes.can_be_nan(each.dtype)))
