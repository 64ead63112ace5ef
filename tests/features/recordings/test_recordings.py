"""`tfd.save` writes a call, and it opens with the same values, without its program, and safely."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework import function_pb2

from support.in_process import script
from support.paths import TESTS
from support.session import Program
from tf_dap.features.recordings import archive, tensors
from tf_dap.features.recordings.archive import BadRecording
from tf_dap.source_map.snapshots import NotAvailable, Refused

SAMPLES = TESTS / "stored"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "call.tfdap"


def saved(engine, written, path, *marks, expressions=(), **options):
    """Save at the first stop, and give the expressions' values there."""

    def save(stop):
        stop.raw(f"tfd.save({str(path)!r})") if not engine.outcome.stops else None
        stop.arm()
        return [stop[each] for each in expressions]

    return engine.run(written, *marks, on_stop=save, **options).stops[0]


def values_in(engine, written, path, expressions):
    return engine.open(path, written, on_stop=lambda stop: [stop[each] for each in expressions]).stops[0]


def test_values_of_every_kind_come_back(engine, program, path):
    written = program("""
        import collections, dataclasses, enum
        Pair, Mode = collections.namedtuple("Pair", "left right"), enum.Enum("Mode", "FAST")

        @dataclasses.dataclass
        class Settings:
            rate: float
            table: dict

        settings, big = Settings(0.5, {"a": [1, (2, 3)], (4, 5): 6}), tf.constant(np.arange(5000.0))
        raw = b"x"
        half = tf.Variable([1.5], dtype=tf.bfloat16, name="half")

        @tf.function
        def step(ragged, sparse, words):
            pair, mode, array = Pair(ragged * 2, big[:2]), Mode.FAST, np.arange(3)
            odd = [float("nan"), 10**30, 1j, slice(1, None), range(3), tf.float16, ragged.shape, np.float32(2), {1}]
            written = tf.TensorArray(tf.float32, 2).write(0, settings.rate)
            half.assign_add([1.0], name=None if len(raw.strip()) else "empty")
            return pair, written.read(0), tf.sparse.to_dense(sparse), words  # @here

        step(tf.ragged.constant([[1], [2, 3]]), tf.sparse.eye(2), tf.constant(["é", ""]))
    """)
    expressions = ["pair.left", "pair.right", "sparse", "words", "array", "repr(odd)", "written.read(0)", "big[-1]"]
    expressions += ["tf.cast(half, tf.float32)", "half.name", "settings.rate", "settings.table", "type(pair).__name__"]
    expressions += ["type(settings).__name__", "raw"]
    live = saved(engine, written, path, "here", expressions=expressions)
    assert values_in(engine, written, path, expressions) == live
    assert values_in(engine, written, path, ["repr(mode)", "repr(settings)"]) == ["<Mode.FAST>", "<Settings>"]


KERAS = """
    import keras
    keras.utils.set_random_seed(0)

    class Block(keras.layers.Layer):
        def build(self, shape):
            self.dense, self.drop = keras.layers.Dense(4), keras.layers.Dropout(0.3)

        def call(self, x, training=False):
            hidden = self.drop(self.dense(x), training=training)  # @dense
            return tf.tanh(hidden) * tf.math.log(x[:, :1])  # @log

    model = keras.Sequential([keras.Input((3,)), Block(name="block"), keras.layers.Dense(1)])
    model.compile("adam", "mse", jit_compile=JIT, steps_per_execution=STEPS)
    x = np.random.default_rng(0).uniform(1, 2, (48, 3)).astype("float32")
    x[41, 0] = -1
    model.fit(x, x[:, :1], batch_size=8, shuffle=False, verbose=0)
"""


