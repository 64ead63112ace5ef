"""The line that constructs a built-in layer, loss, metric or optimizer is that part's line."""

import random

import numpy as np
import pytest

from support import seeds
from support.client import RequestFailed
from support.compare import assert_close

both = pytest.mark.parametrize("package", ["keras", "tf_keras"])


def imports(package="keras"):
    lines = ["import numpy as np", "import tensorflow as tf", f"import {package} as keras", "layers = keras.layers"]
    return "\n".join([*lines, "keras.utils.set_random_seed(0)", ""])


def start_at_fit(session, program, *marks, **points):
    """Let Python construct the model, and then arm its lines."""
    assert session.start(program, "fit") == "fit"
    session.arm(*marks, **points)
    return session.go()


def steps(session, count, how="next"):
    return [session.go(how) for _ in range(count)]


LISTED = """
    model = keras.Sequential([
        layers.Dense(2, kernel_initializer="ones", name="first"),  # @first
        layers.Lambda(
            lambda t: t * 3,  # @lambda
        ),
        layers.Dense(  # @last
            1,  # @units
            kernel_initializer="ones",
            name="last",
        ),
    ])
    model.compile("sgd", "mse", metrics=["mae"], jit_compile=XLA)  # @compile
    x, y = np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[1.0], [2.0]])
    history = model.fit(x, y, batch_size=1, shuffle=False, verbose=0)  # @fit
    result = history.history, model.get_weights()  # @end
    """


@pytest.fixture
def listed(program):
    return lambda package="keras", xla=False: program(LISTED.replace("XLA", str(xla)), imports=imports(package))


@both
@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.core
def test_steps_go_through_the_layers_to_the_loss(session, stock, listed, package, xla):
    assert start_at_fit(session, listed(package, xla), "first") == "first"
    assert session.stack() == [("first", "first"), ("<module>", "fit")]
    assert session.value("inputs, outputs, kernel, layer.units") == [[[1, 2]], [[3, 3]], [[1, 1], [1, 1]], 2]
    assert session.evaluate("float(batch[1][0, 0])", depth=1)["result"] == "1.0"
    lambda_line = session.program.marks["lambda"] - 1
    assert steps(session, 3) == [lambda_line, "last", "compile"]
    assert session.value("y_true, y_pred, loss") == [[[1]], [[18]], 289]
    assert steps(session, 2, "stepBack") == ["last", lambda_line]
    assert steps(session, 3) == ["last", "compile", "first"]
    assert session.value("inputs") == [[3, 4]]
    assert session.go("stepIn") == "lambda"
    assert session.stack() == [("<lambda>", "lambda"), ("<module>", "fit")]
    assert_close(session.finish()["result"], stock.run(listed(package, xla))["result"])


def test_a_step_out_of_a_layer_ends_after_fit(session, listed):
    start_at_fit(session, listed(), "first")
    session.arm()
    assert session.go("stepOut") in ("fit", "end")
    assert "batch" not in session.rows()


@both
def test_a_condition_is_quiet_until_the_graph_runs_and_an_edit_reaches_the_loss(session, listed, package):
    condition = {"condition": "inputs[0, 0] > 10 and layer.units == 1"}
    logpoint = {"logMessage": "kernel {kernel.shape[0]}"}
    assert session.start(listed(package), units=condition, first=logpoint) in ("last", None)
    session.finish()
    assert "Breakpoint at" not in session.output()
    assert session.output().count("kernel 2") == 2

    assert session.start(listed(package), units={"condition": "outputs[0, 0] > 17"}) == "last"
    session.evaluate("outputs = outputs * 0", "repl")
    assert session.go("next") == "compile"
    assert session.value("loss") == 1


def test_a_condition_on_a_name_that_the_line_reads_still_stops_python(session, program):
    sweep = program(
        """
        model = keras.Sequential([layers.Dense(1)])
        for loss in ("mse", "mae"):
            model.compile("sgd", loss)  # @compile
        """,
        imports=imports(),
    )
    assert session.start(sweep, compile={"condition": "loss == 'mae'"}) == "compile"
    assert session.remaining("loss") == [("compile", "mae")]


