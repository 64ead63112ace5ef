"""Keras 3 and tf_keras, beyond a plain `fit`."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

from support.compare import assert_close

both = pytest.mark.parametrize("package", ["keras", "tf_keras"])


def imports(package):
    return f"import numpy as np\nimport tensorflow as tf\nimport {package} as keras\nkeras.utils.set_random_seed(0)\n"


@both
@pytest.mark.core
def test_a_functional_line_stops_when_its_layer_runs(session, program, package):
    functional = program(
        """
        def block(x, units):
            x = keras.layers.Dense(units, kernel_initializer="ones")(x)  # @rebound
            return x

        x = keras.Input((2,))
        h = keras.layers.Rescaling(2.0)(keras.layers.Rescaling(5.0)(x))  # @wired
        model = keras.Model(x, block(h, 1))
        plain = keras.Sequential([keras.Input((2,)), keras.layers.ReLU()])  # @sequential
        batches = np.arange(4, dtype="float32").reshape(2, 2)
        result = model.predict(batches, batch_size=1, verbose=0), plain.predict(batches, verbose=0)  # @predict
        """,
        imports=imports(package),
    )
    assert [session.start(functional, "wired", "rebound", "sequential"), session.go(), session.go()] == [
        *("wired", "rebound", "sequential")
    ]
    for batch in ([[0, 1]], [[2, 3]]):
        assert session.go() == "wired"
        assert session.stack() == [("<module>", "wired"), ("<module>", "predict")]
        assert session.value("x, h") == [batch, (np.array(batch) * 10).tolist()]
        assert session.go() == "rebound"
        assert session.value("x, units") == [(np.array(batch) * 10).tolist(), 1]
    assert [session.go(), session.go()] == ["sequential", None]
    assert session.finish()["result"][0] == [[10], [50]]


@both
def test_a_loaded_mixed_precision_model_stops_in_fit_evaluate_and_predict(session, stock, program, package, tmp_path):
    loaded = program(
        f"""
        class Halve(keras.layers.Layer):
            def call(self, t):
                return t / 2  # @halve

        keras.mixed_precision.set_global_policy("mixed_float16")
        try:
            keras.Sequential([keras.Input((2,)), Halve(), keras.layers.Dense(1)]).save("{tmp_path}/model.keras")
            model = keras.models.load_model("{tmp_path}/model.keras", custom_objects={{"Halve": Halve}})
            model.compile("sgd", "mse", steps_per_execution=2)
            x = np.arange(4, dtype="float32").reshape(2, 2)
            model.fit(x, x[:, :1], batch_size=1, shuffle=False, verbose=0)
            result = model.evaluate(x, x[:, :1], verbose=0), model.predict(x[1:], verbose=0)
        finally:
            keras.mixed_precision.set_global_policy("float32")
        """,
        imports=imports(package),
    )
    session.start(loaded, "halve")
    stops = session.remaining("t", "t.dtype.name")
    assert [t for _, t, _ in stops] == [[[0, 1]], [[2, 3]], [[0, 1], [2, 3]], [[2, 3]]]
    assert {dtype for _, _, dtype in stops} == {"float16"}
    assert_close(session.finish()["result"], stock.run(loaded)["result"])


def test_autograph_still_converts_a_layer_inside_a_functional_model(session, program):
    branching = program(
        """
        class Flip(keras.layers.Layer):
            def call(self, t):
                if tf.reduce_sum(t) < 0:
                    t = -t  # @flip
                return t

        model = keras.Sequential([keras.Input((1,)), Flip()])
        result = model.predict(np.array([[2.0], [-3.0]]), batch_size=1, verbose=0)
        """,
        imports=imports("tf_keras"),
    )
    session.start(branching, "flip")
    assert session.remaining("t") == [("flip", [[-3]])]
    assert session.finish()["result"] == [[2], [3]]


def test_library_source_stops_when_just_my_code_is_off(shared_sessions, program):
    session = shared_sessions(liveDatasets=True, justMyCode=False)
    path = Path(importlib.util.find_spec("keras").origin).parent / "src/layers/core/dense.py"
    line = next(
        n for n, text in enumerate(path.read_text().splitlines(), 1) if "ops.matmul(inputs, self.kernel)" in text
    )
    predicting = program(
        """
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="head")])
        model.predict(np.array([[3.0, 4.0]]), verbose=0)
        """,
        imports=imports("keras"),
    )
    session.begin(predicting)
    session.arm_lines([{"line": line}], path)
    assert session.go() == line
    assert session.value("inputs") == [[3, 4]]
    assert session.rows("Graph")["layer"] == "head (Dense)"
    session.finish()


@pytest.mark.parametrize("filters", [[], ["tf_nan_inf"]])
def test_seeded_dropout_in_tf_keras_trains_as_in_a_plain_run_across_a_late_breakpoint(session, stock, program, filters):
    training = program("""
        import tf_keras
        from tf_keras import layers

        def halve(t):
            return t / 2  # @halve

        tf_keras.utils.set_random_seed(3)
        body = [layers.GaussianNoise(0.1), layers.LSTM(4, dropout=0.3), layers.Lambda(halve)]
        model = tf_keras.Sequential([tf_keras.Input((3, 2)), *body, layers.Dropout(0.4), layers.Dense(1)])
        model.compile("sgd", "mse")
        x, result = np.random.rand(4, 3, 2), []
        for step in range(5):
            result.append(model.train_on_batch(x, x[:, 0, 0]))  # @step
        tf.random.set_seed(None)
    """)
    assert session.start(training, filters=filters, step={"condition": "step == 2"}) == "step"
    session.arm("halve")
    assert [session.go(), session.go()] == ["halve"] * 2
    assert_close(session.finish()["result"], stock.run(training)["result"])
