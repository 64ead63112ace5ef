"""Under JetBrains' pydevd, a graph gives the stops and values that it gives under our adapter."""

import inspect
import statistics
from pathlib import Path

import pytest

import tf_dap
from support import pycharm as wire
from support.client import PATIENCE_SECONDS, RequestFailed
from support.compare import assert_close, function_lines, visits
from support.session import Program
from test_setting_values import SOURCE, UNTOUCHED
from test_stepping import LAYERS, NESTED

# One test process gets them all, so the debugged process is started once.
pytestmark = [pytest.mark.core, pytest.mark.xdist_group("pycharm")]

PROGRAMS = Path(__file__).with_name("programs")

LAMBDA = """
    import keras

    def standardize(batch):
        mean = tf.reduce_mean(batch, axis=0)
        centered = batch - mean
        return centered * 2.0  # @inside

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.standardize = keras.layers.Lambda(standardize)
            self.dense = keras.layers.Dense(1, kernel_initializer="ones")

        def call(self, batch):
            shifted = batch + 1.0
            return self.dense(self.standardize(shifted))

    features = np.arange(12, dtype="float32").reshape(6, 2) ** 2
    model = Model()
    model(features)
    model.compile(optimizer="sgd", loss="mse", jit_compile=False)
    ready = True  # @ready
    result = model.fit(features, features[:, :1], batch_size=2, shuffle=False, verbose=0).history["loss"]
"""


@pytest.fixture(scope="module")
def back_ends(tmp_path_factory):
    """Gives the session, and starts a new one if a test left it unusable."""
    running = []

    def get():
        if running and not running[0].is_idle:
            running.pop().__exit__()
        if not running:
            running.append(wire.PyCharmSession(tmp_path_factory.getbasetemp()))
        return running[0]

    yield get
    for session in running:
        session.__exit__()


@pytest.fixture
def pycharm(back_ends):
    session = back_ends()
    yield session
    print(session.output())  # shown on a failure
    if not session.is_idle and session.stop is not None:
        session.finish()
    assert "tf-dap: Internal" not in session.output()
    assert "PYDEV DEBUGGER WARNING" not in session.output()


def test_a_lambda_layer_stops_in_fit_as_under_our_adapter(pycharm, session, program):
    def stops(client, caller_depth):
        client.start(written, "ready")
        client.arm("inside")
        seen = []
        while client.go():
            rows = client.rows()
            seen.append([client.stack(), rows, client.value("centered"), client.value("batch", caller_depth())])
        return seen, client.finish()["result"]

    written = program(LAMBDA)
    got = stops(pycharm, lambda: pycharm.own_depths()[1])
    assert got == stops(session, lambda: 1)
    assert len(got[0]) == 3


@pytest.mark.parametrize("name", ["branches", "loops", "calls"])
def test_control_flow_passes_the_same_lines_with_the_same_locals(pycharm, session, name):
    written = Program(PROGRAMS / f"{name}.py")
    got, want = (visits(client, written, function_lines(written)) for client in (pycharm, session))
    assert want["visits"]
    assert_close(got, want)


def route(client, written, mark, steps, after=None):
    client.start(written, after or mark)
    if after:
        client.arm(mark)
        client.go()
    client.disarm()
    places = []
    for step in steps.split():
        client.go(step)
        in_function = client.stack()[0][0] != "<module>"
        places.append((step, client.stack(), in_function and client.value("dict(locals())").get("centered")))
    client.finish()
    return places


@pytest.mark.parametrize(
    ("mark", "steps"),
    [
        ("first", "stepIn " * 24),
        ("second", "stepIn " + "next " * 11),
        ("first", "next next"),
        ("helper", "next next stepIn stepOut next"),
        ("inner", "next next next stepIn stepOut next"),
        ("branch", "stepIn stepOut next next stepOut"),
        ("last", "next next"),
        ("last", "stepIn stepIn"),
    ],
)
def test_steps_end_where_they_do_under_our_adapter(pycharm, session, program, mark, steps):
    written = program(NESTED)
    assert route(pycharm, written, mark, steps) == route(session, written, mark, steps)