@both
def test_layers_of_a_loop_a_helper_and_a_nested_model(session, program, package):
    nested = program(
        """
        def block(units):
            return keras.Sequential([
                layers.Dense(units),  # @dense
                layers.ReLU(),  # @relu
            ])

        model = keras.Sequential()
        for index in range(2):
            model.add(block(3 + index))
            model.add(layers.Rescaling(2.0))  # @scale
        model.add(layers.Bidirectional(layers.SimpleRNN(2)))  # @both_ways
        result = model.predict(np.ones((1, 2, 2)), verbose=0)  # @fit
        """,
        imports=imports(package),
    )
    start_at_fit(session, nested, "dense", "both_ways", scale={"condition": "index == 0"})
    assert session.value("units") == 3
    assert session.remaining("outputs.shape[-1]") == [("dense", 3), ("scale", 3), ("dense", 4), ("both_ways", 4)]


@both
def test_a_loss_a_metric_and_an_optimizer_have_their_own_lines(session, program, package):
    settings = program(
        """
        model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
        model.compile(  # @compile
            optimizer=keras.optimizers.SGD(0.25),  # @optimizer
            loss=keras.losses.MeanSquaredError(),  # @loss
            metrics=[
                "mse",
                keras.metrics.MeanAbsoluteError(),  # @metric
            ],
        )
        model.fit(np.array([[1.0]]), np.array([[3.0]]), verbose=0)  # @fit
        """,
        imports=imports(package),
    )
    assert start_at_fit(session, settings, "loss") == "loss"
    assert session.value("loss") == 4
    assert steps(session, 2) == ["compile", "optimizer"]
    assert session.value("gradients[0], variables[0]") == [[[-4]], [[2]]]
    assert session.go("next") == "metric"
    assert session.value("y_pred, metric.result()") == [[[1]], 2]


@both
def test_a_loaded_model_stops_once_and_its_layers_by_name(session, program, package, tmp_path):
    loaded = program(
        f"""
        stack = [keras.Input((2,)), layers.Rescaling(2.0, name="double"), layers.Rescaling(5.0)]
        keras.Sequential(stack, name="saved").save("{tmp_path}/model.keras")
        model = keras.models.load_model("{tmp_path}/model.keras")  # @load
        cut = keras.Model(model.inputs, model.layers[-1].output)
        result = model.predict(np.ones((1, 2)), verbose=0), cut.predict(np.zeros((1, 2)), verbose=0)  # @fit
        """,
        imports=imports(package),
    )
    session.start(loaded, "fit")
    session.arm("load")
    session.arm_names({"name": "double"})
    session.go()
    assert session.remaining("outputs") == [("load", [[number] * 2]) for number in (2, 10, 0, 0)]


@both
def test_a_layer_that_a_line_of_the_users_calls_stops_only_by_name(session, program, package):
    subclass = program(
        """
        class Net(keras.Model):
            def __init__(self):
                super().__init__()
                self.scale = layers.Rescaling(2.0, name="double")  # @made

            def call(self, x):
                return self.scale(x) + 1  # @call

        model = Net()
        result = model.predict(np.ones((1, 1)), verbose=0)  # @fit
        """,
        imports=imports(package),
    )
    session.start(subclass, "fit")
    session.arm("made")
    session.arm_names({"name": "double"})
    assert session.go() == "call"
    assert session.stack() == [("double", "call"), ("call", "call"), ("<module>", "fit")]
    session.evaluate("outputs = outputs * 10", "repl")
    assert session.go() is None
    assert session.finish()["result"] == [[21]]


@both
def test_a_step_goes_from_a_functional_model_to_its_loss(session, program, package):
    functional = program(
        """
        inner = keras.Sequential([layers.Dense(2)])  # @inner
        x = keras.Input((2,))
        h = inner(x)  # @h
        y = layers.Dense(1)(h)  # @y
        model = keras.Model(x, y)
        model.compile("sgd", "mse")  # @compile
        model.fit(np.ones((1, 2)), np.ones((1, 1)), verbose=0)  # @fit
        """,
        imports=imports(package),
    )
    assert start_at_fit(session, functional, "inner") == "inner"
    assert [line for _, line in session.stack()] == ["inner", "h", "fit"]
    assert steps(session, 3) == ["h", "y", "compile"]


@both
def test_faults_are_told_in_the_layers_terms(session, program, package):
    faulty = program(
        """
        model = keras.Sequential([
            layers.Dense(2, activation="relu", kernel_initializer="ones"),  # @dense
            layers.Rescaling(1e30, name="blow_up"),  # @fault
        ])
        model.compile("sgd", "mae")
        model.predict(np.full((1, 2), 1e12), verbose=0)
        model.fit(np.array([[np.nan, 0.0]]), np.ones((1, 2)), verbose=0)
        """,
        imports=imports(package),
    )
    assert session.start(faulty, filters=["tf_nan_inf"]) == "fault"
    assert session.fault().startswith("blow_up made Inf. The Mul op")
    assert session.go() == "dense"
    assert session.fault().startswith("The bad value came in with the batch")
    assert "gradient" not in session.fault().partition("\n")[0]


