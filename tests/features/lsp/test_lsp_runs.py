"""What the language server shows of a real debug run."""

import os
import re
import sys

import pytest

from support.lsp import EVERYWHERE, Editor, offset
from tf_dap.features.editor import run_map

SMALL = """
    @tf.function
    def f(x):
        名 = x * 2  # @wide
        return 名

    result = f(tf.ones([2, 3]))
"""


@pytest.fixture(scope="module")
def editor():
    with Editor() as editor:
        yield editor


class Shown:
    def __init__(self, editor, program, text=None):
        self._editor, self._program = editor, program
        self.text = program.path.read_bytes().decode() if text is None else text
        editor.show(program.path, self.text)

    def hints(self):
        """Those of assignments by mark, each as it reads with the name before it."""
        found = {}
        for hint in self._editor.ask("inlayHint", self._program.path, range=EVERYWHERE):
            if hint["label"].startswith("→"):  # a layer's output
                continue
            name = re.search(r"[\w.]+$", self.text[: offset(self.text, hint["position"])])[0]
            found.setdefault(self._program.name_of(hint["position"]["line"] + 1), []).append(name + hint["label"])
        return found

    def lenses(self):
        lenses = self._editor.ask("codeLens", self._program.path)
        return {self._program.name_of(lens["range"]["start"]["line"] + 1): lens["command"]["title"] for lens in lenses}

    def hover(self, mark):
        position = {"line": self._program.marks[mark] - 1, "character": 8}
        found = self._editor.ask("hover", self._program.path, position=position)
        return found and found["contents"]["value"]

    def ops(self, mark):
        return [row.split()[1] for row in self.hover(mark).splitlines()[2:-1]]


@pytest.mark.core
def test_hints_hovers_and_lenses_follow_the_graph(session, program, editor):
    traced = program("""
        class Box:
            pass

        def helper(t):  # @helper
            doubled = t + t  # @doubled
            return doubled

        @tf.function
        def f(x, box):  # @f
            h = tf.nn.relu(  # @first
                helper(x)  # @continued
            )
            low, count = tf.reduce_min(h), 3  # @pair
            box.size = tf.size(h)  # @attribute
            if low > 0:  # @if
                y = tf.cast(h, tf.int64)  # @branch
            else:
                y = tf.zeros_like(h, tf.int64)
            for i in tf.range(count):
                y += 1  # @loop
            rows = tf.RaggedTensor.from_tensor(y)  # @ragged
            return y  # @return

        with tf.GradientTape() as tape:
            x = tf.ones([2, 3])  # @eager
            tape.watch(x)
            f(x, Box())
    """)
    session.run(traced)
    shown = Shown(editor, traced)
    assert shown.hints() == {
        "doubled": ["doubled: float32[2,3]"],
        "first": ["h: float32[2,3]"],
        "pair": ["low: float32[]"],
        "attribute": ["box.size: int32[]"],
        "branch": ["y: int64[2,3]"],
        traced.marks["branch"] + 2: ["y: int64[2,3]"],
        "loop": ["y: int64[2,3]"],
        "ragged": ["rows: int64[2,3] ragged"],
    }
    assert re.search(r"add +AddV2 +float32\[2,3\]", shown.hover("doubled"))
    assert shown.ops("first") == shown.ops("continued") == ["Relu"]
    assert shown.ops("branch") == ["Cast"]
    assert "StatelessIf" in shown.ops("if")
    assert shown.hover("return") is shown.hover("eager") is None
    assert shown.lenses()["helper"] == "1 op · 1 trace"
    assert re.fullmatch(r"\d\d+ ops · 1 trace", shown.lenses()["f"])


@pytest.mark.core
def test_a_lens_names_the_argument_that_caused_a_retrace(session, program, editor):
    traced = program("""
        def helper(x):  # @helper
            return -x

        @tf.function
        def by_shape(x, n):  # @shape
            y = helper(x)  # @y
            return tf.abs(y)

        @tf.function
        def by_value(x, options, n):  # @value
            return -x

        class Model(tf.Module):
            @tf.function
            def __call__(self, x):  # @object
                return -x

        for size in (2, 2, 3):
            by_shape(tf.ones(size), 1)
        for rate, n in ((0.1, 1), (0.1, 2), (0.5, 1)):
            by_value(tf.ones(2), {"rate": rate}, n)
        models = Model(), Model()
        result = [model(tf.ones(2)) for model in models]
    """)
    session.run(traced)
    shown = Shown(editor, traced)
    assert shown.lenses() == {
        "helper": "1 op · 2 traces",
        "shape": "2 ops · 2 traces · retraced for x: float32[2] → float32[3]",
        "value": "1 op · 3 traces · retraced for options['rate']: 0.1 → 0.5",
        "object": "1 op · 2 traces · retraced for self: another Model",
    }
    assert shown.hints() == {"y": ["y: float32[2] | float32[3]"]}


