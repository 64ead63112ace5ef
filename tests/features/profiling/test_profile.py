"""Time and memory per line. The tests check where time is put, never how much there is."""

import re

import pytest

from support.client import TF_DAP, Client
from support.lsp import EVERYWHERE, Editor
from support.terminal import typed

TRAINING = """
    import time

    w = tf.Variable(tf.ones([200, 200]) / 200)

    def mix(x):  # @mix
        return x @ w  # @product

    @tf.function(jit_compile=JIT)
    def learn(x):  # @learn
        with tf.GradientTape() as tape:
            mixed = mix(x)
            loss = tf.reduce_sum(tf.sin(mixed))  # @loss
        w.assign_sub(1e-6 * tape.gradient(loss, w))  # @update
        for _ in tf.range(3):
            x = tf.linalg.matmul(x, x, transpose_a=True) / 200  # @looped
        halved = x / 2
        return tf.exp(halved)

    @tf.function
    def step(batches):
        return learn(next(batches))

    batches = iter(tf.data.Dataset.from_tensors(tf.ones([200, 200])).repeat())
    for _ in range(30):
        last = step(batches)
    print("result", float(w[0, 0]).hex(), float(last[0, 0]))
"""


def rows(output, profiled):
    """Forward time, backward time, share and ops, by mark or else by label."""
    found = {}
    for label, *times, share, ops in re.findall(r"(?m)^(\S.*?) +([\d.]+) +([\d.]+) +(\d+)%(?: +~\d+%)?(.*)$", output):
        line = re.fullmatch(r"program\.py:(\d+)", label)
        found[profiled.name_of(int(line[1])) if line else label] = (*map(float, times), int(share), ops.strip())
    return found


@pytest.mark.core
def test_each_op_goes_to_its_line_and_a_backward_op_to_its_forward_line(program):
    profiled = program(TRAINING.replace("JIT", "False"))
    status, output = typed([*TF_DAP, "run", "--profile", profiled.path])
    table = rows(output, profiled)
    assert (status, "Time per step of step, over 20 steps" in output) == (0, True), output
    forward, backward, _, ops = table["product"]
    assert (forward > 0, backward > 0, "MatMul" in ops) == (True, True, True)
    assert {"Sin", "Cos"} & set(table["loss"][3].split(", "))
    assert (table["looped"][1], "MatMul" in table["looped"][3]) == (0, True)
    assert table["update"][1] == 0
    assert "waiting for input" in table
    totals = [forward + backward for forward, backward, _, _ in table.values()]
    assert totals == pytest.approx(sorted(totals, reverse=True), abs=0.002)
    assert sum(row[2] for row in table.values()) == pytest.approx(100, abs=len(table))
    assert re.search("result .*", output)[0] in typed([TF_DAP[0], profiled.path])[1]


def test_the_editor_shows_the_times_of_a_launch_under_xla(program):
    profiled = program(TRAINING.replace("JIT", "True"))
    with Client() as client:
        client.launch([], program=str(profiled.path), profile=True)
        assert client.next_stop() is None
    table = rows(client.output(), profiled)
    assert table["product"][1] > 0
    assert any(label.startswith("fused: program.py:") for label in map(str, table)), table
    with Editor() as editor:
        editor.show(profiled.path, profiled.path.read_text())
        hints = editor.ask("inlayHint", profiled.path, range=EVERYWHERE)
        lenses = editor.ask("codeLens", profiled.path)
    times = {profiled.name_of(hint["position"]["line"] + 1): hint["label"] for hint in hints if "%" in hint["label"]}
    assert int(re.match(r"(\d+)%( slowest)? · \S+ ms", times["product"])[1]) >= table["product"][2]
    titles = {profiled.name_of(lens["range"]["start"]["line"] + 1): lens["command"]["title"] for lens in lenses}
    shares = {mark: int(re.search(r"(\d+)%", titles[mark])[1]) for mark in ("mix", "learn")}
    assert table["product"][2] == shares["mix"] <= shares["learn"]
    assert re.search(r"~\d+% of peak memory", titles["learn"])


