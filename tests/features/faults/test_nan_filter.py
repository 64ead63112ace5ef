"""The filter `tf_nan_inf` stops at the op that made a NaN or Inf, before any variable takes it."""

import math
import subprocess
import sys

import pytest

from support.compare import assert_close

NAN = ["tf_nan_inf"]
KERAS = "import keras\nimport numpy as np\nimport tensorflow as tf\nkeras.utils.set_random_seed(0)\n"


@pytest.mark.core
def test_it_stops_at_the_cause_with_the_state_of_that_line_and_then_stays_quiet(session, program):
    training = program("""
        total, before, after = tf.Variable(0.0), tf.Variable(0), tf.Variable(0)

        @tf.function
        def train(x):
            before.assign_add(1)
            logs = tf.math.log(x)  # @fault
            after.assign_add(1)
            total.assign_add(tf.reduce_sum(logs * [1.0, 0.0]))

        for x in ([1.0, 1.0], [2.0, 0.0], [3.0, 0.0]):
            train(tf.constant(x))
        result = before, after
    """)
    assert session.start(training, filters=NAN) == "fault"
    assert session.stop["reason"] == "exception"
    assert session.value("x, total, before, after") == [[2, 0], 0, 2, 1]
    assert "The Log op made -inf at index [1] from finite inputs. It was given 0.0 there." in session.fault()
    assert "input 0: x:0 = float32[2] [2.0, 0.0]" in session.fault()
    assert session.go() is None
    assert session.finish()["result"] == [3, 3]


def test_mending_the_value_at_the_stop_saves_the_variable(session, program):
    mended = program("""
        total = tf.Variable(0.0)

        @tf.function
        def train(x):
            total.assign_add(tf.sqrt(x))  # @fault

        train(tf.constant(-4.0))
        result = total
    """)
    session.start(mended, filters=NAN)
    session.evaluate("x = -x", "repl")
    assert session.finish()["result"] == 2


@pytest.mark.parametrize("jit", [False, True])
def test_fit_stops_before_weights_or_batch_statistics_are_damaged(session, program, jit):
    fitting = program(
        f"""
        def shift(t):
            return tf.sqrt(t + 1)  # @fault

        layers = keras.layers
        body = [layers.Lambda(shift), layers.BatchNormalization(), layers.Dense(1)]
        model = keras.Sequential([keras.Input((1,)), *body])
        model.compile("adam", "mse", jit_compile={jit})
        x = np.array([[0.0], [3.0], [8.0], [-2.0]], "float32")
        model.fit(x, x, batch_size=2, shuffle=False, verbose=0)
        """,
        imports=KERAS,
    )
    assert session.start(fitting, filters=NAN) == "fault"
    assert session.value("t") == [[8], [-2]]
    assert session.value("all(np.isfinite(v).all() for v in model.variables + model.optimizer.variables)", depth=1)
    assert_close(session.value("model.layers[1].moving_mean, model.optimizer.iterations", depth=1), [[0.015], 1])
    assert session.go() is None


@pytest.mark.parametrize(
    "forward",
    [
        "y = root(x - 2)",
        "y = tf.function(root)(x - 2)",
        "y = x\n                for _ in tf.range(2): y = root(y - 2) + 2",
    ],
    ids=["plain", "nested", "loop"],
)
def test_a_fault_in_a_gradient_stops_at_the_forward_line(session, program, forward):
    backward = program(f"""
        def root(t):
            shifted = t * 1.0
            return tf.sqrt(shifted)  # @fault

        @tf.function
        def slope(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                {forward}
            return tape.gradient(y, x)

        slope(tf.constant(6.0))
        slope(tf.constant(2.0))
    """)
    assert session.start(backward, filters=NAN) == "fault"
    assert "In the gradient of this line's Sqrt op" in session.fault()
    assert session.value("t, shifted") == [0, 0]
    assert [name for name, _ in session.stack()] == ["root", "slope", "<module>"]


def test_a_bad_batch_is_called_that_in_fit_and_predict(session, program):
    predicting = program(
        """
        def double(t):
            return t * 2  # @use

        model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(double)])
        model.predict(np.array([[1.0, 2.0], [3.0, np.nan]]), batch_size=1, verbose=0)
        """,
        imports=KERAS,
    )
    assert session.start(predicting, filters=NAN) == "use"
    assert "came in with the batch" in session.fault()
    assert "nan at index [0, 1]" in session.fault()


def test_without_a_line_of_the_users_it_stops_at_the_call_and_names_the_op(session, program):
    builtin = program(
        """
        tf.function(tf.exp)(tf.constant([[1000.0]]))  # @call
        """,
        imports=KERAS,
    )
    assert session.start(builtin, filters=NAN) == "call"
    assert session.value("op, inputs") == ["Exp", [[[1000]]]]


def test_it_finds_the_pass_of_a_loop(session, program):
    looping = program("""
        @tf.function
        def shrink(x):
            history = tf.TensorArray(tf.float32, 5)
            for i in tf.range(5):
                x = x - 1
                history = history.write(i, 1 / x)  # @fault
            return history.stack()

        shrink(tf.constant(3.0))
    """)
    assert session.start(looping, filters=NAN) == "fault"
    assert session.value("i, x") == [2, 0]


