"""Runs debugpy's pydevd with no client and no port of its own, so that graphs are recorded before anyone attaches."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from typing import Any


def _pydevd() -> Any:
    import debugpy.server  # noqa: F401  (it makes its own pydevd the one to import, and sets it up for DAP)
    import pydevd

    return pydevd


def create_debugger() -> None:
    """It traces nothing until a later `debugpy.listen` takes it for its own."""
    pydevd = _pydevd()
    kind, start = pydevd.PyDB, pydevd._locked_settrace
    db = kind()

    def hand_over() -> Any:
        pydevd.PyDB = kind
        pydevd.set_global_debugger(db)
        return db

    def start_with_ours(*args: Any, **kwargs: Any) -> None:
        pydevd.PyDB, pydevd._locked_settrace = hand_over, start
        pydevd.set_global_debugger(None)  # it connects only a debugger that it has just made
        start(*args, **kwargs)

    pydevd._locked_settrace = start_with_ours


def start_unattached() -> None:
    pydevd = _pydevd()
    pydevd.PyDB.create_wait_for_connection_thread = lambda db: None
    pydevd.settrace(suspend=False, wait_for_ready_to_run=False, block_until_connected=False)


def connect() -> socket.socket:
    """pydevd speaks DAP on the result, in place of any earlier client."""
    db = _pydevd().get_global_debugger()
    for thread in filter(None, (db.reader, db.writer)):
        thread.do_kill_pydev_thread()
    ours, theirs = socket.socketpair()
    db.initialize_network(theirs, terminate_on_socket_close=False)
    return ours


def wait_for_client() -> None:
    _pydevd().get_global_debugger().block_until_configuration_done()


def hidden_thread(target: Callable[[], object]) -> threading.Thread:
    """One that the debugger neither lists nor suspends."""
    thread: Any = threading.Thread(target=target, name="tf-dap", daemon=True)
    thread.pydev_do_not_trace = thread.is_pydev_daemon_thread = True
    return thread  # type: ignore[no-any-return]
