"""Finds and runs the outside programs that these tests need."""

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest


def require(name: str, advice: str) -> Path:
    """Fail, not skip: a run without the program must not look like a pass."""
    found = shutil.which(name)
    if found is None:
        pytest.fail(f"The VS Code tests need {name}, which was not found. {advice}", pytrace=False)
    return Path(found).absolute()


def run(*command: str | Path, cwd: Path, env: Mapping[str, str] | None = None) -> str:
    """Return the command's output, or fail with it."""
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=900, check=False)
    if done.returncode:
        shown = " ".join(map(str, command))
        pytest.fail(f"{shown} failed:\n{done.stdout}{done.stderr}", pytrace=False)
    return done.stdout
