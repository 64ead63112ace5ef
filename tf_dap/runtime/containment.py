"""A fault of ours is reported once and never reaches the user's program."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from tf_dap.hosts.host import Host


def report_fault(host: Host, while_doing: str, error: Exception) -> None:
    places = " < ".join(
        f"{place.filename}:{place.lineno}" for place in traceback.extract_tb(error.__traceback__)[:-4:-1]
    )
    host.say_once(f"Internal error while {while_doing}: {error!r} at {places}")


@contextlib.contextmanager
def contained(host: Host, while_doing: str) -> Iterator[None]:
    try:
        yield
    except host.interruptions:
        raise
    except Exception as error:
        report_fault(host, while_doing, error)
