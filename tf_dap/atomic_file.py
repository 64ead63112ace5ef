"""Writes a file so that a reader sees all of the old one or all of the new one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path, permissions: int = 0o666, durable: bool = True) -> Iterator[IO[bytes]]:
    """Give a file that takes the place of `path` when the block ends. If the block fails, `path` stays as it was.

    `durable` waits for the disk first, so that the same holds after a power cut.
    """
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, permissions)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