@pytest.mark.parametrize("steps", ["next next next next next next", "stepOut next stepOut"])
def test_steps_across_keras_layers(pycharm, session, program, steps):
    written = program(LAYERS)
    assert route(pycharm, written, "first", steps, "ready") == route(session, written, "first", steps, "ready")


def test_step_into_and_smart_step_into_stay_in_the_users_code(pycharm, program):
    written = program(NESTED)
    pycharm.start(written, "loop")
    pycharm.disarm()
    line = written.marks["loop"]
    pycharm.send(wire.SMART_STEP, pycharm.thread_id, pycharm.frames[0].id, line, "inner", 0, line, line)
    pycharm.wait()
    assert pycharm.stack()[0][0] == "inner"
    pycharm.arm("last")
    pycharm.go()
    pycharm.disarm()
    assert pycharm.go("into") == "first"
    assert pycharm.frames[0].path == written.path


def test_a_pause_lands_in_a_walked_loop(pycharm, program):
    written = program("""
        @tf.function
        def spin(limit):
            n = tf.constant(0)
            while n < limit:  # @test
                n += 1  # @add
            return n

        result = spin(tf.constant(2**30))
    """)
    pycharm.start(written, "add")
    pycharm.arm(add={"condition": "n < 0"})
    pycharm.resume()
    pycharm.resumed.wait(PATIENCE_SECONDS)
    pycharm.send(wire.SUSPEND, pycharm.thread_id)
    assert pycharm.next_stop().get("stop_reason") == str(wire.SUSPEND)
    assert pycharm.stack()[0] in [("spin", "test"), ("spin", "add")]
    pycharm.set_value("limit", "0")
    assert pycharm.finish()["result"] < 2**30


def test_a_jump_is_refused_and_the_stop_goes_on(pycharm, program):
    written = program(NESTED)
    pycharm.start(written, "last")
    assert pycharm.ask(wire.SET_NEXT, pycharm.thread_id, written.marks["branch"], "outer").startswith(
        "False\tcannot jump in graph code"
    )
    assert pycharm.value("x") == [1, 2, 6]
    assert pycharm.go("next") == "first"


def test_no_frame_of_ours_or_of_autographs_is_shown(pycharm, program):
    pycharm.start(program(NESTED, "stage.py"), "inner")  # we have a file of that name
    assert [frame.name for frame in pycharm.frames[:2]] == ["inner", "outer"]
    assert not [
        f for f in pycharm.frames if Path(tf_dap.__file__).parent in f.path.parents or "autograph" in str(f.path)
    ]


COUNTING = """
    @tf.function
    def count(n, negate=False):
        total = tf.zeros([2], tf.int32)
        for i in tf.range(n):
            total += i  # @add
        if negate:
            total = -total  # @never
        return total

    result = count(tf.constant(5))  # @call
"""


def test_conditions_and_log_expressions_see_run_time_values(pycharm, program):
    pycharm.start(program(COUNTING), add={"condition": "i % 2 == 1", "log": "f'sum {total[0]}'"})
    seen = []
    while not pycharm.is_idle:
        seen.append((pycharm.value("i"), wire.unquote(pycharm.stop.get("message"))))
        pycharm.go()
    assert seen == [(1, "sum 0"), (3, "sum 3")]


@pytest.mark.parametrize(("condition", "cause"), [("missing", "NameError"), ("total > 0", "neither true nor false")])
def test_a_bad_condition_stops_and_says_why(pycharm, program, condition, cause):
    assert pycharm.start(program(COUNTING), add={"condition": condition}) == "add"
    assert cause in pycharm.output()
    assert pycharm.finish()["result"] == [10, 10]


