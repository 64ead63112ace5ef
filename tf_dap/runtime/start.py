"""Waits for the program to import TensorFlow, and only then starts the runtime."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tf_dap import private_names
from tf_dap.hosts.debugpy import required as debugpy_names
from tf_dap.hosts.host import Host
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
    if "tensorflow" in sys.modules:
        _install(host, options)
    else:
        sys.meta_path.insert(0, _AfterImport("tensorflow", host, lambda: _install(host, options)))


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


class _AfterImport:
    def __init__(self, name: str, host: Host, then: Callable[[], None]) -> None:
        self._name = name
        self._host = host
        self._then = then

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader:  # the caller may only be asking whether it is installed, so nothing happens yet
            execute = loader.exec_module
            loader.exec_module = lambda module: self._load(execute, module)
        return spec

    def _load(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        # A trace function slows the import badly, for the sake of code that the user cannot stop in.
        is_idle = sys.gettrace() and not self._host.can_stop_in(str(module.__file__))
        with self._host.muted() if is_idle else contextlib.nullcontext():
            execute(module)
        if module.__name__ == self._name and self in sys.meta_path:
            sys.meta_path.remove(self)
            with self._host.muted():
                self._then()