@pytest.mark.parametrize(("jit", "steps"), [(False, 1), (True, 1), (False, 2)])
def test_a_keras_fault_has_its_weights_gradients_and_lead_up(engine, program, path, jit, steps):
    written = program(KERAS.replace("JIT", str(jit)).replace("STEPS", str(steps)))
    expressions = ["hidden", "self.dense.kernel", "self.dense.units", "tfd.grad(hidden)", "tfd.lead_up()"]
    expressions += ["tfd.grad(self.dense.kernel)", "repr(tfd.health())", "self.trainable_variables[0]"]
    live = saved(engine, written, path, nan=True, expressions=expressions)
    assert values_in(engine, written, path, expressions) == live
    assert live[4]["call number"] == ([1, 2, 3, 4, 5] if steps == 1 else [1, 2]) and np.isfinite(live[4]["loss"]).all()

    def on_stop(stop):
        with pytest.raises(NotAvailable, match="holds no code"):
            stop.raw("self.dense(x)")
        stop.back() if not engine.outcome.stops else None
        return stop.mark, stop.fault and stop.fault.split()[1]

    assert engine.open(path, written, on_stop=on_stop).stops == [("log", "Log"), ("dense", None), ("log", "Log")]


LOOP = """
    w = tf.Variable(1.0)

    @tf.function
    def step(x):
        x = x * w  # @first
        for _ in tf.range(2):
            x = x - 2.0  # @lower
        root = tf.sqrt(x)  # @root
        w.assign(root)  # @write
        return root + 1.0  # @last

    step(tf.constant(3.0))
"""


def test_it_steps_on_past_the_stop_to_the_end_of_the_call(engine, program, path):
    written = program(LOOP)
    saved(engine, written, path, "first")
    seen = engine.open(path, written, "lower", "write", on_stop=script(*["continue x"] * 3, "next", "next", "continue"))
    assert seen.stops == [("first", 3.0), ("lower", 3.0), ("lower", 1.0), "write", "last", "last"]
    assert any("end of the recording" in line for line in seen.said)


def test_a_fix_can_be_tried_in_it_and_the_edits_of_the_run_are_kept(engine, program, path):
    written = program(LOOP)

    def edit_and_save(stop):
        stop.run("x = x + 0.5") if stop.mark == "lower" else stop.raw(f"tfd.save({str(path)!r})")
        stop.arm("root") if stop.mark == "lower" else None

    engine.run(written, "lower", on_stop=edit_and_save)
    actions = "rcontinue x", lambda stop: stop.run("x = x + 9.5"), "continue root, w"
    seen = engine.open(path, written, "lower", "last", on_stop=script(*actions))
    assert seen.stops == [("root", -0.5), "lower", ("last", [3.0, 3.0])]


def test_an_op_error_is_its_end(engine, program, path):
    written = program("""
        @tf.function
        def pick(table, at):
            at = at + 1  # @add
            found = tf.gather(table, at)  # @gather
            return found  # @last

        pick(tf.range(3), tf.constant(2))
    """)
    saved(engine, written, path, op_errors=True)
    assert engine.open(path, written, "last", on_stop=script("next", "continue")).stops == ["gather", "gather"]
    fix = script("back at", lambda stop: stop.run("at = at - 1"), "continue found")
    assert engine.open(path, written, "last", on_stop=fix).stops == [("gather", 3), "add", ("last", 2)]


def test_results_of_files_python_and_tables_are_recorded_and_none_of_those_ops_runs(engine, program, path, tmp_path):
    (tmp_path / "in.txt").write_text("abc")
    written = program(f"""
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["abc"], [7]), -1)

        @tf.function
        def step(pattern):
            text = tf.io.read_file(tf.io.matching_files(pattern)[0])  # @first
            code = tf.numpy_function(lambda n: n + 1, [table.lookup(text)], tf.int32)
            tf.io.write_file("{tmp_path}/out.txt", text)
            code = code * 2  # @here
            later = tf.io.read_file(pattern)
            tf.print(later, output_stream="file://{tmp_path}/printed.txt")
            return later, code  # @last

        step(tf.constant("{tmp_path}/in.txt"))
    """)
    saved(engine, written, path, "here")
    for name in ("out.txt", "printed.txt"):
        (tmp_path / name).unlink()
    (tmp_path / "in.txt").write_text("secret")
    actions = "rcontinue text, code", "continue", "continue later, code"
    seen = engine.open(path, written, "last", on_stop=script(*actions))
    assert seen.stops[0] == ("here", [b"abc", 8]) and seen.stops[2][1] in (["unknown", 16], [b"abc", 16])
    assert not list(tmp_path.glob("[op]*.txt"))