def test_it_stops_in_a_dataset_function(session, program):
    mapping = program("""
        def invert(x):
            return 1 / x  # @fault

        result = list(tf.data.Dataset.from_tensor_slices([2.0, 0.0, 4.0]).map(invert).as_numpy_iterator())
    """)
    assert session.start(mapping, filters=NAN) == "fault"
    assert session.value("x") == 0
    assert session.finish()["result"] == [0.5, math.inf, 0.25]


def test_masks_and_discarded_values_are_no_fault_but_a_fully_masked_row_is(session, program):
    masking = program("""
        best = tf.Variable(np.inf)

        @tf.function
        def attend(scores, keep, bias):
            safe = tf.where(scores > 0, tf.math.log(scores), 0.0)
            masked = tf.where(keep, safe, -np.inf) + bias
            weights = tf.nn.softmax(masked)  # @row
            best.assign(tf.minimum(best, tf.reduce_max(tf.where(keep, np.inf, masked))))
            return weights, masked

        scores, bias = tf.constant([[1.0, -1.0, 2.0]]), tf.constant([0.0, 0.0, -np.inf])
        attend(scores, tf.constant([[True, False, True]]), bias)
        attend(scores, tf.constant([[False, False, True]]), bias)
    """)
    assert session.start(masking, filters=NAN) == "row"
    assert session.value("keep") == [[False, False, True]]
    assert "such as a mask's" in session.fault()


@pytest.mark.parametrize(
    "quotient",
    [
        "x * tf.math.rsqrt(tf.reduce_mean(squares, -1, keepdims=True) + 1e-3)",
        "x / (tf.sqrt(tf.reduce_sum(squares, -1))[:, None] + 1e-3)",
        "x / tf.maximum(tf.reduce_sum(squares) ** 0.5, 1e-3)",
    ],
)
def test_an_overflow_that_turns_a_normalized_value_into_zero_is_a_fault(session, program, quotient):
    normalizing = program(f"""
        @tf.function
        def normalize(x):
            squares = x * x  # @fault
            return {quotient}

        @tf.function
        def predict(x):
            return normalize(x) * 2

        result = [predict(tf.constant([[x, 0.0]], tf.float16)) for x in (30.0, 300.0, 400.0)][1:]
    """)
    assert session.start(normalizing, filters=NAN) == "fault"
    assert session.value("x") == [[300, 0]]
    assert "made inf at index [0, 0] from finite inputs" in session.fault()
    assert "The overflow reaches a norm" in session.fault()
    assert session.go() is None
    assert session.finish()["result"] == [[[0, 0]], [[0, 0]]]


def test_an_inf_that_leads_to_the_right_answer_is_no_fault(session, program):
    limits = program("""
        @tf.function
        def saturate(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                scaled = x * 1e30 * 1e30
            slope = tape.gradient(scaled, x)
            norm = tf.sqrt(tf.reduce_sum(slope * slope))
            skipped = tf.where(tf.math.is_finite(norm), slope / norm, 0.0)
            harmonic = tf.math.rsqrt(tf.reduce_sum(1 / (x - x)))
            return 1 / (1 + tf.exp(x)), 1 / (1 + tf.reduce_sum(x * x)), harmonic, skipped

        result = saturate(tf.constant(1e30))
    """)
    assert session.start(limits, filters=NAN) is None
    assert session.finish()["result"] == [0, 0, 0, 0]


def test_a_discarded_nan_does_not_take_the_blame_for_another(session, program):
    twice = program("""
        @tf.function
        def run(x):
            y = tf.sqrt(x)
            z = tf.math.log(tf.abs(y) - 5.0)  # @fault
            return tf.where(x > 0, z, 0.0)

        run(tf.constant([-1.0, 4.0]))
    """)
    assert session.start(twice, filters=NAN) == "fault"


def test_a_masked_transformer_with_loss_scaling_trains_with_no_stop(session, stock, program):
    transformer = program(
        """
        class Attention(keras.layers.Layer):
            def build(self, shape):
                self.project = keras.layers.Dense(24)

            def call(self, x):
                q, k, v = tf.split(self.project(x), 3, -1)
                is_past = tf.linalg.band_part(tf.ones((4, 4), tf.bool), -1, 0)
                scores = tf.where(is_past, tf.matmul(q, k, transpose_b=True), tf.cast(-np.inf, x.dtype))
                return tf.nn.softmax(scores) @ v

        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            layers = [keras.layers.Embedding(9, 8), Attention(), keras.layers.Dropout(0.1), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((4,)), *layers])
            model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**19), "mse")
            model.fit(np.arange(96).reshape(24, 4) % 9, np.ones((24, 4, 1)), batch_size=2, shuffle=False, verbose=0)
            result = model.optimizer.dynamic_scale, model.optimizer.inner_optimizer.iterations
        finally:
            keras.mixed_precision.set_global_policy("float32")
        """,
        imports=KERAS,
    )
    assert session.start(transformer, filters=NAN) is None
    scale, updates = session.finish()["result"]
    assert scale < 2**19  # so some steps did overflow
    assert [scale, updates] == stock.run(transformer)["result"]


