"""Walks up stacks in which real frames and shadow frames mix."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TypeAlias

from tf_dap.frames.shadow import ShadowFrame

Frame: TypeAlias = FrameType | ShadowFrame

OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def frames_from(frame: Frame | None) -> Iterator[Frame]:
    """Yield a frame and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def first_foreign_frame() -> FrameType | None:
    """The innermost frame of the calling thread that is not tf-dap's."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_filename.startswith(OWN_FOLDER) or frame.f_globals is vars(contextlib)):
        frame = frame.f_back
    return frame