def rewritten(path, change):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, data in members.items():
            file.writestr(name, data)


def test_an_op_that_was_put_in_afterwards_is_not_run(engine, program, path, tmp_path):
    (secret := tmp_path / "secret").write_text("s")
    written = program(f"""
        @tf.function
        def step(name):
            for _ in tf.range(1):
                name = tf.strings.strip(name)
            return name  # @here

        step(tf.constant("{secret}"))
    """)
    saved(engine, written, path, "here")

    def plant(members):
        library = function_pb2.FunctionDefLibrary.FromString(members["functions.pb"])
        for function in library.function:
            for node in function.node_def:
                node.op = node.op.replace("StringStrip", "MatchingFiles")
                node.input[:] = [each.replace("StringStrip:output", "StringStrip:filenames") for each in node.input]
        members["functions.pb"] = library.SerializeToString()

    rewritten(path, plant)
    assert "not available" in values_in(engine, written, path, ["repr(name)"])[0]


def test_the_recorded_text_is_shown_if_the_file_has_changed(engine, program, path):
    written = program(LOOP)
    saved(engine, written, path, "root")
    text = written.path.read_text()

    def shown():
        return Path(engine.open(path, written, on_stop=lambda stop: stop.frame.f_code.co_filename).stops[0])

    written.path.write_bytes(text.replace("\n", "\r\n").encode())
    assert shown() == written.path
    written.path.write_text(f"\n{text}")
    assert (copy := shown()) != written.path and (copy.name, copy.read_text()) == (written.path.name, text)


def test_a_path_that_cannot_be_written_is_refused_and_leaves_nothing(engine, program, tmp_path):
    def save(stop):
        with pytest.raises(Refused, match="Cannot write"):
            stop.raw(f"tfd.save({str(tmp_path)!r})")

    written = program(LOOP)
    assert engine.run(written, "root", on_stop=save).stops == [None]
    assert not list(tmp_path.parent.glob(".*.partial"))


@pytest.mark.parametrize("content", [b"", b"a week's work", b"PK\5\6" + bytes(18)], ids=["empty", "text", "zip"])
def test_only_a_recording_is_replaced(engine, program, path, tmp_path, content):
    other = tmp_path / "other.tfdap"
    other.write_bytes(content)

    def save(stop):
        with pytest.raises(Refused, match="is no recording"):
            stop.raw(f"tfd.save({str(other)!r})")
        return [stop[f"tfd.save({str(path)!r})"] for _ in range(2)]

    seen = engine.run(program(LOOP), "root", on_stop=save)
    assert seen.stops == [[str(path)] * 2]
    assert f"the recording holds {archive.CONTENTS}" in seen.said
    assert other.read_bytes() == content
    assert path.stat().st_mode & 0o777 == 0o600


def test_tensors_that_no_proto_can_hold_come_back(engine, program, path, monkeypatch):
    monkeypatch.setattr(tensors, "MAX_PROTO_BYTES", 3)
    written = program("""
        small = tf.dtypes.experimental.float8_e5m2

        @tf.function
        def step(half, words, word, quantized, eighth):
            return half  # @here

        step(
            tf.constant([[1.5, -2.0]], tf.bfloat16),
            tf.constant([["é", ""], ["a\\0", "bc"]]),
            tf.constant("one word"),
            tf.constant([-3, 4], tf.qint8),
            tf.cast(0.5, small),
        )
    """)
    saved(engine, written, path, "here")
    assert not [
        name for name in zipfile.ZipFile(path).namelist() if name.startswith("tensors/") and name.endswith(".pb")
    ]
    expressions = [
        "half",
        "words",
        "word",
        "quantized.numpy()",
        "float(eighth)",
        "[t.dtype.name for t in (half, quantized, eighth)]",
    ]
    assert values_in(engine, written, path, expressions) == [
        [[1.5, -2.0]],
        [["é".encode(), b""], [b"a\0", b"bc"]],
        b"one word",
        [-3, 4],
        0.5,
        ["bfloat16", "qint8", "float8_e5m2"],
    ]