def test_a_hit_count_counts_run_time_hits(pycharm, program):
    written = program(COUNTING)
    pycharm.begin(written)
    line = written.marks["add"]
    pycharm.ask(wire.VERSION, "263", "UNIX", "ID")  # only this form of the request has a hit count
    pycharm.send(wire.SET_BREAK, line, "python-line", written.path, line, None, None, None, "@HIT@ == 4", False, "NONE")
    pycharm.ask(wire.VERSION, "263", "UNIX")
    pycharm.go()
    assert pycharm.remaining("i") == [("add", 3)]


def test_a_breakpoint_that_cannot_fire_is_explained(pycharm, program):
    pycharm.start(program(COUNTING), "add")
    pycharm.arm("never")
    assert pycharm.go() is None
    assert "Python did not reach this line" in pycharm.output()


def test_a_library_stops_in_graphs_traced_after_it_got_a_breakpoint(pycharm, program):
    written = program("""
        import statistics

        def middle(x):
            return statistics.median_low([x])

        first = tf.function(middle)(tf.constant(1))
        second = tf.function(middle)(tf.constant(2))  # @second
    """)
    source, first = inspect.getsourcelines(statistics.median_low)
    line = first + [text.strip() for text in source].index("n = len(data)")
    pycharm.start(written, "second")
    pycharm.arm_lines([{"line": line}], statistics.__file__)
    assert pycharm.go() == line
    assert pycharm.value("data") == [2]
    assert "had no breakpoint when earlier graphs were traced" in pycharm.output()


def test_a_graph_called_from_the_console_does_not_stop_there_and_stops_later(pycharm, program):
    pycharm.start(program(COUNTING), "call", "add")
    assert pycharm.value("count(tf.constant(3))") == [3, 3]
    pycharm.go()
    assert pycharm.remaining("i") == [("add", i) for i in range(5)]


def test_tensors_have_summaries_rows_and_an_array_view(pycharm, session, program):
    written = program("""
        settings = {"rate": 1}

        @tf.function
        def show(x):
            long = tf.range(2500)
            ragged = tf.RaggedTensor.from_row_lengths(x[0], [1, 2])
            pair = [x, tf.constant("<a & b>")]
            return x * settings["rate"], long, ragged, pair  # @end

        graph = show.get_concrete_function(tf.TensorSpec([2, 3]))
        settings["rate"] = 2
        graph(tf.constant([[1.0, 2.0, 3.0], [4.0, float("nan"), 6.0]]))
    """)
    for client in (pycharm, session):
        client.start(written, "end")
    assert pycharm.rows() == session.rows()
    rows = session.children(session.evaluate("x")["variablesReference"])
    assert pycharm.rows("x") == {name: row["value"] for name, row in rows.items()}
    assert (
        pycharm.rows("long", "[2000:2500]")["[2001]"] == pycharm.text("long.[2000:2500].[2001]").split()[-1] == "2001"
    )
    assert pycharm.text("long", trim=False) == session.text("long", "clipboard")
    assert "Python now has 2" in session.text("settings['rate']")
    assert pycharm.text("settings['rate']") == session.text("settings['rate']")
    assert session.text("settings['rate']") in pycharm.rows("settings").values()
    assert pycharm.in_frame(wire.FRAME, 0)["x"]["type"] == "EagerTensor"  # PyCharm offers the view by this name
    assert_close(pycharm.array("x"), [1, 2, 3, 4, float("nan"), 6])


@pytest.fixture
def stopped(pycharm, program):
    pycharm.start(program(SOURCE), "branch")
    return pycharm


def test_set_value_reaches_later_ops(stopped):
    assert stopped.set_value("y", "[7, 0]") == "float32[2] [7.0, 0.0]"
    assert "That also changed alias:" in stopped.output()
    stopped.set_value("y.[1]", "8")
    assert stopped.finish()["result"][:2] == [[[8, 9], [7, 8], *UNTOUCHED[2:]], UNTOUCHED]