@both
def test_the_graph_scope_has_the_phase(session, program, package):
    phases = program(
        """
        model = keras.Sequential([layers.Dense(1)])  # @dense
        model.compile("sgd", "mse")
        x = np.ones((1, 1), "float32")
        model.fit(x, x, validation_data=(x, x), verbose=0)  # @fit
        model.evaluate(x, x, verbose=0)
        model.predict(x, verbose=0)
        """,
        imports=imports(package),
    )
    start_at_fit(session, phases, "dense")
    found = []
    while not session.is_idle:
        rows = session.rows("Graph")
        found.append((rows["phase"], rows.get("epoch"), rows["batch"]))
        session.go()
    assert found == [
        ("training", "1", "1"),
        ("validating", "1", "1"),
        ("evaluating", None, "1"),
        ("predicting", None, "1"),
    ]


def test_an_endless_dataset_is_named(session, program):
    endless = program(
        """
        model = keras.Sequential([layers.Dense(1)])  # @dense
        model.compile("sgd", "mse")
        x = np.ones((1, 1), "float32")
        data = tf.data.Dataset.from_tensors((x, x)).repeat()
        model.evaluate(data, steps=1, verbose=0)  # @fit
        model.evaluate(data, verbose=0)
        """,
        imports=imports(),
    )
    start_at_fit(session, endless, "dense")
    assert "dataset" not in session.rows("Graph")
    session.go()
    assert session.rows("Graph")["dataset"].startswith("has no end")
    session.evaluate("model.stop_evaluating = True", "repl")


def test_a_pause_lands_in_a_graph_that_has_no_line(session, program):
    no_lines = program(
        """
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor() as pool:  # whose thread has no line of ours
            model = pool.submit(keras.models.clone_model, keras.Sequential([layers.ReLU()])).result()
            pool.submit(model.compile, loss="mse").result()
        x = np.ones((1, 1), "float32")
        model.evaluate(tf.data.Dataset.from_tensors((x, x)).repeat(), verbose=0)  # @loop
        """,
        imports=imports(),
    )
    session.start(no_lines, "loop")
    session.arm()
    session.arm_names({"name": "op:Relu"})
    session.go()
    session.arm_names()
    session.resume()
    session.event("continued")
    session.request("pause", threadId=session.thread_id)
    assert session.wait() == "loop"
    rows = session.rows("Graph")
    session.evaluate("model.stop_evaluating = True", "repl")
    assert rows["phase"] == "evaluating"


@both
def test_errors_read_as_in_a_plain_run(session, stock, program, package):
    failing = program(
        """
        import traceback

        def text_of(attempt):
            try:
                attempt()
            except Exception:
                return [line for line in traceback.format_exc().splitlines() if "File" in line]

        model = keras.Sequential([keras.Input((2,)), layers.Dense(1)])
        model.compile("sgd", "mse")
        result = [
            text_of(lambda: model.compile("no such optimizer")),
            text_of(lambda: keras.optimizers.Adam(no_such=1)),
            text_of(lambda: keras.losses.MeanSquaredError(reduction="no such")),
            text_of(lambda: layers.Dense()),
        ]
        """,
        imports=imports(package),
    )
    found = session.run(failing)["result"]
    assert all(found)
    assert found == stock.run(failing)["result"]


def test_an_eager_model_says_that_its_lines_do_not_stop(session, program):
    eager = program(
        """
        model = keras.Sequential([layers.Dense(1)])  # @dense
        model.compile("sgd", "mse", run_eagerly=True)
        model.fit(np.ones((1, 1)), np.ones((1, 1)), verbose=0)
        """,
        imports=imports(),
    )
    assert session.start(eager, dense={"condition": "outputs[0, 0] > 0"}) is None
    assert "run_eagerly" in session.output()


def test_models_are_freed(session, program):
    freed = program(
        """
        import gc, weakref

        def train():
            layer = layers.Dense(1)
            model = keras.Sequential([layer])
            model.compile(keras.optimizers.SGD(), "mse", metrics=[keras.metrics.MeanAbsoluteError()])
            model.fit(np.ones((1, 1)), np.ones((1, 1)), verbose=0)
            return weakref.ref(model), weakref.ref(layer)

        references = train()
        keras.backend.clear_session()
        gc.collect()
        result = [reference() is None for reference in references]
        """,
        imports=imports(),
    )
    assert session.run(freed)["result"] == [True, True]


