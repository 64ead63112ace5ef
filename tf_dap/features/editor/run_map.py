"""A run map is what the last debug run learned of one source file, kept for the language server to read.

On disk it is two lines of JSON: a header with the version and a checksum, and then the fields of `RunMap` by their
names. It is a cache, so any file that is stale, damaged or of another version counts as absent.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import json
import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tf_dap.util import atomic_file, cache_folder
from tf_dap.util.json_types import Json

MAX_FILES = 500
_VERSION = 3
_FOLDER = "run-maps"


class ProfiledTime(NamedTuple):
    """What the profiler measured, in seconds for each step, and the memory that goes with it."""

    forward: float
    backward: float
    share: float  # of all the step's op time
    step_name: str  # the function whose calls are the steps
    share_of_peak: float = 0.0  # an estimate, of the step's memory
    fused: float = 0.0  # in kernels that fuse this line's ops with another's. `share` counts it in full.
    is_slowest: bool = False  # of the step's lines


@dataclass
class LineNotes:
    """What one statement put in a graph."""

    types: dict[str, list[str]] = field(default_factory=dict)  # for each assigned name, its dtypes and shapes
    outputs: list[str] = field(default_factory=list)  # the dtypes and shapes that the line's Keras layers give
    is_layers_line: bool = False  # it constructs a layer, so a stop there has `outputs`
    nodes: list[list[str]] = field(default_factory=list)  # the name, op and outputs of the first few nodes
    node_count: int = 0
    time: ProfiledTime | None = None


@dataclass
class FunctionNotes:
    """How large a function's graph was, and how often it was traced."""

    ops: int = 0
    traces: int = 0
    retrace: str = ""  # the cause of the latest retrace
    time: ProfiledTime | None = None  # including the functions that it calls


@dataclass
class RunMap:
    """All the notes on one source file."""

    source: str  # the `fingerprint` of the text that these notes are about
    lines: dict[int, LineNotes] = field(default_factory=dict)  # by the first line of the statement
    functions: dict[str, FunctionNotes] = field(default_factory=dict)  # by `function_key`


def function_key(name: str, first_line: int) -> str:
    """The key of a function in `RunMap.functions`. As in a code object, the line is that of the first decorator."""
    return f"{first_line}:{name}"


def assignment_targets(statement: ast.AST) -> Iterator[ast.expr]:
    """Yield what a statement assigns to, such as `x` or `self.h`. Their source text is the key in `LineNotes.types`."""
    match statement:
        case ast.Assign(targets=parts) | ast.Tuple(elts=parts) | ast.List(elts=parts):
            for part in parts:
                yield from assignment_targets(part)
        case ast.AugAssign(target=target) | ast.AnnAssign(target=target, value=ast.expr()):
            yield from assignment_targets(target)
        case ast.Name(ctx=ast.Store()) | ast.Attribute(value=ast.Name(), ctx=ast.Store()):
            yield statement


def fingerprint(text: str) -> str:
    """A hash of source text, the same for an editor's buffer as for the file that Python decoded."""
    without_byte_order_mark = text.removeprefix("\ufeff")
    with_unix_newlines = re.sub(r"\r\n?", "\n", without_byte_order_mark)
    return _hash(with_unix_newlines)


def location(source_path: str) -> Path:
    """Where the run map of a source file is kept."""
    name = _hash(_canonical_path(source_path))
    return cache_folder.named(_FOLDER) / f"{name}.jsonl"


def save(source_path: str, notes: RunMap) -> None:
    target = location(source_path)
    cache_folder.make(_FOLDER)
    body = json.dumps(notes, default=vars)
    with atomic_file.replacing(target, durable=False) as file:  # `load` notices damage
        file.write(f"{_header(body)}\n{body}".encode("ascii"))


def load(source_path: str, text: str) -> RunMap | None:
    """Read a file's notes, if they were made from exactly this text."""
    try:
        header, _, body = location(source_path).read_text(encoding="ascii").partition("\n")
        if header != _header(body):
            return None
        notes = _from_json(json.loads(body))
    except (OSError, ValueError, TypeError, KeyError):
        return None
    return notes if notes.source == fingerprint(text) else None


def _from_json(fields: Json) -> RunMap:
    lines = {int(line): LineNotes(**_with_time(notes)) for line, notes in fields["lines"].items()}
    functions = {key: FunctionNotes(**_with_time(notes)) for key, notes in fields["functions"].items()}
    return RunMap(fields["source"], lines, functions)


def _with_time(fields: Json) -> Json:
    """JSON has a `ProfiledTime` as a plain list. Turn that back."""
    if time := fields.get("time"):
        return {**fields, "time": ProfiledTime(*time)}
    return fields


def prune() -> None:
    """Delete all but the newest `MAX_FILES` run maps."""
    with contextlib.suppress(OSError):  # another run may be pruning too
        newest_first = sorted(cache_folder.named(_FOLDER).iterdir(), key=lambda path: -path.stat().st_mtime)
        for path in newest_first[MAX_FILES:]:
            path.unlink()


def _canonical_path(path: str) -> str:
    """One name for a file, since the editor and the program may differ in letter case and in how they write accents."""
    path = os.path.realpath(path)
    folded = unicodedata.normalize("NFC", path.lower())
    if sys.platform in ("darwin", "win32"):
        return folded
    with contextlib.suppress(OSError):
        if os.path.samefile(path, folded):  # as on a Windows drive under WSL
            return folded
    return path


def _header(body: str) -> str:
    """The first line of a file. It has a checksum, because damage can leave valid JSON with a wrong number in it."""
    return json.dumps({"version": _VERSION, "sha256": _hash(body)})


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