@pytest.mark.parametrize("exclusion", ["program.py:{line}", "op:Log", "Lo*, other"])
def test_the_condition_excludes_lines_nodes_and_op_types(session, program, exclusion):
    both = program("""
        @tf.function
        def run(x):
            first = tf.math.log(x)  # @excluded
            second = 1 / x  # @fault
            return first, second

        run(tf.constant(0.0))
    """)
    session.begin(both)
    condition = exclusion.format(line=both.marks["excluded"])
    session.request("setExceptionBreakpoints", filters=[], filterOptions=[{"filterId": NAN[0], "condition": condition}])
    assert session.go() == "fault"


def test_nothing_runs_twice_and_a_random_fault_is_found(session, stock, program):
    drawing = program("""
        tf.random.set_seed(2)
        calls, count = [], tf.Variable(0)
        items = iter(tf.data.Dataset.range(9))

        @tf.function
        def run():
            item = next(items)
            tf.py_function(lambda: calls.append(1), [], [])
            count.assign_add(1)
            draw = tf.random.normal([]) + tf.random.uniform([], seed=None) * 0
            return item, draw, tf.sqrt(draw)  # @fault

        result = [run()[:2] for _ in range(6)], len(calls), count
    """)
    assert session.start(drawing, filters=NAN) == "fault"
    item, draw = session.value("item, draw")
    result = session.finish()["result"]
    assert draw < 0
    assert result[0][item] == [item, draw]
    assert_close(result, stock.run(drawing)["result"])


@pytest.mark.core
def test_an_eager_write_stops_in_the_real_frame_and_only_continue_passes_it(session, program):
    eager = program("""
        def update(weight, change):
            weight.assign_sub(change)  # @write
            return weight  # @next

        update(tf.Variable(1.0), float("inf"))  # @call
    """)
    session.start(eager, filters=NAN)
    assert session.stack() == [("update", "write"), ("<module>", "call")]
    assert (session.stop["reason"], session.value("weight")) == ("exception", 1)
    assert "would store -inf in a variable" in session.fault()
    for step in ("next", "stepOut"):
        assert (session.go(step), session.value("weight")) == ("write", 1)
        assert "Continue will accept" in session.fault()
    session.arm("next")
    assert (session.go(), session.value("weight")) == ("next", -math.inf)


@pytest.mark.core
@pytest.mark.parametrize(("step", "jit"), [("next", False), ("stepOut", False), ("next", True)])
def test_a_step_off_a_one_line_loss_stays_where_it_can_be_repaired(session, program, step, jit):
    fitting = program(
        f"""
        def relative_error(y_true, y_pred):
            return tf.reduce_mean(tf.abs(y_true - y_pred) / y_true)  # @fault

        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("adam", relative_error, jit_compile={jit})
        model.fit(np.ones((3, 1)), np.array([[1.0], [0.0], [2.0]]), batch_size=1, shuffle=False, verbose=0)
        result = all(np.isfinite(each).all() for each in model.get_weights())
        """,
        imports=KERAS,
    )
    assert session.start(fitting, filters=NAN) == "fault"
    for _ in range(2):
        assert session.go(step) == "fault"
        assert "Continue will accept" in session.fault()
        assert session.value("y_true, np.isfinite(model.get_weights()[0]).all()") == [[[0]], True]
    session.evaluate("y_true = y_true + 1", "repl")
    assert session.finish()["result"] is True


def test_the_graph_scope_lists_what_is_quiet_and_ticking_again_clears_it(session, program):
    repeating = program("""
        @tf.function
        def run(x):
            y = x + 0  # @look
            return tf.math.log(y)  # @fault

        for _ in range(4):
            run(tf.constant(0.0))
    """)
    assert [session.start(repeating, "look", filters=NAN), session.go(), session.go()] == ["look", "fault", "look"]
    assert session.rows("Graph")[f"quiet: Log at program.py:{repeating.marks['fault']}"] == "in run"
    assert session.go() == "look"
    for filters in ([], NAN):
        session.request("setExceptionBreakpoints", filters=filters)
    assert session.go() == "fault"


def test_a_part_that_runs_unchecked_is_an_important_notice(session, program):
    old_style = program("""
        @tf.function
        def unchecked(x):
            return tf.raw_ops.Switch(data=x, pred=True)[1]

        unchecked(tf.constant(1.0))
    """)
    assert session.start(old_style, filters=NAN) is None
    assert "unchecked is not checked for faults" in session.output("important")


def test_eager_training_is_said_to_be_unchecked_when_it_starts(program):
    training = program("""
        w = tf.Variable(1.0)
        with tf.GradientTape() as tape:
            loss = w * w
        print("before", file=__import__("sys").stderr)
        tape.gradient(loss, w)
        print("after", file=__import__("sys").stderr)
    """)
    command = [sys.executable, "-m", "tf_dap", "run", "--nan", training.path]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    _, notice, last = lines[lines.index("before") :]
    assert ("Eager ops are not checked" in notice, last) == (True, "after")
