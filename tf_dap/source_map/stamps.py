"""Tells whether a source file has been edited since it was traced."""

from __future__ import annotations

import os
import zlib
from pathlib import Path

EDITED = "{} has been edited since it was traced. The graph runs the old code, so lines may not match. Start again."


def stamp_of(path: str) -> int | None:
    try:
        return zlib.crc32(Path(path).read_bytes())
    except (OSError, ValueError):
        return None


def edit_notice(path: str, stamp: int | None) -> str | None:
    is_edited = stamp is not None and stamp_of(path) not in (stamp, None)
    return EDITED.format(os.path.basename(path)) if is_edited else None
