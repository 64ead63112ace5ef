"""`tf-dap`: one session on standard input and output, and one over TCP for each of its subprocesses."""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Callable

from tf_dap.adapter import server
from tf_dap.adapter.backend import Backend, Kind
from tf_dap.adapter.proxy import Proxy


def serve() -> int:
    # When debugpy ends first, the main thread is blocked on the client.
    proxy = Proxy(sys.stdout.buffer, Backend.of_new_debugpy(), lambda: os._exit(proxy.status), _thread)
    proxy.port_for_children = _ChildPorts().standing_before
    return proxy.serve(sys.stdin.buffer)


class _ChildPorts:
    """Our ports for the sessions of subprocesses. debugpy would send them to its own, which lacks our features."""

    def __init__(self) -> None:
        self._listeners: dict[tuple[str, int], server.Listener] = {}

    def standing_before(self, debugpy: tuple[str, int]) -> tuple[str, int]:
        """The address of our port that leads to this one of debugpy's."""
        if debugpy not in self._listeners:
            self._listeners[debugpy] = listener = server.Listener("127.0.0.1", 0)
            _thread(lambda: self._accept(listener, debugpy)).start()
        return self._listeners[debugpy].address

    def _accept(self, listener: server.Listener, debugpy: tuple[str, int]) -> None:
        def serve_child(client: socket.socket) -> None:
            server.converse(client, Backend.at(Kind.DEBUGPY, debugpy), _thread, self.standing_before)

        listener.serve(serve_child, _thread)


def _thread(target: Callable[[], object]) -> threading.Thread:
    return threading.Thread(target=target, daemon=True)
