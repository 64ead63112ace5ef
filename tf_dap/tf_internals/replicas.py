"""The replicas of MirroredStrategy, which traces each on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from tensorflow.python.distribute import mirrored_run, values

from tf_dap import patches

_Thread = mirrored_run._MirroredReplicaThread
_INHERITED = "_tf_dap_inherited"


def current() -> tuple[int, str] | None:
    """The number and device of the replica that is being traced."""
    thread: Any = threading.current_thread()
    return (thread.replica_id_in_sync_group, thread.devices[thread.replica_id]) if isinstance(thread, _Thread) else None


def component_of(variable: object) -> int | None:
    """Which of a distributed variable's copies belongs to the replica that is being traced."""
    thread: Any = threading.current_thread()
    is_shared = isinstance(thread, _Thread) and issubclass(type(variable), values.DistributedVariable)
    return thread.replica_id if is_shared else None


def hand_down(value: Callable[[], object]) -> None:
    """Call `value` on each thread that starts a replica. `inherited` gives the result on the replica's thread."""
    initialize = _Thread.__init__

    def initialize_and_inherit(thread: object, *args: object, **kwargs: object) -> None:
        initialize(thread, *args, **kwargs)
        setattr(thread, _INHERITED, value())

    patches.replace(_Thread, "__init__", initialize_and_inherit)


def inherited() -> Any:
    return getattr(threading.current_thread(), _INHERITED, None)
