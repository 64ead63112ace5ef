"""`tf-dap check`: runs a program to its end with no prompt, and lists what the filters have found."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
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

    def as_text(self, folder: Path) -> str:
        """A file in this folder goes by its relative path."""
        file = Path(self.file)
        shown = file.relative_to(folder) if file.is_relative_to(folder) else file
        return f"{shown}:{self.line}: {self.title}: " + self.message.replace("\n", "\n    ")


class CheckingHost(TerminalHost):
    """A terminal host that goes on from each stop. All the processes of a run add their findings to one file."""

    def __init__(self, findings_file: Path) -> None:
        super().__init__()
        self._file = findings_file
        self._conclusions: list[Callable[[], None]] = []

    def at_exit(self, conclude: Callable[[], None]) -> None:
        super().at_exit(conclude)
        self._conclusions.append(conclude)

    def take_findings(self) -> list[ListedFinding]:
        """Once the program has ended, give what all its processes have found."""
        for conclude in self._conclusions:
            conclude()
        with self._leader.exclusive_terminal():
            lines = self._file.read_text(encoding="utf-8").splitlines()
            self._file.unlink()
        return [ListedFinding(*json.loads(line)) for line in lines]

    def show_stop(self, frame: Frame, stop: Stop) -> None:
        if stop.is_finding:
            self._list(stop, frame.f_code.co_filename, frame.f_lineno)

    def tell_of_missed_stop(self, stop: Stop, path: str, line: int) -> None:
        self._list(stop, path, line)

    def _list(self, stop: Stop, path: str, line: int) -> None:
        finding = ListedFinding(path, line, stop.title, stop.text, dict(stop.progress))
        with self._leader.exclusive_terminal():
            if not self._file.exists():  # a thread or a child has outlasted the program's main module
                self.say(finding.as_text(Path()))
                return
            with self._file.open("a", encoding="utf-8") as file:
                print(json.dumps(finding), file=file)

    def step_over(self, frame: object, is_new: bool = True) -> None:
        """A `breakpoint()` in a graph begins no step."""

    def _break_in_python(self, hook: object, /, *args: object, **kwargs: object) -> None:
        """Nor does one in Python."""

    def _findings_file(self) -> str:
        return str(self._file)


def as_text(findings: Sequence[ListedFinding], folder: Path) -> str:
    count = {0: "No findings", 1: "1 finding"}.get(len(findings), f"{len(findings)} findings")
    return "\n".join([*(finding.as_text(folder) for finding in findings), f"tf-dap: {count}."])


def as_json(findings: Sequence[ListedFinding]) -> str:
    return json.dumps([finding._asdict() for finding in findings], indent=2)