def test_keras_layers_are_noted_but_not_their_shape_inference(session, program, editor):
    traced = program("""
        import keras

        def scale(t):  # @scale
            half = t / 2  # @half
            return half

        model = keras.Sequential([keras.Input([3]), keras.layers.Lambda(scale)])
        model.predict_on_batch(np.ones([4, 3], "float32"))
    """)
    session.run(traced)
    shown = Shown(editor, traced)
    assert (shown.hints(), shown.lenses()) == ({"half": ["half: float32[4,3]"]}, {"scale": "2 ops · 1 trace"})


def test_a_lens_explains_variables_and_functions_that_are_made_anew(session, program, editor):
    traced = program("""
        @tf.function
        def by_shape(v):  # @shape
            return -v

        @tf.function
        def by_flag(v):  # @flag
            return -v

        @tf.function
        def by_alias(v, w):  # @alias
            return v * w

        @tf.function
        def by_object(module):  # @object
            return tf.ones([])

        @tf.function
        def by_key(batch):  # @key
            return tf.ones([])

        @tf.function
        def by_dtype(dtype):  # @dtype
            return tf.ones([], dtype)

        @tf.function
        def by_path(path):  # @path
            return tf.ones([len(path)])

        @tf.function
        def by_unread(settings):  # @unread
            return tf.ones([])

        @tf.function
        def by_dataset(data):  # @dataset
            return tf.ones([])

        by_key({"a": 1}), by_key({"b": 1}), by_dtype(tf.int32), by_dtype(tf.int64)
        for size in (1, 2):
            by_unread({"token": f"made-up-{size}"})
            by_path(f"{'/data' * 9}/{size}"), by_dataset(tf.data.Dataset.from_tensors(tf.ones(size)))

        def wrapped(x):  # @wrapped
            return -x

        def mapped(x):  # @mapped
            return -x

        one, other = tf.Variable(1.0), tf.Variable(2.0)
        by_shape(one), by_shape(other), by_shape(tf.Variable([1.0, 2.0]))
        by_flag(one), by_flag(tf.Variable(1.0, trainable=False))
        by_alias(one, other), by_alias(one, one)
        for size in (1, 2):
            @tf.function
            def defined(x):  # @defined
                return -x

            defined(tf.ones(2))
            tf.function(wrapped)(tf.ones(size))
            tf.data.Dataset.range(2).map(mapped)
            by_object(tf.Module())
    """)
    session.run(traced)
    assert {mark: title.partition(" · ")[2] for mark, title in Shown(editor, traced).lenses().items()} == {
        "shape": "2 traces · retraced for v: float32[] Variable → float32[2] Variable",
        "flag": "2 traces · retraced for v: float32[] Variable → float32[] non-trainable Variable",
        "alias": "2 traces · retraced for w: float32[] Variable → the same as v",
        "object": "2 traces · retraced for module: another Module",
        "key": "2 traces · retraced for batch: keys a → keys b",
        "dtype": "2 traces · retraced for dtype: tf.int32 → tf.int64",
        "path": f"2 traces · retraced for path: …ta{'/data' * 5}/1' → …ta{'/data' * 5}/2'",
        "unread": "2 traces · retraced for settings['token']: another string",
        "dataset": "2 traces · retraced for data: Dataset of float32[1] → Dataset of float32[2]",
        "defined": "2 traces · retraced for a new tf.function",
        "wrapped": "2 traces · retraced for a new tf.function",
        "mapped": "2 traces · retraced for a new dataset",
    }


@pytest.mark.core
@pytest.mark.parametrize("package", ["keras", "tf_keras"])
def test_a_lens_counts_only_the_traces_that_a_model_uses(session, program, editor, package):
    traced = program(f"""
        import {package} as keras

        @tf.function
        def never_run(x):
            return -x

        @tf.function
        def other_shape(x):  # @other
            half = x / 2  # @half
            return half

        @tf.function
        def inner(x):  # @inner
            return -x

        @tf.function
        def reused(x):  # @reused
            return inner(x)

        def fitted(x):  # @fitted
            return -x

        def anew(x):  # @anew
            return -x

        def model_of(function):
            return keras.Sequential([keras.Input([3]), keras.layers.Lambda(function), keras.layers.Dense(1)])

        x = tf.ones([4, 3])
        model_of(never_run), model_of(other_shape), model_of(reused)(x), other_shape(tf.ones(2))
        model = model_of(fitted)
        model.compile("sgd", "mse")
        model.fit(x, x[:, :1], verbose=0)
        for _ in range(2):
            model_of(anew).predict_on_batch(x)
    """)
    session.run(traced)
    shown = Shown(editor, traced)
    assert {mark: title.partition(" · ")[2] for mark, title in shown.lenses().items()} == {
        **dict.fromkeys(["other", "inner", "reused", "fitted"], "1 trace"),
        "anew": "2 traces · retraced for a new model",
    }
    assert shown.hints() == {"half": ["half: float32[2]"]}


