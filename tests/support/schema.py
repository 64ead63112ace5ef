"""Checks messages against the DAP schema, of which debugpy ships a copy."""

import functools
import importlib.util
import json
from pathlib import Path

import jsonschema

_FILE = Path(importlib.util.find_spec("debugpy").origin).parent.joinpath(
    "_vendored", "pydevd", "_pydevd_bundle", "_debug_adapter", "debugProtocol.json"
)
DEFINITIONS = json.loads(_FILE.read_text(encoding="utf-8"))["definitions"]


@functools.cache
def _validator(name):
    return jsonschema.Draft4Validator({"$ref": f"#/definitions/{name}", "definitions": DEFINITIONS})


def violations(message):
    kind = message["type"].capitalize()
    subject = message.get("command") or message["event"]
    name = f"{subject[0].upper()}{subject[1:]}{kind}"
    if message.get("success") is False:
        name = "ErrorResponse"
    errors = _validator(name if name in DEFINITIONS else kind).iter_errors(message)
    return [f"{name}{list(error.absolute_path)}: {error.message}" for error in errors]
