"""Mutes pydevd from Python 3.12 on, where it uses `sys.monitoring`."""

from __future__ import annotations

import pydevd


class Monitored:
    """Turns its callbacks on or off for the calling thread."""

    def __init__(self, on: bool) -> None:
        self._on = on

    def __enter__(self) -> None:
        self._was_on = self._switch(self._on)

    def __exit__(self, *_: object) -> None:
        self._switch(self._was_on)

    @staticmethod
    def _switch(on: bool) -> bool:
        was_on: bool = pydevd.pydevd_sys_monitoring.suspend_current_thread_tracing()
        if on:
            pydevd.pydevd_sys_monitoring.resume_current_thread_tracing()
        return was_on