@pytest.mark.parametrize("jit", [False, True])
def test_a_built_in_layers_line_has_its_time_although_it_is_fused(program, jit):
    profiled = program(f"""
        import keras

        model = keras.Sequential([
            keras.Input((24, 24, 16)),
            keras.layers.Conv2D(32, 11, padding="same"),  # @conv
            keras.layers.ReLU(),
            keras.layers.GlobalAveragePooling2D(),
        ])
        model.compile(jit_compile={jit})
        model.predict(np.ones((240, 24, 24, 16), "float32"), batch_size=8, verbose=0)
    """)
    typed([*TF_DAP, "run", "--profile", profiled.path])
    with Editor() as editor:
        editor.show(profiled.path, profiled.path.read_text())
        hints = editor.ask("inlayHint", profiled.path, range=EVERYWHERE)
    labels = {profiled.name_of(hint["position"]["line"] + 1): hint["label"] for hint in hints}
    assert re.match(r"\d+% slowest · [\d.]+ ms", labels["conv"]), labels
    assert max(map(len, labels.values())) <= 43


def test_each_line_has_its_estimated_share_of_the_peak_although_the_trace_knows_no_batch_size(program):
    profiled = program("""
        w = tf.Variable(tf.ones([256, 1024]))  # 1 MB

        @tf.function
        def step(batches):
            x = next(batches)  # @batch
            wide = x @ w  # @wide
            narrow = tf.sin(x)  # @narrow
            return wide, narrow, x

        data = tf.data.Dataset.from_tensors(tf.ones([256])).repeat().batch(2048)
        batches = iter(data)
        for _ in range(9):
            step(batches)
    """)
    _, output = typed([*TF_DAP, "run", "--profile", profiled.path])
    shares = re.findall(r"(?m)^program.py:(\d+) .* ~(\d+)%", output)
    by_mark = {profiled.name_of(int(line)): int(share) for line, share in shares}
    assert by_mark == {"batch": 15, "wide": 62, "narrow": 15}, output  # 2, 8 and 2 MB
    assert "The peak of about 13.0 MB on CPU:0 is an estimate: weights 1.0 MB" in output


def test_the_programs_own_profiler_has_the_right_of_way(program, tmp_path):
    own = program("""
        import glob, sys

        double = tf.function(lambda x: x * 2)
        for number in range(12):
            if number == 8:
                tf.profiler.experimental.start(sys.argv[1])
            double(tf.ones([100, 100]))
        tf.profiler.experimental.stop()
        print("traces", len(glob.glob(sys.argv[1] + "/**/*.xplane.pb", recursive=True)))
    """)
    status, output = typed([*TF_DAP, "run", "--profile", own.path, tmp_path / "logs"])
    assert (status, "traces 1" in output, "over 3 steps" in output) == (0, True, True), output


def test_a_function_that_is_only_for_setting_up_leaves_the_step_its_own_table(program):
    two = program("""
        @tf.function
        def prepare(x):
            return x @ x  # @prepare

        @tf.function
        def step(x):
            return x @ x  # @step

        for function, count in ((prepare, 8), (step, 50)):
            for _ in range(count):
                function(tf.ones([100, 100]))
    """)
    _, first, second = typed([*TF_DAP, "run", "--profile", two.path])[1].split("Time per step of ")
    assert (first.startswith("prepare, over 3 steps"), second.startswith("step, over 20 steps")) == (True, True)
    assert [rows(table, two).keys() & {"prepare", "step"} for table in (first, second)] == [{"prepare"}, {"step"}]


def test_each_trial_gets_its_table_although_its_function_has_been_freed(program):
    trials = program("""
        import gc

        def trial():
            w = tf.Variable(tf.ones([200, 200]) / 200)

            @tf.function
            def step(x):
                for _ in tf.range(2):
                    x = x @ w  # @looped
                return tf.sin(x)  # @last

            for _ in range(15):
                step(tf.ones([200, 200]))

        for _ in range(3):
            trial()
            gc.collect()
    """)
    status, output = typed([*TF_DAP, "run", "--profile", trials.path])
    tables = output.split("Time per step of step, over ")[1:]
    assert (status, "Internal error" in output) == (0, False), output
    assert [{"looped", "last"} <= rows(table, trials).keys() for table in tables] == [True] * 3, output


def test_a_run_too_short_to_profile_says_so(program):
    short = program("tf.function(lambda x: x * 2)(tf.ones([2]))")
    status, output = typed([*TF_DAP, "run", "--profile", short.path])
    assert (status, "Nothing was profiled" in output) == (0, True), output
