"""Plans and stretches that are made once, even under threads, and released together."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tf_dap.tf_internals import execution
from tf_dap.walk.stretch import Stretch

T = TypeVar("T")


class Cache:
    def __init__(self) -> None:
        self._cache: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def cached(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._cache:
            with self._lock:
                if key not in self._cache:
                    self._cache[key] = make()
        made: T = self._cache[key]
        return made

    def own(self, made: object) -> None:
        """Keep it until the release."""
        self._cache[id(made)] = made

    def release(self) -> None:
        for name in {made.name for made in list(self._cache.values()) if isinstance(made, Stretch)}:
            execution.unregister(name)
        self._cache.clear()
