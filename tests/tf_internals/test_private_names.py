"""These fail first when TensorFlow, pydevd or Python changes a private name that tf-dap stands on."""

import subprocess
import sys
from pathlib import Path

import pytest

import tf_dap
from support import private_uses
from support.client import TF_DAP
from support.terminal import typed
from tf_dap.hosts.debugpy import required as debugpy_names
from tf_dap.hosts.pycharm import required as pycharm_names
from tf_dap.processes import launches
from tf_dap.tf_internals import required as tensorflow_names
from tf_dap.util import private_names

pytestmark = pytest.mark.core

PACKAGE = Path(tf_dap.__file__).parent


def assert_listed(uses, required):
    assert uses
    advice = private_uses.unlisted(uses, required)
    assert not advice, "\n".join([f"In {required.__name__}:", *advice, "Use NAMES only for what start-up must check."])


def test_every_private_name_of_tensorflow_is_listed():
    uses = private_uses.uses_in(PACKAGE, private_uses.TENSORFLOW)
    assert_listed([use for use in uses if use.file.startswith("tf_internals/")], tensorflow_names)


@pytest.mark.parametrize(("required", "other_host"), [(debugpy_names, "pycharm"), (pycharm_names, "debugpy")])
def test_every_private_name_of_pydevd_is_listed(required, other_host):
    uses = []
    for use in private_uses.uses_in(PACKAGE, private_uses.PYDEVD):
        if use.file.startswith((f"hosts/{other_host}/", "hosts/terminal/")):
            continue
        if use.file.startswith("hosts/") or not use.has_unknown_owner:  # elsewhere, such an owner is not pydevd's
            uses.append(use)
    assert_listed(uses, required)


def is_accounted_for_outside_tf_internals(use):
    """Whether a use is of a debugger's private name or of Python's, which other tests check."""
    if not use.has_unknown_owner:
        return False
    attribute = use.name.removeprefix(".")
    is_pythons = any(attribute in names for names in private_names.OF_PYTHON.values())
    return is_pythons or use.file.startswith("hosts/")


def test_only_one_package_uses_tensorflows_private_names():
    strays = []
    for use in private_uses.uses_in(PACKAGE, private_uses.TENSORFLOW):
        if not use.file.startswith("tf_internals/") and not is_accounted_for_outside_tf_internals(use):
            strays.append(f"{use.file}:{use.line}: move the use of {use.name} to tf_internals")
    advice = "A private name of Python's own library goes into OF_PYTHON, in util/private_names.py."
    assert not strays, "\n".join([*strays, advice])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork_exec")
def test_python_has_every_listed_name():
    assert private_names.missing(private_names.OF_PYTHON) == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork_exec")
def test_subprocess_still_starts_a_child_through_the_name_that_is_hooked(monkeypatch):
    """`launches.py` passes over a name that is missing, so children would go unchecked without a word."""
    hooked = launches._FORK_EXEC_ALIAS
    original = getattr(subprocess, hooked.name)
    seen = []

    def note_and_launch(*args):
        seen.append((args[hooked.command], args[hooked.environment]))
        return original(*args)

    monkeypatch.setattr(subprocess, hooked.name, note_and_launch)
    subprocess.run(["sh", "-c", ":"], env={"NAME": "value"}, check=True)
    assert seen == [(["sh", "-c", ":"], [b"NAME=value"])]


def test_an_unlisted_name_is_found_however_it_is_reached(tmp_path):
    lines = [
        "from tensorflow.python.framework import ops as core",
        "graph = core.Graph",
        "graph.by_alias, core.EagerTensor",
        "patches.replace(core, 'by_string', None)",
        "tensor._by_dot, tensor._shape, getattr(tensor, '_by_getattr'), vars(tensor).get('_by_dict')",
    ]
    (tmp_path / "new.py").write_text("\n".join(lines))
    on_instances = "ON_INSTANCES, under the kind of object that has it"
    assert private_uses.unlisted(private_uses.uses_in(tmp_path, private_uses.TENSORFLOW), tensorflow_names) == [
        *(f'new.py:5: add "_by_{way}" to {on_instances}' for way in ("dict", "dot", "getattr")),
        'new.py:3: add "by_alias" to IN_TESTS["tensorflow.python.framework.ops.Graph"]',
        'new.py:4: add "by_string" to IN_TESTS["tensorflow.python.framework.ops"]',
    ]


