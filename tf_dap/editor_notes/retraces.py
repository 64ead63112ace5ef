"""Names the arguments that made TensorFlow trace a function again."""

from __future__ import annotations

import collections
import enum
import inspect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tf_dap.editor_notes.graph_survey import Tensors
from tf_dap.source_map.events import Event
from tf_dap.source_map.snapshots import Instance, Items, Snapshot

_REMEMBERED_TRACES = 16
_MAX_LEAVES = 200
_MAX_NAMED = 3
_PLAIN = (type(None), bool, int, float, str, bytes)


class _Leaf(NamedTuple):
    """One tensor or Python value among the arguments."""

    shown: str
    identity: int | None = None  # for an object, which TensorFlow tells apart from others like it


_Signature = dict[str, _Leaf]


class Retraces:
    """Remembers the arguments of the latest traces of one function."""

    def __init__(self) -> None:
        self._earlier: collections.deque[_Signature] = collections.deque(maxlen=_REMEMBERED_TRACES)

    def explain(self, entry: Event, tensors: Tensors) -> str:
        """Say how a trace differs from the earlier one most like it. `entry` is its first line."""
        arguments = inspect.getargs(entry.call.function.code)
        names = [name for name in (*arguments.args, arguments.varargs, arguments.varkw) if name in entry.locals]
        leaves = (leaf for name in names for leaf in _leaves(str(name), entry.locals[str(name)], tensors))
        signature = dict(itertools.islice(leaves, _MAX_LEAVES))
        changes = min((_changes(old, signature) for old in reversed(self._earlier)), key=len, default=[])
        self._earlier.append(signature)
        return ", ".join(changes[:_MAX_NAMED] + ["…"] * (len(changes) > _MAX_NAMED))


def _leaves(path: str, snapshot: Snapshot, tensors: Tensors) -> Iterator[tuple[str, _Leaf]]:
    kind = type(snapshot)
    if described := tensors.describe(snapshot):
        yield path, _Leaf(described)
    elif kind is Items:
        entries = snapshot.entries()
        yield path, _Leaf(f"{snapshot.kind.__name__} of {len(entries)}")
        for key, item in entries.items():
            if type(key) in _PLAIN:
                yield from _leaves(f"{path}[{key!r}]", item, tensors)
    elif kind is Instance and not snapshot.has_tensors and not hasattr(snapshot.kind, "__tf_tracing_type__"):
        yield path, _Leaf(snapshot.kind.__name__, snapshot.handle.identity[0])
    elif kind in _PLAIN or issubclass(kind, enum.Enum):
        text = repr(snapshot) if kind in _PLAIN else snapshot.name
        yield path, _Leaf(text if len(text) <= 30 else text[:30] + "…")


def _changes(old: _Signature, new: _Signature) -> list[str]:
    """List what differs. Another object may be equal to the last, so it is blamed only if nothing else changed."""
    both = [(path, old[path], leaf) for path, leaf in new.items() if path in old]
    changed = [f"{path}: {before.shown} → {after.shown}" for path, before, after in both if before.shown != after.shown]
    return changed or [f"{path}: another {after.shown}" for path, before, after in both if before != after]