def test_notes_are_found_under_another_letter_case(session, program, editor):
    small = program(SMALL, name="Model.py")
    session.run(small)
    namesake = program(SMALL, name="MODEL.py")
    assert Shown(editor, namesake).hints() == {}

    for name in ("model.py", "moDEL.py"):  # links give one file several input_names, as such a file system does
        os.link(small.path, small.path.with_name(name))
    session.run(small)
    small.path = small.path.with_name("moDEL.py")
    shown = Shown(editor, small)
    assert shown.hints()
    assert shown.lenses()


@pytest.mark.parametrize(("platform", "count"), [("darwin", 1), ("win32", 1), ("linux", 3)])
def test_macos_and_windows_have_one_map_for_all_spellings_of_a_path(monkeypatch, platform, count):
    input_names = ["/Users/Zo\xeb/Model.py", "/users/zo\xeb/model.py", "/Users/Zoe\u0308/Model.py"]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        names = {run_map.location(path).name for path in input_names}
    assert len(names) == count


def test_notes_appear_with_a_run_and_vanish_with_an_edit(session, program, editor):
    small = program(SMALL)
    small.path.write_bytes(b"\xef\xbb\xbf" + small.path.read_bytes().replace(b"\n", b"\r\n"))
    shown = Shown(editor, small)
    assert shown.hints() == {}
    editor.forget()
    session.run(small)
    editor.told("workspace/inlayHint/refresh")
    editor.told("workspace/codeLens/refresh")
    assert shown.hints() == {"wide": ["名: float32[2,3]"]}
    assert list(small.path.parent.iterdir()) == [small.path]

    changed = Shown(editor, small, shown.text.replace("* 2", "* 3"))
    assert (changed.hints(), changed.lenses(), changed.hover("wide")) == ({}, {}, None)
    assert Shown(editor, small, shown.text.removeprefix("\ufeff").replace("\r", "")).hints()


def test_a_damaged_map_is_ignored(session, program, editor):
    small = program(SMALL)
    session.run(small)
    shown, file = Shown(editor, small), run_map.location(str(small.path))
    whole = file.read_bytes()
    for damaged in (b"", b"\xff\xfe", b"[]", whole[:-9], whole.replace(b"[2,3]", b"[2,4]")):
        file.write_bytes(damaged)
        assert (shown.hints(), shown.lenses(), shown.hover("wide")) == ({}, {}, None)
    file.write_bytes(whole)
    assert shown.hints()


def test_a_file_edited_before_its_trace_gets_no_notes(session, program, editor):
    stale = program("""
        import pathlib

        @tf.function(autograph=False)
        def f(x):
            y = tf.zeros(2)
            return y

        file = pathlib.Path(__file__)
        file.write_text(file.read_text().replace("zeros(2)", "zeros(7)"))
        f(1)
    """)
    session.run(stale)
    assert Shown(editor, stale).hints() == {}


def test_an_unusable_cache_costs_only_the_notes(session, program):
    blocked = program("""
        import os
        from unittest import mock

        with mock.patch.dict(os.environ, XDG_CACHE_HOME=__file__):
            result = tf.function(lambda x: x + 1)(1)
    """)
    assert session.run(blocked)["result"] == 2
    assert "The editor gets no hints from this run" in session.output()


def test_a_built_in_layers_line_shows_its_output(session, program, editor):
    layered = program("""
        import keras

        inner = keras.Sequential([
            keras.layers.Dense(3),  # @listed
        ])
        x = keras.Input((2,))
        y = keras.layers.Dense(5)(inner(x))  # @wired
        keras.Model(x, y).predict(np.ones((4, 2)), batch_size=4, verbose=0)
    """)
    session.run(layered)
    editor.show(layered.path, layered.path.read_text())
    hints = editor.ask("inlayHint", layered.path, range=EVERYWHERE)
    labels = {layered.name_of(hint["position"]["line"] + 1): hint["label"] for hint in hints}
    assert labels == {"listed": "→ float32[4,3]", "wired": "→ float32[4,5]"}
    start = {"line": layered.marks["listed"] - 1, "character": 0}
    context = {"frameId": 1, "stoppedLocation": {"start": start, "end": start}}
    found = editor.ask("inlineValue", layered.path, range=EVERYWHERE, context=context)
    assert "outputs" in [value["variableName"] for value in found]