def test_probabilities_that_the_loss_passes_by_cannot_be_set(session, program):
    classifier = program(
        """
        model = keras.Sequential([layers.Dense(2, "softmax")])  # @dense
        model.compile(
            keras.optimizers.SGD(),  # @optimizer
            "sparse_categorical_crossentropy",
        )
        model.fit(np.ones((1, 1)), np.ones(1), verbose=0)  # @fit
        """,
        imports=imports(),
    )
    start_at_fit(session, classifier, "dense", "optimizer")
    with pytest.raises(RequestFailed, match="from the logits"):
        session.evaluate("outputs = outputs * 0", "repl")
    assert session.go() == "optimizer"
    assert session.value("len(gradients)") == 2


def test_an_applications_line_stops_once_and_a_condition_waits_for_its_names(session, program):
    library = program(
        """
        base = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, include_top=False)  # @base
        model = keras.Sequential([
            base,
            layers.Lambda(lambda t: t + 1),  # @lambda
        ])
        model.predict(np.ones((1, 32, 32, 3)), verbose=0)
        """,
        imports=imports(),
    )
    waits = {"condition": "outputs.shape[-1] == 256"}
    session.start(library, **{"base": waits, "lambda": waits})
    assert session.remaining("inputs.shape[-1]") == [("base", 3), ("lambda", 256)]
    assert "Breakpoint at" not in session.output()


def test_a_misspelt_name_in_a_condition_is_reported(session, program):
    misspelt = program("keras.Sequential([layers.Dense(1)])  # @dense", imports=imports())
    session.start(misspelt, dense={"condition": "unitz > 4"})
    session.finish()
    assert "unitz" in session.output()


# Generated models

ON_SEQUENCES = [
    "layers.Dense({n}, activation='tanh')",
    "layers.Conv1D({n}, 2, padding='same', activation='relu')",
    "layers.LayerNormalization()",
    "layers.BatchNormalization()",
    "layers.LSTM({n}, return_sequences=True)",
    "layers.GRU({n}, return_sequences=True)",
    "layers.TimeDistributed(layers.Dense({n}))",
    "layers.Lambda(lambda t: t * t)",
    "layers.Softmax()",
    "layers.AveragePooling1D(2, strides=1, padding='same')",
]
POOLS = ["layers.Flatten()", "layers.GlobalMaxPooling1D()", "layers.SimpleRNN({n})"]
GENERATED = """
stack = [
{items}
]
model = keras.Sequential([keras.Input((3, 2)), *stack])
model.compile("sgd", "mse", jit_compile={xla})
x, y = np.random.default_rng(0).normal(size=(2, 4, 3, 2)).astype("float32")
y = y[:, 0]

saved = model.get_weights()
with tf.GradientTape() as tape:
    tensors = [tf.constant(x)]
    tape.watch(tensors)
    for each in stack:
        tensors.append(each(tensors[-1], training=True))
    eager_loss = tf.reduce_mean((tensors[-1] - y) ** 2)
eager = {{"values": tensors, "gradients": tape.gradient(eager_loss, tensors)}}
model.set_weights(saved)
model.fit(x, y, shuffle=False, verbose=0)  # @fit
"""


@pytest.mark.parametrize("seed", seeds.chosen(6))
def test_each_layer_of_a_generated_model_has_eagers_values_and_gradients(session, program, seed):
    choose = random.Random(seed)
    first = choose.choice(ON_SEQUENCES[:7])  # which has weights, so that the tape watches all that follows
    kinds = [first, *choose.choices(ON_SEQUENCES, k=choose.randint(1, 3)), choose.choice(POOLS), "layers.Dense(2)"]
    items = [f"    {kind.format(n=choose.randint(2, 4))},  # @layer{index}" for index, kind in enumerate(kinds)]
    source = GENERATED.format(items="\n".join(items), xla=seed % 3 == 2)
    session.start(program(source, imports=imports(["keras", "tf_keras"][seed % 2])), "fit")
    eager = session.value("eager")
    session.arm("layer0")
    session.go()
    session.arm()
    for index in range(len(kinds)):
        assert session.stack()[0][1] == f"layer{index}"
        found = session.value("inputs, outputs, tfd.grad(outputs)")
        wanted = [eager["values"][index], eager["values"][index + 1], eager["gradients"][index + 1]]
        if index:
            found.append(session.value("tfd.grad(inputs)"))
            wanted.append(eager["gradients"][index])
        for got, expected in zip(found, wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=2e-3, atol=2e-4)
        session.go("next")
