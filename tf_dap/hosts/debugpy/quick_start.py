"""Spares debugpy the waits that make up a third of its start. If debugpy changes, they only come back.

As a script, `quick_start.py FOLDER [ARG ...]` runs debugpy's adapter or launcher from that folder. The launcher runs in
the program's interpreter, so this file imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import runpy
import socket
import sys
from typing import Any


def skip_package_list() -> None:
    """Keep debugpy from reading the metadata of every installed package, for a log that is nearly always off."""
    with contextlib.suppress(ImportError, AttributeError):
        log: Any = importlib.import_module("debugpy.common.log")
        if not log.log_dir:
            log.describe_environment = lambda *_: None


def _acknowledge_at_once() -> None:
    """Acknowledge each header at once. pydevd holds the body back until then, which Linux puts off for 40 ms."""
    receive = socket.socket.recv_into

    def recv_into(connection: socket.socket, buffer: Any, *args: Any) -> int:
        if len(buffer) > 1:  # a header is read byte by byte
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return receive(connection, buffer, *args)

    if hasattr(socket, "TCP_QUICKACK"):
        socket.socket.recv_into = recv_into  # type: ignore[assignment, method-assign]


def _start_launcher_likewise(launcher: str) -> None:
    """Have the adapter start its launcher through this script too."""
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("debugpy.adapter.clients")  # the only order in which its modules can be imported
        launchers: Any = importlib.import_module("debugpy.adapter.launchers")
        spawn = launchers.spawn_debuggee

        def spawn_quickly(*args: Any, **kwargs: Any) -> Any:
            call = inspect.signature(spawn).bind(*args, **kwargs)
            if call.arguments.get("launcher_path") == launcher and isinstance(
                python := call.arguments.get("python"), list
            ):
                call.arguments["python"] = [*python, os.path.abspath(__file__)]
            return spawn(*call.args, **call.kwargs)

        launchers.spawn_debuggee = spawn_quickly


def _run(part: str) -> None:
    debugpy = os.path.dirname(part)
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    sys.path.insert(0, os.path.dirname(debugpy))  # a bundled one is not on the path
    importlib.import_module("debugpy")
    del sys.path[0]
    skip_package_list()
    if os.path.basename(part) == "adapter":
        _acknowledge_at_once()
        _start_launcher_likewise(os.path.join(debugpy, "launcher"))
    runpy.run_path(part, run_name="__main__")


if __name__ == "__main__":
    del sys.argv[0]
    _run(sys.argv[0])
