"""Adds the times of a profile's kernels, and the memory at the step's peak, up by source line, and by function."""

from __future__ import annotations

import bisect
import collections
import heapq
import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tf_dap.costs.attribution import Attribution, Attributor
from tf_dap.costs.memory_use import HeldTensor, MemoryUse
from tf_dap.graph.functions import Function
from tf_dap.source_map.events import Event, UserFunction
from tf_dap.tf_internals import optimized_names
from tf_dap.tf_internals.profiler import KernelRun, Profile

_WAITING = "waiting for input"
_MAX_ROWS = 30
_LEAST_SHARE_OF_PEAK = 0.005
_LARGE_SHARE_OF_PEAK = 0.05  # such a row is shown however little time it takes
_MAX_MAIN_OPS = 3
_MAX_LABELS_OF_FUSED_ROW = 3
_MAX_OPS_OF_XLA_KERNEL = 2


@dataclass
class ProfileRow:
    """The seconds that one line, or one other part of a program, takes in each step, and its bytes at the peak."""

    label: str
    forward: float = 0.0
    backward: float = 0.0
    seconds_by_op: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    memory: int = 0

    def add(self, seconds: float, is_backward: bool) -> None:
        if is_backward:
            self.backward += seconds
        else:
            self.forward += seconds

    @property
    def total(self) -> float:
        return self.forward + self.backward

    def main_ops(self) -> list[str]:
        return heapq.nlargest(_MAX_MAIN_OPS, self.seconds_by_op, key=lambda op: self.seconds_by_op[op])


@dataclass
class LineTime:
    """The seconds of one statement: of its own rows, and of the fused kernels that it has a part in."""

    event: Event
    own: ProfileRow
    fused: float = 0.0


class _Kernel(NamedTuple):
    """What all the runs of one kernel have in common."""

    node_names: tuple[str, ...]  # a kernel of XLA's stands for several nodes
    op: str  # for such a kernel, the ops of those nodes, joined by "+"


class ProfileTable:
    """The rows of one profile, slowest first."""

    def __init__(
        self, step_name: str, profile: Profile, called: Mapping[str, Function], steps: int, peak: MemoryUse | None
    ) -> None:
        """`called` has each graph function that was called during the profile, by its name."""
        self.step_name = step_name
        self._peak = peak
        self._rows: dict[Hashable, ProfileRow] = {}
        self.functions: dict[UserFunction, ProfileRow] = {}
        """For each of the user's functions, the kernels that lie wholly within that function and its callees."""
        self._lines: dict[Hashable, LineTime] = {}
        for function_name, seconds_by_kernel in _kernel_times_by_function(profile).items():
            self._add_graph_function(called[function_name], seconds_by_kernel, steps)
        if profile.waits:
            waited = sum(seconds for _, seconds in profile.waits)
            self._rows[_WAITING] = ProfileRow(_WAITING, forward=waited / steps)
        if peak:
            for tensor in peak.tensors:
                self._add_tensor(tensor)
        noticeable = [row for row in self._rows.values() if row.total or self.share_of_peak(row)]
        self.rows = sorted(noticeable, key=lambda row: -row.total)
        self.total = sum(row.total for row in self.rows)

    def share_of_peak(self, row: ProfileRow) -> float:
        """It is 0 if it would be rounded to that."""
        share = row.memory / self._peak.total if self._peak else 0.0
        return share if share > _LEAST_SHARE_OF_PEAK else 0.0

    def lines(self) -> list[LineTime]:
        """The statements that take time or memory. The rows of a line's several layers are added up."""
        return [line for line in self._lines.values() if line.fused or line.own.total or self.share_of_peak(line.own)]

    def text(self) -> str:
        rows = self._rows_to_show()
        width = max(len(row.label) for row in rows)
        lines = [f"{'':{width}}  forward ms  backward ms  share  of peak  main ops"]
        for row in rows:
            times = f"{row.forward * 1e3:10.3f}  {row.backward * 1e3:11.3f}  {row.total / self.total:5.0%}"
            share = self.share_of_peak(row)
            memory = f"~{share:.0%}" if share else ""
            ops = ", ".join(row.main_ops())
            lines.append(f"{row.label:{width}}  {times}  {memory:>7}  {ops}".rstrip())
        return "\n".join(lines)

    def _rows_to_show(self) -> list[ProfileRow]:
        """The slowest rows, those with much memory, and one row for the rest."""
        rows = []
        rest = []
        for index, row in enumerate(self.rows):
            if index < _MAX_ROWS or self.share_of_peak(row) >= _LARGE_SHARE_OF_PEAK:
                rows.append(row)
            else:
                rest.append(row)
        if not rest:
            return rows
        forward = sum(row.forward for row in rest)
        backward = sum(row.backward for row in rest)
        memory = sum(row.memory for row in rest)
        return [*rows, ProfileRow(f"{len(rest)} more rows", forward, backward, memory=memory)]

    def _add_tensor(self, tensor: HeldTensor) -> None:
        self._row_of(tensor.maker).memory += tensor.size
        for line in self._lines_of([tensor.maker]):
            line.own.memory += tensor.size
        for function in _functions_around_all([tensor.maker]):
            self._row_of_function(function).memory += tensor.size

    def _add_graph_function(self, function: Function, seconds_by_kernel: dict[_Kernel, float], steps: int) -> None:
        profiled_names = {name for kernel in seconds_by_kernel for name in kernel.node_names}
        attributor = Attributor(function, profiled_names)
        for kernel, seconds in seconds_by_kernel.items():
            attributions = []
            for name in kernel.node_names:
                attributions += attributor.attribute(name, kernel.op)
            self._add_kernel(kernel, attributions, seconds / steps)

    def _add_kernel(self, kernel: _Kernel, attributions: list[Attribution], seconds: float) -> None:
        is_backward = bool(attributions) and all(each.is_backward for each in attributions)
        row = self._row_for(kernel, attributions)
        row.add(seconds, is_backward)
        row.seconds_by_op[_short_op_name(kernel.op)] += seconds
        for function in _functions_around_all(attributions):
            self._row_of_function(function).add(seconds, is_backward)
        lines = self._lines_of(attributions)
        is_shared = len(lines) > 1 or not all(each.stack for each in attributions)
        for line in lines:
            if is_shared:
                line.fused += seconds
            else:
                line.own.add(seconds, is_backward)

    def _lines_of(self, attributions: list[Attribution]) -> list[LineTime]:
        events = (each.stack[0] for each in attributions if each.stack)
        by_place = {(event.call.function.path, event.statement.line): event for event in events}
        return [self._lines.setdefault(place, LineTime(event, ProfileRow(""))) for place, event in by_place.items()]

    def _row_for(self, kernel: _Kernel, attributions: list[Attribution]) -> ProfileRow:
        labels = list(dict.fromkeys(each.label for each in attributions))
        if len(labels) == 1:
            return self._row_of(attributions[0])
        label = _shared_label(kernel, labels)
        return self._rows.setdefault(label, ProfileRow(label))

    def _row_of(self, attribution: Attribution) -> ProfileRow:
        return self._rows.setdefault(attribution.key, ProfileRow(attribution.label))

    def _row_of_function(self, function: UserFunction) -> ProfileRow:
        return self.functions.setdefault(function, ProfileRow(function.code.co_name))


