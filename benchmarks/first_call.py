"""The first call of a large graph, its later calls and its memory, as ratios to a run with no debugger. Linux only."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.client import DEBUGPY, QUIET, TF_DAP, Client
from support.session import Program

PROGRAM = Program(Path(__file__).with_name("large_models.py"))
MODES = {  # adapter, condition, filter
    "plain_again": None,  # it shows the noise
    "debugpy": (DEBUGPY, None, None),
    "idle": (TF_DAP, None, None),
    "condition": (TF_DAP, "tf.reduce_max(output) > 1e9", None),
    "nan": (TF_DAP, None, "tf_nan_inf"),
    "op_errors": (TF_DAP, None, "tf_op_error"),
}


def plain(arguments):
    command = [sys.executable, PROGRAM.path, *arguments]
    return subprocess.run(command, env=os.environ | QUIET, capture_output=True, text=True, check=True).stdout


def debugged(arguments, adapter, condition, chosen_filter):
    with Client(adapter) as client:
        client.initialize()
        options = {"justMyCode": arguments[0] != "bert", "console": "internalConsole", "env": QUIET}
        client.send("launch", program=str(PROGRAM.path), args=arguments, **options)
        client.event("initialized")
        client.set_breakpoints(
            PROGRAM.path, [{"line": PROGRAM.marks["watch"], "condition": condition}] * bool(condition)
        )
        client.request("setExceptionBreakpoints", filters=[chosen_filter] * bool(chosen_filter))
        client.request("configurationDone")
        assert client.next_stop() is None and "Internal error" not in client.output(), client.output()
    return client.output("stdout")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="variables:50,variables:500,variables:5000,layers:500,bert:12")
    parser.add_argument("--modes", default=",".join(MODES))
    options = parser.parse_args()
    for model in options.models.split(","):
        arguments = model.split(":")
        first, later, memory = base = json.loads(plain(arguments))
        print(f"{model}: plain takes {first:.1f} s, then {later * 1000:.1f} ms, and {memory:.0f} MB", flush=True)
        for mode in options.modes.split(","):
            found = json.loads(debugged(arguments, *MODES[mode]) if MODES[mode] else plain(arguments))
            first, later, memory = (ours / theirs for ours, theirs in zip(found, base, strict=True))
            print(f"  {mode:12}first {first:.2f}x   later {later:.2f}x   memory {memory:.2f}x", flush=True)


if __name__ == "__main__":
    main()
