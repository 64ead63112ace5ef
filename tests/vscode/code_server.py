"""Runs code-server on loopback, with one extension and none of the user's settings."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from .programs import require, run

START_TIMEOUT_S = 60
SETTINGS = {
    "chat.disableAIFeatures": True,
    "debug.openDebug": "openOnDebugBreak",
    "editor.minimap.enabled": False,
    "extensions.autoCheckUpdates": False,
    "extensions.ignoreRecommendations": True,
    "git.enabled": False,
    "json.schemaDownload.enable": False,
    "remote.autoForwardPorts": False,
    "telemetry.telemetryLevel": "off",
    # The default renderer draws on a canvas, from which a test cannot read text.
    "terminal.integrated.gpuAcceleration": "off",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
}


@contextlib.contextmanager
def serve(vsix: Path, home: Path, python: Path) -> Iterator[str]:
    """Yield the URL of a server that has `vsix` installed and `python` first on its PATH."""
    program = require(
        os.environ.get("CODE_SERVER", "code-server"),
        "Install conda-forge's code-server, and put it on PATH or set CODE_SERVER to its path.",
    )
    env = _environment(home, first_on_path=[python.parent, program.parent])
    (home / "data/User").mkdir(parents=True)
    (home / "data/User/settings.json").write_text(json.dumps(SETTINGS))
    (home / "config.yaml").write_text("auth: none\ncert: false\nbind-addr: 127.0.0.1:0\n")
    command = [
        str(program),
        f"--config={home / 'config.yaml'}",
        f"--user-data-dir={home / 'data'}",
        f"--extensions-dir={home / 'extensions'}",
    ]
    run(*command, "--install-extension", vsix, cwd=home, env=env)

    off = ["telemetry", "update-check", "workspace-trust", "proxy"]
    log = home / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command + [f"--disable-{feature}" for feature in off],
            cwd=home,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield _wait_for_url(server, log)
    finally:
        # The group, because the program is a script that starts the real server.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait(30)


def _environment(home: Path, first_on_path: list[Path]) -> dict[str, str]:
    # code-server lets PORT and CODE_SERVER_HOST override its address.
    dropped = ("CODE_SERVER", "PORT", "PYTHONPATH", "VSCODE_", "XDG_")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(dropped)},
        "HOME": str(home),
        # conda-forge's script runs the first node on PATH, and needs the one beside it.
        "PATH": os.pathsep.join([*map(str, first_on_path), os.environ["PATH"]]),
        "EXTENSIONS_GALLERY": "{}",
        # Keeps VS Code from replacing this PATH with a login shell's.
        "VSCODE_CLI": "1",
    }


def _wait_for_url(server: subprocess.Popen[bytes], log: Path) -> str:
    deadline = time.monotonic() + START_TIMEOUT_S
    while not (found := re.search(r"listening on (http://127\.0\.0\.1:\d+/)", log.read_text())):
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"code-server did not start:\n{log.read_text()}")
        time.sleep(0.1)
    return found[1]
