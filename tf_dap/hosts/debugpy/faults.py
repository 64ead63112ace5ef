"""The two exception filters, which pydevd does not know, and stops that it reports as exceptions."""

from __future__ import annotations

from typing import Any

from _pydevd_bundle import pydevd_frame_utils

from tf_dap.source_map.breakpoints import FaultFilters


def filters_in(arguments: dict[str, Any]) -> FaultFilters:
    """Of a setExceptionBreakpoints request."""
    options = [option for option in arguments.get("filterOptions") or () if isinstance(option, dict)]
    chosen = dict.fromkeys(map(str, arguments.get("filters") or ()), "")
    chosen.update({str(option.get("filterId")): str(option.get("condition") or "") for option in options})
    return FaultFilters(
        "tf_nan_inf" in chosen, "tf_op_error" in chosen, chosen.get("tf_nan_inf", ""), chosen.get("tf_op_error", "")
    )


def install() -> None:
    """pydevd takes an exception's name and text from a traceback, and a fault in a graph has none."""
    list_frames = pydevd_frame_utils.create_frames_list_from_frame

    def list_frames_with_fault(frame: Any) -> Any:
        frames = list_frames(frame)
        if fault := getattr(frame, "fault", None):
            frames.exc_type, frames.exc_desc = (
                type(fault.title, (Exception,), {"__module__": "builtins"}),
                fault.description,
            )
        return frames

    pydevd_frame_utils.create_frames_list_from_frame = list_frames_with_fault