def test_the_contents_of_lists_and_optionals_are_measured():
    rows = tf.raw_ops.TensorListFromTensor(tensor=tf.ones((3, 5), tf.bfloat16), element_shape=[5])
    unwritten = tf.raw_ops.TensorListReserve(element_shape=-1, num_elements=2, element_dtype=tf.int64)
    optional = tf.raw_ops.OptionalFromValue(components=[rows])
    nested = tf.raw_ops.OptionalFromValue(components=[optional])
    variants = rows, unwritten, optional, nested, tf.raw_ops.OptionalNone()
    assert [tensors.size_with_contents(each) for each in variants] == [30, 0, 30, 30, 0]


def test_a_batch_in_an_optional_that_is_too_large_is_left_out(engine, program, path, monkeypatch):
    written = program("""
        @tf.function
        def step(batches):
            x, y = batches.get_next_as_optional().get_value()
            return x, y  # @here

        step(iter(tf.data.Dataset.from_tensors((tf.ones(20), 7))))
    """)
    saved(engine, written, path, "here")
    assert values_in(engine, written, path, ["y"]) == [7]
    monkeypatch.setattr(tensors, "MAX_PROTO_BYTES", 80)
    saved(engine, written, path, "here")
    assert "holds no tensor list or optional over" in values_in(engine, written, path, ["repr(y)"])[0]


def newer(members):
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | {"version": 99})


def pickled(members):
    members["tensors/0.npy"] = members["tensors/0.npy"].replace(b"'<f4'", b"'|O' ")


DAMAGE = {
    "newer format version 99": lambda path: rewritten(path, newer),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "no recording": lambda path: path.write_text("text"),
    "too large": lambda path: rewritten(path, lambda all: all.update(more=bytes(archive.MAX_PACKED_BYTES + 1))),
    "damaged.*array of numbers": lambda path: rewritten(path, pickled),
    "damaged.*functions.pb": lambda path: rewritten(path, lambda members: members.pop("functions.pb")),
    "damaged.*CRC": lambda path: path.write_bytes(path.read_bytes().replace(b"\0\0\x40\x40", b"\0\0\x40\x41")),
    "damaged.*JSON": lambda path: rewritten(path, lambda members: members.update({"recording.json": b"{"})),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_with_the_cause(engine, program, path, cause):
    written = program(LOOP)
    saved(engine, written, path, "root")
    DAMAGE[cause](path)
    with pytest.raises(BadRecording, match=cause):
        engine.open(path, written)


def test_the_sample_of_version_1_opens(engine):
    written = Program(SAMPLES / "recording_v1.py")
    actions = (
        "rcontinue gap, w, layer.rate, tfd.grad(w), tfd.lead_up()['result']",
        "rcontinue item",
        "back w",
        "continue",
    )
    seen = engine.open(SAMPLES / "recording_v1.tfdap", written, "add", on_stop=script(*actions))
    assert seen.stops[0] == ("root", [-1.0, 2.0, 0.5, "nan", [2.0, 1.0]])
    assert seen.stops[1:3] == [("add", 5), ("add", 2.0)]


def test_built_in_layers_keep_their_lines(engine, program, path):
    written = program("""
        import keras

        model = keras.Sequential([
            keras.layers.Rescaling(2.0),  # @first
            keras.layers.Lambda(
                lambda t: t + 1,
            ),
        ])
        model.compile("sgd", "mse")  # @compile
        model.evaluate(np.ones((1, 1)), np.zeros((1, 1)), verbose=0)
    """)
    saved(engine, written, path, "first")
    seen = engine.open(path, written, on_stop=script("next outputs", "next outputs", "continue loss"))
    assert [value for _, value in seen.stops[:3]] == [[[2.0]], [[3.0]], 9.0]
