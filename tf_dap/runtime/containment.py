"""A fault of ours is reported once and never reaches the user's program."""

from __future__ import annotations

import traceback

from tf_dap.hosts.host import Host


def report_fault(host: Host, while_doing: str, error: Exception) -> None:
    places = " < ".join(
        f"{place.filename}:{place.lineno}" for place in traceback.extract_tb(error.__traceback__)[:-4:-1]
    )
    host.say_once(f"Internal error while {while_doing}: {error!r} at {places}")


class contained:
    """A class, because every graph call enters it and a generator is slower."""

    def __init__(self, host: Host, while_doing: str) -> None:
        self._host = host
        self._while_doing = while_doing

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, self._host.interruptions):
            return False
        report_fault(self._host, self._while_doing, error)
        return True
