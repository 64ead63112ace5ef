"""Starts a program that serves DAP on a free port."""

import contextlib
import os
import re
import subprocess

from support.client import PATIENCE_SECONDS, QUIET


@contextlib.contextmanager
def listening(*command, env=()):
    """Gives the process, with its `port`, and `rest()` for all that it prints until it ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*map(str, command)], **pipes, text=True, env=os.environ | QUIET | dict(env)) as process:
        try:
            said = ""
            while not (found := re.search(r"Listening on \S+:(\d+)", said)):
                line = process.stdout.readline()
                assert line, said
                said += line
            process.port, process.said = int(found[1]), said
            process.rest = lambda: process.communicate(timeout=PATIENCE_SECONDS)[0]
            yield process
        finally:
            process.kill()
