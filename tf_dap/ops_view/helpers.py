"""The object that the console knows as `tfd`. Its public methods are listed in docs/reference.md."""

from __future__ import annotations

import contextlib
import difflib
import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from tf_dap.faults import blame
from tf_dap.ops_view import place, tree
from tf_dap.ops_view.variables import VariableLog
from tf_dap.sessions.functions import GraphLibrary
from tf_dap.source_map.snapshots import NotAvailable, Unknown
from tf_dap.values import tensors
from tf_dap.walk import checksum
from tf_dap.walk.definition import Node, Slot
from tf_dap.walk.scope import Scope

_MAX_ROWS = 200


class Text:
    """Shows as it is, without the quotes that a string would get."""

    def __init__(self, rows: Sequence[Sequence[str]]) -> None:
        self._rows = rows

    def __repr__(self) -> str:
        rows = self._rows[:_MAX_ROWS]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(lines + [f"and {len(self._rows) - _MAX_ROWS} more"] * (len(self._rows) > _MAX_ROWS)) or "none"


class Tensors(Mapping[str, Any]):
    """By name. It shows as a table."""

    def __init__(self, found: dict[str, tuple[str, Any]]) -> None:
        self._found = found

    def __getitem__(self, name: str) -> Any:
        return self._found[name][1]

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def __len__(self) -> int:
        return len(self._found)

    def __repr__(self) -> str:
        return repr(Text([[name, op, repr(tensors.view_of(value))] for name, (op, value) in self._found.items()]))


class Helpers:
    def __init__(self, scope: Scope, variables: VariableLog) -> None:
        self._scopes = list(scope.chain())
        self._variables = variables

    def __repr__(self) -> str:
        return "tfd: tensors, tensor, feeds, node, inputs, consumers, source, variables, has_inf_or_nan"

    @staticmethod
    def has_inf_or_nan(tensor: Any) -> bool:
        return checksum.applies_to(tensor.dtype) and not blame.is_finite(tensor)

    def tensors(self, name: str = "*", op: str = "*", where: Callable[[Any], bool] | None = None) -> Tensors:
        """Those computed so far by the functions that are running. With `where`, one that is gone is kept."""
        found = {}
        for scope in reversed(self._scopes):
            passed = [node for node in place.instructions(scope.plan) if scope.has_passed(node) and scope.has_run(node)]
            with contextlib.suppress(NotAvailable):
                scope.recover(passed)
            for node in passed:
                if not (fnmatchcase(node.name, name) and fnmatchcase(node.op, op)):
                    continue
                for slot in (slot for slot in node.outputs if slot in scope.plan.used):
                    value = place.value_of(scope, slot)
                    if where is None or (
                        checksum.applies_to(scope.plan.definition.dtypes[slot])
                        if type(value) is Unknown
                        else where(value)
                    ):
                        found[scope.plan.name_of(slot)] = node.op, value
        return Tensors(found)

    def tensor(self, name: str) -> Any:
        scope, slot = self._slot(name)
        return scope.value(slot)

    def feeds(self) -> Tensors:
        """What the outermost function was called with, or what the session was fed."""
        root = self._scopes[-1]
        names = {slot: root.plan.name_of(slot) for slot in range(root.plan.definition.argument_count)}
        captured = root.plan.function.trace.constants
        return Tensors({name: ("", place.value_of(root, slot)) for slot, name in names.items() if name not in captured})

    def node(self, name: str) -> Text:
        scope, node = self._node(name)
        rows = [
            ["name", node.name],
            ["op", node.op],
            ["device", scope.device([node])],
            *map(list, tree.attributes(node).items()),
        ]
        for label, slots in (("input", node.inputs), ("output", node.outputs)):
            rows += [[label, f"{scope.plan.name_of(s)} = {tensors.view_of(place.value_of(scope, s))!r}"] for s in slots]
        return Text(rows)

    def inputs(self, name: str, depth: int = 1) -> Text:
        def sources(scope: Scope, node: Node) -> Iterator[tuple[str, tuple[Scope, Node] | None]]:
            return ((scope.plan.name_of(slot), place.producer_of(scope, slot)) for slot in node.inputs)

        return Text(_branches(sources, *self._node(name), depth))

    def consumers(self, name: str, depth: int = 1) -> Text:
        def users(scope: Scope, node: Node) -> Iterator[tuple[str, tuple[Scope, Node] | None]]:
            return ((user.name, (scope, user)) for slot in node.outputs for user in place.consumers_of(scope, slot))

        scope, slot = self._slot(name)
        if scope.plan.definition.producers[slot] is None:
            return Text([[user.name, user.op] for user in place.consumers_of(scope, slot)])
        return Text(_branches(users, *self._node(name), depth))

    def source(self, name: str) -> Text:
        """The user's stack when the node was made, innermost first. For a gradient, also the forward line."""
        scope, node = self._node(name)
        events = [("", event) for event, _ in scope.stack(scope.plan.sites[node])]
        gradient = scope.plan.function.trace.source_map.gradient_at(scope.plan.positions[node])
        if gradient and (forward := gradient.source_map.site_of(gradient.position)):
            events.insert(0, ("gradient of ", forward))
        places = [(label, event.call.function.code, event.statement.line) for label, event in events]
        rows = [
            [f"{label}{c.co_filename}:{line}", c.co_name, linecache.getline(c.co_filename, line).strip()]
            for label, c, line in places
        ]
        return Text(rows or [["No line of yours made this node."]])

    def variables(self) -> Text:
        library = self._scopes[-1].plan.function.library
        return Text(self._variables.rows(library.graph if isinstance(library, GraphLibrary) else None))

    def _node(self, name: str) -> tuple[Scope, Node]:
        name = name.partition(":")[0]
        for scope in self._scopes:
            if node := scope.plan.nodes.get(name):
                return scope, node
        similar = difflib.get_close_matches(name, [known for scope in self._scopes for known in scope.plan.nodes])
        raise LookupError(f"No running graph has a node {name!r}." + f" Similar: {', '.join(similar)}" * bool(similar))

    def _slot(self, name: str) -> tuple[Scope, Slot]:
        node_name, _, index = name.partition(":")
        for scope in self._scopes:
            arguments = list(scope.plan.function.trace.arguments)
            if node_name not in scope.plan.nodes and f"{node_name}:{index or 0}" in arguments:
                return scope, arguments.index(f"{node_name}:{index or 0}")
        scope, node = self._node(name)
        if not (index or "0").isdecimal() or int(index or 0) >= len(node.outputs):
            raise LookupError(f"{node.name} has {len(node.outputs)} outputs, so no {name!r}.")
        return scope, node.outputs[int(index or 0)]


def _branches(
    neighbours: Callable[[Scope, Node], Iterator[tuple[str, tuple[Scope, Node] | None]]],
    scope: Scope,
    node: Node,
    depth: int,
    indent: str = "",
) -> list[list[str]]:
    rows = []
    for name, found in neighbours(scope, node):
        rows.append([indent + name, found[1].op if found else "passed in"])
        if found and depth > 1 and len(rows) <= _MAX_ROWS:
            rows += _branches(neighbours, *found, depth - 1, indent + "  ")
    return rows
