"""What tf-dap logs inside the program goes to the `logToFile` log, and nowhere else."""

import os

from support.client import TF_DAP, Client
from support.terminal import typed

LOGGING = """
    import logging

    logging.basicConfig(level=logging.DEBUG)
    ours = logging.getLogger("tf_dap.engine")
    ours.debug("a decision")
    ours.error("a fault")
    logging.getLogger("program").debug("enabled: %s", ours.isEnabledFor(logging.ERROR))
"""


def test_with_no_log_no_record_is_made(program):
    assert typed([*TF_DAP, "run", program(LOGGING, imports="").path]) == (0, "DEBUG:program:enabled: False\n")


def test_the_log_has_the_programs_records_among_the_messages(program, tmp_path):
    with Client(env=os.environ | {"TMPDIR": str(tmp_path)}) as client:
        client.launch(program=str(program(LOGGING, imports="").path), logToFile=True)
        assert client.next_stop() is None
    assert client.output("stdout", "stderr") == "DEBUG:program:enabled: True\n"
    (log,) = tmp_path.glob("tf-dap-*.log")
    parts = ['"launch"', "starting under DebugpyHost", "DEBUG tf_dap.engine: a decision", "a fault", '"terminated"']
    positions = [log.read_text().index(part) for part in parts]
    assert positions == sorted(positions)