def _kernel_times_by_function(profile: Profile) -> dict[str, dict[_Kernel, float]]:
    """Each kernel's total seconds, under the name of the graph function whose call was running."""
    times: dict[str, dict[_Kernel, float]] = collections.defaultdict(lambda: collections.defaultdict(float))
    for run in profile.ops:
        if function_name := _function_running(run, profile):
            times[function_name][_Kernel(run.names, run.op)] += run.seconds
    return times


def _function_running(run: KernelRun, profile: Profile) -> str | None:
    """The function of the innermost call during which a kernel ran. A py_function can call a graph within a call."""
    calls_started = bisect.bisect_right(profile.calls, (run.start, math.inf, ""))
    for index in reversed(range(calls_started)):
        _, end, function_name = profile.calls[index]
        if run.start <= end:
            return function_name
    return None


def _functions_around_all(attributions: list[Attribution]) -> set[UserFunction]:
    """The user's functions that are on the stack of every node of a kernel."""
    if not attributions:
        return set()
    functions_by_node = [
        {line.call.function for line in each.stack if not line.call.is_model_line} for each in attributions
    ]
    return set.intersection(*functions_by_node)


def _shared_label(kernel: _Kernel, labels: list[str]) -> str:
    """The label for a kernel whose nodes have no label, or several."""
    if not labels:
        is_ours = any("tf_dap_" in name for name in kernel.node_names)
        return "tf-dap's checks" if is_ours else "added by the compiler"
    shown = labels[:_MAX_LABELS_OF_FUSED_ROW]
    if len(labels) > len(shown):
        shown.append(f"{len(labels) - len(shown)} more")
    return f"fused: {', '.join(shown)}"


def _short_op_name(kernel_op: str) -> str:
    """`_MklNativeFusedMatMul` becomes `FusedMatMul`, and XLA's `Mul+Sub+Exp` becomes `Mul+Sub+…`."""
    ops = optimized_names.plain_op_name(kernel_op).split("+")
    shown = ops[:_MAX_OPS_OF_XLA_KERNEL]
    if len(ops) > len(shown):
        shown.append("…")
    return "+".join(shown)
