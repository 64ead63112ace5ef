"""Sends DAP messages from inside the program, through pydevd's own connection."""

from __future__ import annotations

from typing import Any

from _pydevd_bundle._debug_adapter import pydevd_base_schema
from _pydevd_bundle.pydevd_comm_constants import CMD_RETURN
from _pydevd_bundle.pydevd_net_command import NetCommand


def response(request: Any, body: dict[str, Any], failure: str | None = None) -> Any:
    """pydevd's schema classes turn object ids in the body into DAP's small integers."""
    fields = {"body": body} if failure is None else {"body": body, "success": False, "message": failure}
    return NetCommand(CMD_RETURN, 0, pydevd_base_schema.build_response(request, kwargs=fields), is_json=True)


def plain_response(request: dict[str, Any], body: dict[str, Any], failure: str | None) -> Any:
    outcome = {"success": True} if failure is None else {"success": False, "message": failure}
    message = {"type": "response", "request_seq": request["seq"], "command": request["command"], "body": body}
    return NetCommand(CMD_RETURN, 0, {**message, **outcome}, is_json=True)


def event(name: str, body: dict[str, Any]) -> Any:
    return NetCommand(CMD_RETURN, 0, {"type": "event", "event": name, "body": body}, is_json=True)
