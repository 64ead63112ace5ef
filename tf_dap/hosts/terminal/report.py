"""`tf-dap run --report`: at the first fault, writes what a stop would have shown and ends the program."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import reprlib
import sys
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from tf_dap import atomic_file
from tf_dap.frames.graph_frame import GraphFrame
from tf_dap.frames.shadow import ShadowFrame
from tf_dap.hosts.frames import frames_from
from tf_dap.hosts.terminal.host import TerminalHost

if TYPE_CHECKING:  # the program must be the first to import NumPy
    from numpy.typing import NDArray

EXIT_STATUS = 3
_MAX_ITEMS = 100  # of one container
_COMPONENTS = ("indices", "values", "dense_shape", "row_splits")  # of sparse and ragged tensors


class ReportingHost(TerminalHost):
    """A terminal host that writes a report at a fault, where the plain one would open pdb."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def stop_at_fault(self, frame: ShadowFrame) -> None:
        assert isinstance(frame, GraphFrame)
        text = self._text(frame)
        print(text, file=sys.stderr, end="")
        names = (f"report-{number}" if number > 1 else "report" for number in itertools.count(1))
        stem = next(self._folder / name for name in names if not (self._folder / f"{name}.txt").exists())
        try:
            with atomic_file.replacing(stem.with_suffix(".npz")) as file:
                _write_arrays(file, self._arrays(frame))
            with atomic_file.replacing(stem.with_suffix(".txt")) as file:
                file.write(text.encode(errors="backslashreplace"))
            self.say(f"Wrote {stem}.txt and {stem}.npz")
        except OSError as error:
            self.say(f"Could not write the report to {self._folder}: {error.strerror}")
        self.end_program(EXIT_STATUS)

    def _text(self, top: GraphFrame) -> str:
        assert top.fault
        facts = {"step" if name == "call" else name: text for name, text in top.facts().items()}
        lines = [
            f"{top.fault.title}: {top.fault.description}",
            "",
            *(f"{name}: {text}" for name, text in facts.items()),
        ]
        lines += ["", "Stack, innermost first:"]
        for frame in frames_from(top):
            code = frame.f_code
            if self.is_users(code.co_filename):
                lines += [f'  File "{code.co_filename}", line {frame.f_lineno}, in {code.co_name}']
                lines += [f"    {linecache.getline(code.co_filename, frame.f_lineno).strip()}"]
                if isinstance(frame, GraphFrame):
                    lines += [f"      {name} = {self._summary(value)}" for name, value in frame.f_locals.items()]
        return "\n".join([*lines, ""])

    def _summary(self, value: object) -> str:
        assert self.services
        view = self.services.view_of(value)
        return view.line() if view else self.services.preview(value) or reprlib.repr(value)

    def _arrays(self, frame: GraphFrame) -> Iterator[tuple[str, NDArray[Any]]]:
        for name, value in frame.f_locals.items():
            yield from _flattened(name, value)


def _flattened(name: str, value: Any, depth: int = 4) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the arrays in a value, each with its expression. All are plain, so that the file loads without pickle."""
    import numpy as np

    parts: Iterable[tuple[str, object]] = ()
    if isinstance(value, dict):
        parts = ((f"{name}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        parts = ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif fields := [field for field in _COMPONENTS if isinstance(getattr(type(value), field, None), property)]:
        parts = ((f"{name}.{field}", getattr(value, field)) for field in fields)
    elif isinstance(value, bool | int | float | complex | str | np.ndarray) or hasattr(type(value), "numpy"):
        with contextlib.suppress(Exception):  # a handle, or a value that the graph cannot give
            array = np.asarray(value.numpy() if hasattr(type(value), "numpy") else value)
            yield name, array.astype({"O": bytes, "V": np.float32}.get(array.dtype.kind, array.dtype))
    for path, part in itertools.islice(parts, _MAX_ITEMS if depth else 0):
        yield from _flattened(path, part, depth - 1)


def _write_arrays(file: IO[bytes], arrays: Iterator[tuple[str, NDArray[Any]]]) -> None:
    """Write an .npz file. `np.savez` would take a local called `file` for its own argument."""
    import numpy as np

    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            with archive.open(f"{name.replace('/', '_')}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
