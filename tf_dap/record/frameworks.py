"""Tells the machinery that builds graphs from the code that people debug."""

from __future__ import annotations

import sys

_PACKAGES = frozenset(
    {"tensorflow", "keras", "tf_keras", "numpy", "absl", "google", "optree", "wrapt", "ml_dtypes", "gast"}
    | (sys.stdlib_module_names - {"types"})  # SimpleNamespace holds the user's values
)


def is_framework_module(name: object) -> bool:
    return isinstance(name, str) and name.partition(".")[0] in _PACKAGES
