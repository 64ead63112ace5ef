"""Every attribute of TensorFlow's or Keras' that we replace, so that it can be put back."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    ours: Any
    group: str


_patches: list[_Patch] = []


def replace(owner: Any, name: str, ours: Any, group: str = "") -> None:
    _patches.append(_Patch(owner, name, getattr(owner, name), ours, group))
    setattr(owner, name, ours)


def lift(but_for: Collection[str] = ()) -> None:
    """One that somebody else has since wrapped stays, since theirs would be lost with it."""
    for patch in reversed(_patches):
        if patch.group not in but_for and getattr(patch.owner, patch.name) is patch.ours:
            setattr(patch.owner, patch.name, patch.original)


def reapply() -> None:
    for patch in _patches:
        if getattr(patch.owner, patch.name) is patch.original:
            setattr(patch.owner, patch.name, patch.ours)


def forget() -> None:
    lift()
    _patches.clear()
