"""Writes a workspace's launch.json."""

import json
from pathlib import Path

MANIFEST = Path(__file__).resolve().parents[2] / "vscode-extension/package.json"


def write_launch_json(workspace: Path, **options: object) -> None:
    """Write the extension's initial configuration, with `options` added."""
    (debugger,) = json.loads(MANIFEST.read_text())["contributes"]["debuggers"]
    (initial,) = debugger["initialConfigurations"]
    launch = {"version": "0.2.0", "configurations": [initial | options]}
    (workspace / ".vscode").mkdir(exist_ok=True)
    (workspace / ".vscode/launch.json").write_text(json.dumps(launch))