def test_a_refusal_is_reported_by_set_value_evaluate_and_the_console(stopped):
    for attempt in (lambda: stopped.set_value("count", "4"), lambda: stopped.text("count = 4", wire.EXECUTE)):
        with pytest.raises(RequestFailed, match="Cannot set count: it is a Python value"):
            attempt()
    with pytest.raises(RequestFailed, match="Cannot set y: "):
        stopped.set_value("y", "[1, 2, 3]")
    assert stopped.console("count = 4") == (False, True)
    assert "Cannot set count" in stopped.console_output
    assert stopped.value("count") == 3
    assert stopped.finish()["result"][0] == UNTOUCHED


def test_the_console_keeps_names_sets_tensors_and_has_tfd(stopped):
    assert stopped.console("for k in (1, 2):") == (True, False)
    assert stopped.console("step = 2\nfor k in (1, 2):\n    offset += step\n") == (False, False)
    assert stopped.console("[float(y[i]) * step for i in range(2)]") == (False, False)
    assert "[4.0, 8.0]" in stopped.console_output
    assert stopped.console("y +") == (False, True)
    assert "SyntaxError" in stopped.console_output
    assert [2, 4] in stopped.value("list(tfd.tensors(op='Mul').values())")
    assert stopped.finish()["result"][0][1] == [6, 8]


@pytest.mark.parametrize("policy", ["NONE", "ALL"])
def test_dataset_functions_stop_on_their_worker_threads(pycharm, program, policy):
    written = program("""
        def in_python(n):
            return n + 1  # @python

        def parse(n):
            square = n * n  # @map
            return tf.py_function(in_python, [square], tf.int64)

        result = list(tf.data.Dataset.range(3).map(parse, num_parallel_calls=2).prefetch(1).as_numpy_iterator())
    """)
    main = pycharm.thread_id
    pycharm.start(written, map={"policy": policy}, python={})
    assert pycharm.thread_id != main
    stops = sorted(pycharm.remaining("n"))
    assert [n for mark, n in stops if mark == "map"] == [0, 1, 2]
    assert policy == "ALL" or stops[3:] == [("python", 0), ("python", 1), ("python", 4)]  # pydevd's own can merge
    assert pycharm.finish()["result"] == [1, 2, 5]


def test_python_that_runs_only_in_the_trace_stops_there(pycharm, program):
    lazy = program("""
        import keras

        def initial(width):
            return np.ones(width)  # @helper

        class Scale(keras.layers.Layer):
            def build(self, shape):
                start = initial(shape[-1])  # @first
                self.gain = float(start.sum())  # @second

            def call(self, x):
                return x * self.gain  # @call

        layer = Scale()
        result = tf.function(lambda x: layer(x))(tf.ones([1, 2]))
    """)
    pycharm.start(lazy, "first")
    pycharm.arm("call")  # pydevd now takes over every frame that it can
    assert [pycharm.go(step) for step in ("stepIn", "stepOut", "next")] == ["helper", "first", "second"]
    pycharm.set_value("start", "np.array([2, 3])")
    assert pycharm.go() == "call"
    assert pycharm.value("x") == [[1, 1]]
    assert pycharm.finish()["result"] == [[5, 5]]


def test_breakpoint_calls_stop_in_graphs_and_in_eager_code(pycharm, program):
    written = program("""
        @tf.function
        def double(x):
            breakpoint()
            return x * 2  # @graph

        y = double(tf.constant(4))
        breakpoint()  # @eager
        result = y
    """)
    assert pycharm.start(written) == "graph"
    assert pycharm.value("x") == 4
    assert pycharm.go() == "eager"
    assert pycharm.value("y") == 8


def test_every_required_name_is_there_and_debugpy_is_not_loaded(pycharm, program):
    check = program("""
        import sys
        from tf_dap import private_names
        from tf_dap.hosts.pycharm import required

        result = private_names.missing(required.NAMES), "debugpy" in sys.modules
    """)
    assert pycharm.run(check)["result"] == [[], False]
