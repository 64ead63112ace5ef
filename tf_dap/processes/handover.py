"""What a child process is told about the run, and the environment variables that carry it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import NamedTuple

_VARIABLE = "TF_DAP_HANDOVER"
VARIABLES = (_VARIABLE, "PYTHONPATH")
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class LeaderAddress(NamedTuple):
    """Where the leader listens on loopback, and the key that both sides must prove to have."""

    pid: int
    port: int
    key: str


class Handover(NamedTuple):
    """All that a child needs to be checked as its parent is."""

    leader: LeaderAddress
    # These two make a `Filters`, which is slow to import.
    filter_settings: Mapping[str, str]
    ignored: str
    report_folder: str | None
    findings_file: str | None = None  # under `tf-dap check`

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The variables to set on top of a child's `environment`, so that Python runs our `sitecustomize`."""
        search_path = [_STARTUP_FOLDER, *_users_search_path(environment)]
        return {_VARIABLE: json.dumps(self), "PYTHONPATH": os.pathsep.join(search_path)}


_received: Handover | None = None


def receive() -> Handover:
    """Take the handover out of this process's environment, which is then what a plain run would have."""
    global _received
    search_path = _users_search_path(os.environ)
    if search_path:
        os.environ["PYTHONPATH"] = os.pathsep.join(search_path)
    else:
        os.environ.pop("PYTHONPATH", None)
    leader, *settings = json.loads(os.environ.pop(_VARIABLE))
    _received = Handover(LeaderAddress(*leader), *settings)
    return _received


def received() -> Handover | None:
    """The handover that this process was started with, if it is the child of a checked run."""
    return _received


def _users_search_path(environment: Mapping[str, str]) -> list[str]:
    """The folders on PYTHONPATH, without the one that holds our `sitecustomize`."""
    search_path = environment.get("PYTHONPATH")
    if not search_path:
        return []
    return [folder for folder in search_path.split(os.pathsep) if folder != _STARTUP_FOLDER]