def test_tensorflow_has_every_listed_name(session, program):
    check = program("""
        import contextlib, keras, tf_keras
        from tf_keras.src.engine import base_layer_utils
        from private_uses import absent
        from tensorflow.python.ops import script_ops
        from tf_dap.tf_internals import required

        compiled, compiled_in_2 = keras.Sequential(), tf_keras.Sequential()
        for model in (compiled, compiled_in_2):
            model.compile(metrics=["mae"])
        with tf.Graph().as_default() as graph:
            symbolic, in_graph = tf.constant(1), tf.compat.v1.Variable(1, use_resource=False)
            monitored = tf.compat.v1.train.MonitoredSession()
        with contextlib.closing(monitored), contextlib.closing(tf.compat.v1.Session(graph=graph)) as plain:
            array = tf.TensorArray(tf.int32, 1)
            result = absent(required, {
                "Dataset": tf.data.Dataset.range(1),
                "ShuffleDataset": tf.data.Dataset.range(1).shuffle(1),
                "EagerFunc": script_ops.EagerFunc(print, [], False),
                "EagerTensor": tf.constant(1),
                "Function": tf.function(lambda: None),
                "GradientTape": tf.GradientTape(),
                "Graph": graph,
                "Module": tf.Module(),
                "MonitoredSession": monitored,
                "OpError": tf.errors.UnknownError(None, None, ""),
                "Operation": symbolic.op,
                "RefVariable": in_graph,
                "Session": plain,
                "SymbolicTensor": symbolic,
                "TensorArray": array,
                "TensorArray._implementation": array._implementation,
                "Variable": tf.Variable(1),
                "keras.Layer": keras.layers.Layer(),
                "keras.Loss": keras.losses.BinaryCrossentropy(),
                "keras.Model": compiled,
                "keras.Model._compile_metrics": getattr(compiled, "_compile_metrics", None),
                "keras.Variable": getattr(keras, "Variable", tf.Variable)(1.0),
                "keras softmax": keras.activations.softmax(tf.ones((1, 2))),
                "masked tensor": keras.layers.Masking()(tf.ones((1, 1, 1))),
                "numpy MT19937": np.random.MT19937(),
                "numpy RandomState": np.random.RandomState(),
                "tf_keras CallContext": base_layer_utils.call_context(),
                "tf_keras Layer": tf_keras.layers.Layer(),
                "tf_keras MetricsContainer": compiled_in_2.compiled_metrics,
                "tf_keras optimizers": tf_keras.src.optimizers.optimizer,
                "tf_keras backend": tf_keras.src.backend,
            })
        if not hasattr(keras, "ops"):  # TensorFlow 2.15's Keras is laid out as tf_keras is
            result = [name for name in result if not name.startswith("keras.")]
    """)
    assert session.run(check)["result"] == []


def test_debugpy_has_every_listed_name(session, program):
    check = program("""
        from _pydevd_bundle import pydevd_breakpoints, pydevd_constants, pydevd_suspended_frames
        from private_uses import absent
        from tf_dap.hosts.debugpy import required

        db = pydevd_constants.get_global_debugger()
        result = absent(required, {
            "LineBreakpoint": pydevd_breakpoints.LineBreakpoint(1, 1, None, "None", None),
            "_ObjectVariable": pydevd_suspended_frames._ObjectVariable(db, "x", 1, lambda variable: None),
        })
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
    assert "tf-dap supports TensorFlow 2.15 to" in output
    assert "result 2" in output


def test_an_ops_position_follows_from_its_id(session, program):
    counting = program("""
        from tf_dap.tf_internals import sessions

        graph = tf.function(lambda x: x + 1).get_concrete_function(tf.constant(1)).graph
        result = [sessions.op_number(op) for op in graph.get_operations()]
    """)
    assert session.run(counting)["result"] == [0, 1, 2, 3]
