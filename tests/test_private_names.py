"""These fail first when TensorFlow or pydevd changes what tf-dap stands on."""

import re
from pathlib import Path

import pytest

import tf_dap
from support.client import TF_DAP
from support.terminal import typed

pytestmark = pytest.mark.core

PACKAGE = Path(tf_dap.__file__).parent


@pytest.mark.parametrize("package", ["tf_internals", "hosts.debugpy"])
def test_every_required_name_is_there(session, program, package):
    check = program(f"""
        from tf_dap import private_names
        from tf_dap.{package} import required

        result = private_names.missing(required.NAMES, getattr(required, "PACKAGE", ""))
    """)
    assert session.run(check)["result"] == []


def test_debugpy_still_has_what_makes_its_start_quicker(session, program):
    check = program("""
        import inspect, os, pathlib
        from debugpy.common import log

        launcher = pathlib.Path(f"/proc/{os.getppid()}/cmdline").read_text()
        result = "quick_start.py" in launcher, "describe_environment" in inspect.getsource(log)
    """)
    assert session.run(check)["result"] == [True, True]


def test_only_one_package_imports_tensorflows_private_modules():
    private = re.compile(r"^\s*(from|import) tensorflow\.(python|core)\b", re.MULTILINE)
    users = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py") if private.search(path.read_text())}
    assert users == {"tf_internals"}


def test_a_missing_name_is_reported_once_and_the_program_goes_on(program):
    future = program(
        """
        from tf_dap.tf_internals import required

        required.NAMES["eager.context"].append("gone_in_this_version")
        import tensorflow as tf

        print("result", int(tf.function(lambda x: x + 1)(1)))
        """,
        imports="",
    )
    status, output = typed([*TF_DAP, "run", future.path])
    assert status == 0
    assert output.count("has no eager.context.gone_in_this_version") == 1
    assert "tf-dap supports TensorFlow 2.16 to" in output
    assert "result 2" in output


def test_an_ops_position_follows_from_its_id(session, program):
    counting = program("""
        from tf_dap.tf_internals import sessions

        graph = tf.function(lambda x: x + 1).get_concrete_function(tf.constant(1)).graph
        result = [sessions.position(op) for op in graph.get_operations()]
    """)
    assert session.run(counting)["result"] == [0, 1, 2, 3]
