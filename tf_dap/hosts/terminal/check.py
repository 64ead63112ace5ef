"""`tf-dap check`: runs a program to its end with no prompt, and lists what the filters have found."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tf_dap.hosts.frames import Frame
from tf_dap.hosts.terminal.host import TerminalHost
from tf_dap.stops.stop import Stop


class ListedFinding(NamedTuple):
    """One entry of the list. With `--json`, these are its fields."""

    file: str
    line: int
    title: str
    message: str
    progress: dict[str, str]

    def __str__(self) -> str:
        file = os.path.relpath(self.file) if Path(self.file).is_relative_to(Path.cwd()) else self.file
        return f"{file}:{self.line}: {self.title}: " + self.message.replace("\n", "\n    ")


class CheckingHost(TerminalHost):
    """A terminal host that goes on from each stop. All the processes of a run add their findings to one file."""

    def __init__(self, findings_file: Path) -> None:
        super().__init__()
        self._file = findings_file

    def show_stop(self, frame: Frame, stop: Stop) -> None:
        if not stop.is_finding:
            return
        path = os.path.abspath(frame.f_code.co_filename)
        finding = ListedFinding(path, frame.f_lineno, stop.title, stop.text, dict(stop.progress))
        with self._leader.exclusive_terminal():
            if not self._file.exists():  # a thread or a child has outlasted the program's main module
                self.say(str(finding))
                return
            with self._file.open("a", encoding="utf-8") as file:
                print(json.dumps(finding), file=file)

    def step_over(self, frame: object, is_new: bool = True) -> None:
        """A `breakpoint()` in a graph begins no step."""

    def _break_in_python(self, hook: object, /, *args: object, **kwargs: object) -> None:
        """Nor does one in Python."""

    def _findings_file(self) -> str:
        return str(self._file)


def read(findings_file: Path) -> list[ListedFinding]:
    return [ListedFinding(*json.loads(line)) for line in findings_file.read_text(encoding="utf-8").splitlines()]


def as_text(findings: Sequence[ListedFinding]) -> str:
    count = {0: "No findings", 1: "1 finding"}.get(len(findings), f"{len(findings)} findings")
    return "\n".join([*map(str, findings), f"tf-dap: {count}."])


def as_json(findings: Sequence[ListedFinding]) -> str:
    return json.dumps([finding._asdict() for finding in findings], indent=2)
