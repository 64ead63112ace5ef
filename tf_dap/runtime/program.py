"""Runs the program of `tf-dap run` as Python would."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence

from tf_dap.hosts.terminal.host import TerminalHost

_INTERRUPTED = 130  # a shell's status for Ctrl+C


def run(program: str, args: Sequence[str]) -> None:
    sys.argv = [program, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(program))
    runpy.run_path(os.path.abspath(program), run_name="__main__")


def run_in_terminal(host: TerminalHost, program: str, args: Sequence[str]) -> int:
    """Run a program under pdb and return its exit status. A traceback has none of our frames."""
    path = os.path.abspath(program)
    try:
        host.run(lambda: run(program, args))
    except Exception as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code.co_filename != path:
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 1
    return 0


def run_to_its_end(host: TerminalHost, program: str, args: Sequence[str]) -> int:
    """Like `run_in_terminal`, but return also from `sys.exit` and Ctrl+C."""
    try:
        return run_in_terminal(host, program, args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except SystemExit as end:
        return _status_of(end)


def _status_of(end: SystemExit) -> int:
    if end.code is None or isinstance(end.code, int):
        return end.code or 0
    print(end.code, file=sys.stderr)
    return 1
