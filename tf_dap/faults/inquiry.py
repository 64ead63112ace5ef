"""The closer look that follows a failed check or an error: what caused it, and where to stop."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_dap.faults import fault as faults
from tf_dap.faults import norms
from tf_dap.faults.fault import Fault, Reporter
from tf_dap.faults.origins import Origins
from tf_dap.faults.phases import is_held_back, sinks_of
from tf_dap.faults.replay import Replay
from tf_dap.source_map.breakpoints import FaultFilters
from tf_dap.source_map.snapshots import NotAvailable
from tf_dap.tf_internals import Tensors
from tf_dap.walk import ops
from tf_dap.walk.definition import Node
from tf_dap.walk.functions import Function
from tf_dap.walk.pilot import Pilot
from tf_dap.walk.scope import Scope
from tf_dap.walk.single_ops import run_node
from tf_dap.walk.stretch import compile_nodes


class Inquiry:
    """For one call of a graph."""

    def __init__(self, root: Function, pilot: Pilot, filters: FaultFilters, reporter: Reporter) -> None:
        self._root = root
        self._pilot = pilot
        self._filters = filters
        self._reporter = reporter
        self._origins: Origins | None = None
        self._examined: dict[Scope, set[Node]] = {}
        self._explained: object = None  # the error that is on its way out

    def on_return(self, scope: Scope) -> None:
        """Whoever gets its results must be able to learn where they went bad."""
        if scope in self._examined:
            with self._reporter.contained():
                self._examine(scope, []).forget(scope)
            del self._examined[scope]

    def on_error(self, error: Any, scope: Scope, nodes: list[Node], pending: list[Node]) -> None:
        """Effects in the phase may or may not have happened, so none of them runs again."""
        if isinstance(error, tf.errors.OutOfRangeError) and not any(map(_is_lookup, nodes)):
            return
        names, is_effect = faults.failed_node_names(error.message), scope.plan.function.is_effect
        for node in nodes:
            if is_effect(node):
                if faults.is_named(node, names):
                    break
                continue
            try:
                follows_write = any(map(is_effect, scope.plan.definition.predecessors(node)))
                if not (follows_write or scope.overwritten.isdisjoint(node.inputs)):
                    raise NotAvailable
                _run(node, scope)
            except NotAvailable:
                if faults.is_named(node, names):
                    break
            except tf.errors.OpError as again:
                if type(again) is type(error):
                    break
        else:
            if self._filters.op_errors and not isinstance(error, tf.errors.OutOfRangeError):
                self._reporter.warn(f"Could not find the op behind this {type(error).__name__}: {error.message}")
            return
        self._catch_up(scope, pending, node)
        if node.bodies and not is_effect(node) and self._filters.op_errors:
            replay = Replay(self._root, self._pilot)
            with contextlib.suppress(tf.errors.OpError, NotAvailable):
                replay.node(node, scope)
            scope, node = replay.failed_at or (scope, node)
        self.explain(error, scope, node)

    def explain(self, error: Any, scope: Scope, node: Node) -> None:
        is_end_of_data = isinstance(error, tf.errors.OutOfRangeError) and not _is_lookup(node)
        if self._filters.op_errors and error is not self._explained and not is_end_of_data:
            self._explained = error
            if self._reporter.wants(fault := faults.of_error(error, scope, node)):
                self._stop_at(fault)

    def on_suspicion(self, scope: Scope, done: list[Node], pending: list[Node]) -> bool:
        """True if it has stopped, and has then run the pending nodes."""
        plan, fault = scope.plan, None
        with self._reporter.contained():
            origins = self._examine(scope, done)
            following = [step for step in plan.steps[scope.position :] if isinstance(step, Node) and step in plan.live]
            sinks = [slot for node in following if not node.bodies for slot in sinks_of(plan, node)]
            sinks += [] if scope.parent else map(plan.definition.through_identities, plan.definition.results)
            found = faults.of_bad_values(origins, scope, sinks, norms.divided_by(plan.function))
            fault = next(filter(self._reporter.wants, found), None)
        if not fault:
            return False
        before = next((inner.via for inner in fault.scope.chain() if inner.parent is scope), None)
        before = fault.node if fault.scope is scope else before
        if before:
            self._catch_up(scope, pending, before)
        edits = dict(scope.edits)
        with self._reporter.contained():
            self._stop_at(fault)
        if before and scope.edits != edits:  # what followed from the old value is computed again
            for node in sorted(done, key=plan.index.__getitem__):
                if plan.index[node] >= plan.index[before] and not node.stateful:
                    with contextlib.suppress(NotAvailable):
                        _run(node, scope)
        _run_together(pending, scope)
        return True

    def _catch_up(self, scope: Scope, pending: list[Node], fault: Node) -> None:
        """Run what was held back but comes before the fault in the source, as a plain run would have."""
        index = scope.plan.index
        for node in sorted((node for node in pending if index[node] < index[fault]), key=index.__getitem__):
            if ops.is_collective(node.op):
                return
            try:
                _run(node, scope)
            except (NotAvailable, tf.errors.OpError):
                return
            pending.remove(node)

    def _examine(self, scope: Scope, done: Iterable[Node]) -> Origins:
        if self._origins is None:
            self._origins = Origins(self._look_inside, self._reporter.variables_are_damaged)
        if scope.parent:
            self._examine(scope.parent, [])
        plan, examined = scope.plan, self._examined.setdefault(scope, set())
        passed = (step for step in plan.steps[: scope.position] if isinstance(step, Node) and step in plan.live)
        nodes = sorted({*passed, *done} - examined, key=plan.index.__getitem__)
        examined.update(nodes)
        try:
            scope.recover(nodes)
        except NotAvailable as reason:
            self._reporter.warn(
                f"Could not trace a non-finite value in {plan.function.trace.source_map.name}: {reason}."
            )
        self._origins.examine(scope, nodes)
        return self._origins

    def _look_inside(self, node: Node, scope: Scope) -> Tensors | None:
        origins = self._origins
        if not (origins and scope.can_repeat(node)):
            return None

        def examine(inner: Scope, nodes: list[Node]) -> None:
            origins.examine(inner, nodes)

        with contextlib.suppress(NotAvailable, tf.errors.OpError):
            return Replay(self._root, self._pilot, examine, origins.forget).node(node, scope)
        return None

    def _stop_at(self, fault: Fault) -> None:
        if fault.gradient:
            fault.shown_in = self._forward_scope(fault.scope, fault.gradient.source_map.serial)
        self._reporter.stop_at(fault)

    def _forward_scope(self, backward: Scope, source_map: int) -> Scope | None:
        """The running graph that has that tape, or else a replay of the call or loop pass that had it."""
        loops = [scope for scope in backward.chain() if scope.via and scope.via.op.endswith("While")]
        for scope in backward.chain():
            if scope.plan.function.trace.source_map.serial == source_map:
                return scope
            if not (scope.parent and scope.via) or len(loops) > 1:
                continue
            parent = scope.parent
            for node in dict.fromkeys(parent.plan.definition.predecessors(scope.via)):
                family = (m for name in node.bodies for m in parent.plan.function.library[name].family)
                if any(m.trace.source_map.serial == source_map for m in family) and parent.can_repeat(node):
                    passes: collections.deque[Scope] = collections.deque(maxlen=loops[0].iteration + 1 if loops else 1)

                    def keep(inner: Scope, passes: collections.deque[Scope] = passes) -> None:
                        passes.extend([inner] * (inner.plan.function.trace.source_map.serial == source_map))

                    with contextlib.suppress(NotAvailable, tf.errors.OpError):
                        Replay(self._root, self._pilot, finished=keep).node(node, parent)
                        return passes[0] if len(passes) == passes.maxlen else None
        return None


def _is_lookup(node: Node) -> bool:
    """An OutOfRangeError from anything else is the end of a dataset or a queue."""
    return not (node.stateful or node.bodies or node.op in ("Identity", "NoOp"))


def _run(node: Node, scope: Scope) -> None:
    if is_held_back(scope.plan, node):
        scope.overwritten.update(slot for slot in node.inputs if scope.plan.definition.dtypes[slot] == tf.resource)
    outputs = run_node(node, [scope.value(slot) for slot in node.inputs], scope)
    scope.values.update(zip(node.outputs, outputs, strict=True))


def _run_together(nodes: list[Node], scope: Scope) -> None:
    """As one call, since a collective op would wait for ever on its own."""
    plan = scope.plan
    nodes = sorted(nodes, key=plan.index.__getitem__)
    outputs = [slot for node in nodes for slot in node.outputs if slot in plan.used]
    must_run = [node for node in nodes if node.stateful]
    if outputs or must_run:
        plan.function.own(rest := compile_nodes(plan.definition, nodes, outputs, must_run, scope.edited_constants))
        scope.values.update(zip(outputs, scope.run(rest), strict=True))
    written = (slot for node in nodes if is_held_back(plan, node) for slot in node.inputs)
    scope.overwritten.update(slot for slot in written if plan.definition.dtypes[slot] == tf.resource)
