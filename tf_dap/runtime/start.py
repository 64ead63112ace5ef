"""Finds the debugger, waits for the program to import TensorFlow, and only then starts the runtime."""

from __future__ import annotations

import sys
import traceback
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tf_dap import patches, private_names
from tf_dap.hosts.debugpy import required as debugpy_names
from tf_dap.hosts.host import Host
from tf_dap.hosts.pycharm import required as pycharm_names
from tf_dap.runtime.imports import import_quickly, when_imported
from tf_dap.tf_internals import required as tensorflow_names

if TYPE_CHECKING:
    from tf_dap.runtime.core import Runtime


@dataclass(frozen=True)
class Options:
    stop_while_tracing: bool = False
    live_datasets: bool = False


@dataclass
class Started:
    host: Host
    runtime: Runtime | None = None
    is_unasked: bool = False  # there was no debugger, so we brought pdb


class Unsupported(Exception):
    """The debugger lacks a private name that we use."""


_started: list[Started] = []


def current() -> Started | None:
    return _started[0] if _started else None


def under_debugpy(options: Options) -> Started:
    if absent := private_names.missing(debugpy_names.NAMES):
        raise Unsupported(f"this debugpy has no {absent[0]}; tf-dap supports {debugpy_names.SUPPORTED}")
    from tf_dap.hosts.debugpy.host import DebugpyHost

    return under(DebugpyHost(), options)


def under_pycharm(options: Options) -> Started:
    if absent := private_names.missing(pycharm_names.NAMES):
        raise Unsupported(f"this PyCharm's debugger has no {absent[0]}; tf-dap supports {pycharm_names.SUPPORTED}")
    from tf_dap.hosts.pycharm.host import PyCharmHost

    return under(PyCharmHost(), options)


def running_pydevd() -> bool:
    constants = sys.modules.get("_pydevd_bundle.pydevd_constants")
    return bool(constants and constants.GlobalDebuggerHolder.global_dbg)


def under_any_debugger(options: Options, or_terminal: bool) -> Started | None:
    """None if there is no debugger, unless `or_terminal` brings pdb."""
    if _started:
        return _started[0]
    if running_pydevd():
        try:
            return under_pycharm(options) if pycharm_names.is_running() else under_debugpy(options)
        except Unsupported as error:
            print(f"tf-dap: Breakpoints will not stop in graphs: {error}", file=sys.stderr)
            return None
    from tf_dap.hosts.terminal.host import TerminalHost

    if host := TerminalHost.of_running_pdb():
        return under(host, options)
    if or_terminal:
        under(TerminalHost.standing_by(), options).is_unasked = True
    return current()


def under(host: Host, options: Options) -> Started:
    if _started:  # a forked child has a debugger of its own
        _started.pop().host.is_enabled = False
        patches.forget()
    _started.append(started := Started(host))
    for library in ("keras", "tf_keras"):
        import_quickly(library, host)
    when_imported("tensorflow", host, lambda _: _install(started, options) if started is current() else None)
    return started


def _install(started: Started, options: Options) -> None:
    host = started.host
    if absent := private_names.missing(tensorflow_names.NAMES, tensorflow_names.PACKAGE):
        host.say(
            f"This TensorFlow has no {absent[0]}, so breakpoints will not stop in graphs. "
            f"tf-dap supports {tensorflow_names.SUPPORTED}."
        )
        return
    try:
        from tf_dap.runtime.core import Runtime

        runtime = Runtime(host, options)
        runtime.install()
        started.runtime = runtime
        if not host.is_enabled:
            runtime.suspend()
    except Exception:
        host.say(f"Could not start, so breakpoints will not stop in graphs.\n{traceback.format_exc()}")
