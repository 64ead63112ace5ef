"""Waits for the program to import TensorFlow, and only then starts the runtime."""

from __future__ import annotations

import traceback
from dataclasses import dataclass

from tf_dap import private_names
from tf_dap.hosts.debugpy import required as debugpy_names
from tf_dap.hosts.host import Host
from tf_dap.runtime.imports import when_imported
from tf_dap.tf_internals import required as tensorflow_names


@dataclass(frozen=True)
class Options:
    stop_while_tracing: bool = False
    live_datasets: bool = False


def under_debugpy(options: Options) -> None:
    if absent := private_names.missing(debugpy_names.NAMES):
        raise RuntimeError(f"this debugpy has no {absent[0]}; tf-dap supports {debugpy_names.SUPPORTED}")
    from tf_dap.hosts.debugpy.host import DebugpyHost

    under(DebugpyHost(), options)


def under(host: Host, options: Options) -> None:
    when_imported("tensorflow", host, lambda _: _install(host, options))


def _install(host: Host, options: Options) -> None:
    if absent := private_names.missing(tensorflow_names.NAMES, tensorflow_names.PACKAGE):
        host.say(
            f"This TensorFlow has no {absent[0]}, so breakpoints will not stop in graphs. "
            f"tf-dap supports {tensorflow_names.SUPPORTED}."
        )
        return
    try:
        from tf_dap.runtime.core import Runtime

        Runtime(host, options).install()
    except Exception:
        host.say(f"Could not start, so breakpoints will not stop in graphs.\n{traceback.format_exc()}")
