"""`tf-dap run`: runs a program as Python would, with stops in the terminal."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence

from tf_dap.hosts.terminal import TerminalHost


def run(host: TerminalHost, program: str, args: Sequence[str]) -> int:
    sys.argv = [program, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(program))
    path = os.path.abspath(program)
    try:
        host.run(lambda: runpy.run_path(path, run_name="__main__"))
    except Exception as error:
        traceback = error.__traceback__
        while traceback and traceback.tb_frame.f_code.co_filename != path:
            traceback = traceback.tb_next
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        return 1
    return 0
