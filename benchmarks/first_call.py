"""The time and the memory that a large graph's first call takes, as ratios to a run with no debugger. Linux only.

`bert` needs `pip install 'transformers<5'`, and is debugged with `justMyCode` off.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("TF_DAP_TEST_PATIENCE", "900")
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


def measure(arguments, mode):
    return json.loads(debugged(arguments, *MODES[mode]) if MODES.get(mode) else plain(arguments))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="variables:50,variables:500,variables:5000,layers:500,bert:12")
    parser.add_argument("--modes", default=",".join(MODES))
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    for model in options.models.split(","):
        arguments, modes = model.split(":"), ["plain", *options.modes.split(",")]
        rounds = [{mode: measure(arguments, mode) for mode in modes} for _ in range(options.rounds)]
        medians = {
            mode: [*map(statistics.median, zip(*(each[mode] for each in rounds), strict=True))] for mode in modes
        }
        seconds, megabytes = medians.pop("plain")
        print(f"{model}: plain takes {seconds:.1f} s and {megabytes:.0f} MB")
        for mode, (time, memory) in medians.items():
            print(f"  {mode:12}time {time / seconds:.2f}x   memory {memory / megabytes:.2f}x", flush=True)


if __name__ == "__main__":
    main()
