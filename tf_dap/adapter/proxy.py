"""Passes messages between the client and debugpy's adapter, and starts the runtime in the program.

The main thread reads the client and owns shutdown; a second thread reads debugpy. Closing debugpy's
input ends the program that it launched, so nothing outlives this process even if it is killed.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from tf_dap.adapter import launch
from tf_dap.adapter.wire import FramingError, Message, Outlet, read_message
from tf_dap.viewer import protocol

# debugpy never answers a request that it knows of but does not implement.
_SUPPORTED = frozenset(
    """initialize launch configurationDone disconnect terminate setBreakpoints setFunctionBreakpoints
    setExceptionBreakpoints continue next stepIn stepInTargets stepOut pause goto gotoTargets threads
    stackTrace scopes variables setVariable setExpression evaluate completions exceptionInfo source modules
    setDebuggerProperty setPydevdSourceMap pydevdSystemInfo debugpySystemInfo""".split()  # noqa: SIM905
)
_SHUTDOWN_SECONDS = 3
_BOOT = Path(__file__).parent.parent / "runtime" / "boot.py"


class Proxy:
    def __init__(self, client_output: IO[bytes]) -> None:
        self._debugpy = subprocess.Popen(
            [sys.executable, _debugpy_adapter()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # it logs a traceback on most exits
        )
        assert self._debugpy.stdin
        self._client = Outlet(client_output)
        self._backend = Outlet(self._debugpy.stdin)
        self._launch: launch.Launch | None = None
        self._closing = threading.Event()

    def serve(self, client_input: IO[bytes]) -> int:
        relay = threading.Thread(target=self._relay_debugpy, daemon=True)
        relay.start()
        try:
            while message := read_message(client_input):
                self._from_client(message)
            return 0
        except FramingError as error:
            print(f"tf-dap: {error}", file=sys.stderr)
            self._tell(f"Ending the session: {error}")
            return 1
        finally:
            self._closing.set()
            with contextlib.suppress(OSError):
                assert self._debugpy.stdin
                self._debugpy.stdin.close()
            relay.join(_SHUTDOWN_SECONDS)

    def _from_client(self, message: Message) -> None:
        if message.get("type") == "response":
            if (seq := self._client.answered(message)) is not None:
                self._backend.send({**message, "request_seq": seq})
            return
        command, arguments = message.get("command"), message.get("arguments") or {}
        if message.get("type") != "request" or not isinstance(command, str) or not isinstance(arguments, dict):
            self._refuse(message, 'A request needs "type": "request", a "command" and an object for "arguments".')
            return
        if command not in _SUPPORTED and command not in protocol.REQUESTS:
            self._refuse(message, f'tf-dap does not support the request "{command}".')
            return
        if command == "launch":
            try:
                self._launch = launch.prepare(arguments)
            except launch.LaunchError as error:
                self._refuse(message, str(error))
                return
            arguments = self._launch.for_debugpy
        self._backend.send({**message, "arguments": arguments}, lambda response: self._answer(message, response))

    def _answer(self, request: Message, response: Message) -> None:
        required: Message = {} if response["success"] else {"body": {}}  # debugpy leaves it out of some errors
        self._client.send({**required, **response, "request_seq": request["seq"]})

    def _relay_debugpy(self) -> None:
        assert self._debugpy.stdout
        with contextlib.suppress(FramingError):
            while message := read_message(self._debugpy.stdout, limit=None):
                self._from_debugpy(message)
        status = self._debugpy.wait()
        if not self._closing.is_set():
            if status:
                self._tell(f"debugpy's adapter ended with status {status}.")
            os._exit(1 if status else 0)  # the main thread is blocked on the client

    def _from_debugpy(self, message: Message) -> None:
        if message["type"] == "response":
            then: Callable[[Message], None] | None = self._backend.answered(message)
            if then:
                then(message)
        elif message.get("event") == "initialized" and self._launch:
            self._start_runtime(self._launch, message)
        elif (message.get("body") or {}).get("category") != "telemetry":
            self._client.send(message, asked_by=message["seq"])

    def _start_runtime(self, started: launch.Launch, initialized: Message) -> None:
        """The program waits for configurationDone, which the client sends only after `initialized`."""

        def then(response: Message) -> None:
            if not response["success"]:
                cause = str(response.get("message")).strip().splitlines()[-1]
                self._tell(f"Could not start, so breakpoints will not stop in graphs: {cause}")
            self._client.send(initialized)

        source = f"{_BOOT.read_text(encoding='utf-8')}\nboot({started.stop_while_tracing})"
        expression = f"exec(compile({source!r}, {str(_BOOT)!r}, 'exec'), {{'__file__': {str(_BOOT)!r}}})"
        request = {"type": "request", "command": "evaluate", "arguments": {"expression": expression}}
        self._backend.send(request, then)

    def _refuse(self, request: Message, reason: str) -> None:
        command = str(request.get("command"))
        self._answer(request, {"type": "response", "command": command, "success": False, "message": reason})

    def _tell(self, text: str) -> None:
        body = {"category": "important", "output": f"tf-dap: {text}\n"}
        self._client.send({"type": "event", "event": "output", "body": body})


def _debugpy_adapter() -> str:
    """By path, because a bundled debugpy is not on a child's `sys.path`."""
    spec = importlib.util.find_spec("debugpy")
    if not (spec and spec.origin):
        raise SystemExit(f"tf-dap: debugpy is not installed for {sys.executable}")
    return str(Path(spec.origin).parent / "adapter")
