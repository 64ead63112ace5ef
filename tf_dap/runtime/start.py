"""Finds the debugger, waits for the program to import TensorFlow, and only then starts the runtime."""

from __future__ import annotations

import logging
import os
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from tf_dap.hosts.debugpy import required as debugpy_names
from tf_dap.hosts.host import Host
from tf_dap.hosts.pycharm import required as pycharm_names
from tf_dap.hosts.pydevd import is_pydevd_running
from tf_dap.processes import handover, launches
from tf_dap.runtime.features import APP
from tf_dap.runtime.imports import import_quickly, when_imported
from tf_dap.runtime.options import SUBPROCESS_SESSIONS, Choices
from tf_dap.source_map.filters import NO_FILTERS, Filters
from tf_dap.tf_internals import required as tensorflow_names
from tf_dap.util import logs, patches, private_names

if TYPE_CHECKING:
    from tf_dap.runtime.core import Runtime

_log = logging.getLogger(__name__)


@dataclass
class Started:
    """This process's debugger, and its runtime once the program has imported TensorFlow."""

    host: Host
    runtime: Runtime | None = None
    has_brought_pdb: bool = False
    """Whether the program had no debugger, so that tf-dap started pdb without being asked to."""


class UnsupportedDebugger(Exception):
    """The debugger lacks a private name that we use."""


_started: Started | None = None


def current() -> Started | None:
    return _started


def under_any_debugger(choices: Choices, or_terminal: bool) -> Started | None:
    """Start under whichever debugger runs the program. With none, `or_terminal` brings pdb, or this returns None.

    If tf-dap has started already, this turns on the options and filters of `choices`, and turns none off.
    """
    start_from_handover_if_any()
    if _started:
        _turn_on(_started.host, choices)
        return _started
    if is_pydevd_running():
        return _under_pydevd(choices)
    from tf_dap.hosts.terminal.host import TerminalHost

    if host := TerminalHost.of_running_pdb():
        return under(host, choices)
    if not or_terminal:
        return None
    started = under(TerminalHost().stand_by(), choices)
    started.has_brought_pdb = True
    return started


def _under_pydevd(choices: Choices) -> Started | None:
    try:
        return _under_pycharm(choices) if pycharm_names.is_running() else under_debugpy(choices)
    except UnsupportedDebugger as error:
        print(f"tf-dap: Breakpoints will not stop in graphs: {error}", file=sys.stderr)
        return None


def under_debugpy(choices: Choices) -> Started:
    if absent := private_names.missing(debugpy_names.NAMES):
        raise UnsupportedDebugger(f"this debugpy has no {absent[0]}; tf-dap supports {debugpy_names.SUPPORTED}")
    from tf_dap.hosts.debugpy.host import DebugpyHost

    # The session of a subprocess starts with this launch's configuration, and so with the same filters.
    has_subprocess_sessions = SUBPROCESS_SESSIONS.name in choices.options
    filters_of_subprocesses = choices.filters if has_subprocess_sessions else None
    return under(DebugpyHost(APP.filters, filters_of_subprocesses), choices)


def _under_pycharm(choices: Choices) -> Started:
    if absent := private_names.missing(pycharm_names.NAMES):
        raise UnsupportedDebugger(
            f"this PyCharm's debugger has no {absent[0]}; tf-dap supports {pycharm_names.SUPPORTED}"
        )
    from tf_dap.hosts.pycharm.host import PyCharmHost

    return under(PyCharmHost(), choices)


def start_from_handover_if_any() -> None:
    """If this process is the child of a checked run, start under that run's terminal, unless that has been done."""
    received = handover.received()
    if _started or not received or is_pydevd_running():
        return
    from tf_dap.hosts.terminal.check import CheckingHost
    from tf_dap.hosts.terminal.host import TerminalHost
    from tf_dap.hosts.terminal.report import ReportingHost

    host: TerminalHost
    if received.report_folder:
        host = ReportingHost(Path(received.report_folder))
    elif received.findings_file:
        host = CheckingHost(Path(received.findings_file))
    else:
        host = TerminalHost()
    is_leader = received.leader.pid == os.getpid()  # the leader has replaced its program, with `os.execv`
    if not is_leader:
        host.follow(received.leader).join()
    under(host.stand_by(), Choices())


def under(host: Host, choices: Choices) -> Started:
    """Make `host` this process's debugger, and have the runtime start when TensorFlow is imported."""
    global _started
    logs.set_up(choices.log_file)
    _log.info("starting under %s with %s", type(host).__name__, choices)
    _turn_on(host, choices)
    host.turn_on_filters(_inherited_filters())
    if _started:  # this is a forked child, which has a debugger of its own
        _started.host.is_enabled = False
        patches.forget()
    started = Started(host)
    _started = started
    if host.dap_client:
        for callback in APP.dap_client_callbacks:
            callback(host, host.dap_client)
    launches.report_to(host)
    for library in ("keras", "tf_keras"):
        import_quickly(library, host)

    def install_unless_replaced(_tensorflow: ModuleType) -> None:
        if started is _started:
            _install(started)

    when_imported("tensorflow", host, install_unless_replaced)
    return started


def _turn_on(host: Host, choices: Choices) -> None:
    host.options |= choices.options
    host.turn_on_filters(choices.filters)


def _inherited_filters() -> Filters:
    """The filters that this process has from its parent, through a fork or a handover."""
    if _started:
        return _started.host.required_filters
    if received := handover.received():
        return APP.filters_with(received.filter_settings, received.ignored)
    return NO_FILTERS


def _install(started: Started) -> None:
    """Hook into TensorFlow, or say why that cannot be done and leave the program to the plain debugger."""
    host = started.host
    if absent := private_names.missing(tensorflow_names.NAMES, tensorflow_names.PACKAGE):
        host.say(
            f"This TensorFlow has no {absent[0]}, so breakpoints will not stop in graphs. "
            f"tf-dap supports {tensorflow_names.SUPPORTED}."
        )
        return
    try:
        from tf_dap.runtime.core import Runtime

        runtime = Runtime(host, APP)
        runtime.install()
        started.runtime = runtime
        _log.info("hooked into TensorFlow %s", sys.modules["tensorflow"].__version__)
        if not host.is_enabled:
            runtime.suspend()
    except Exception:
        host.say(f"Could not start, so breakpoints will not stop in graphs.\n{traceback.format_exc()}")
