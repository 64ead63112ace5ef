"""What the "not learning" filter stops for, and what it lets be."""

import textwrap
from pathlib import Path

import pytest

from support.session import Program

HEALTHY = sorted((Path(__file__).parent / "healthy").glob("*.py"))


def training(body, state="", rate=0.05, steps=25, jit=False):
    return f"""
tf.random.set_seed(0)
w, v = tf.Variable(tf.random.normal([3, 8]), name="w"), tf.Variable(tf.random.normal([8, 1]) / 4, name="v")
weights, x = [w, v], tf.random.normal([16, 3])
{state}
@tf.function(jit_compile={jit})
def step(x, y):
    with tf.GradientTape() as tape:
{textwrap.indent(textwrap.dedent(body).strip(), " " * 8)}
    for weight, gradient in zip(weights, tape.gradient(loss, weights)):
        if gradient is not None:
            weight.assign_sub({rate} * gradient)  # @update
    return loss
result = [step(x, x[:, :1]) for _ in range({steps})]
"""


def fitted(layer, optimizer):
    return f"""
import keras
from keras import layers
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).random((320, 3))
model = keras.Sequential([keras.Input((3,)), {layer}, layers.Dense(1)])  # @cause
model.compile({optimizer}, "mse")
result = model.fit(x, x[:, 0], batch_size=4, verbose=0).history
"""


FIT = "\nloss = tf.reduce_mean((h @ v - y) ** 2)"
CLASSES = "\nloss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tf.cast(y[:, 0] > 0, tf.int32), p))"
CUSTOM = """
@tf.custom_gradient
def clipped(t):
    def backward(upstream):
        return {}  # @cause
    return tf.clip_by_value(t, -1, 1), backward
"""
BROKEN = {
    "cut": (training("h = tf.round(x @ w)  # @cause" + FIT), "No gradient reaches w, because"),
    "sign": (training("h = x @ tf.sign(w)  # @cause" + FIT), "rounds (Sign)"),
    "cut under XLA": (training("h = tf.round(x @ w)  # @cause" + FIT, jit=True), "rounds"),
    "cut in a loop": (training("h = x @ w\nfor _ in tf.range(2):\n    h = tf.floor(h)  # @cause" + FIT), "rounds"),
    "py_function": (
        training("loss = tf.py_function(lambda t: t.numpy(), [tf.reduce_sum(x @ w @ v)], tf.float32)  # @cause"),
        "through NumPy",
    ),
    "unused": (training("h = x @ w" + FIT, "weights += [tf.Variable(0.0, name='spare')]  # @cause"), "reaches spare"),
    "dead": (training("h = tf.nn.relu(x @ w - 40)  # @cause\nh = tf.nn.relu(h)" + FIT), "is dead"),
    "dead after a loop": (
        training("h = x @ w\nfor _ in tf.range(2):\n    h = tf.sin(h)\nh = tf.nn.relu(h - 2)  # @cause" + FIT),
        "is dead",
    ),
    "dead with decay": (training("h = tf.nn.relu6(x @ w - 40)  # @cause" + FIT + " + tf.nn.l2_loss(w)"), "is dead"),
    "dead in a Sequential": (
        fitted("layers.Dense(4, 'relu', bias_initializer=keras.initializers.Constant(-30))", "'adam'"),
        "dense",
    ),
    "saturated": (training("h = tf.tanh(x @ w + 40)  # @cause" + FIT, rate=0.001), "is saturated"),
    "dead output": (training("loss = tf.reduce_mean((tf.nn.relu(x @ w @ v - 99) - y) ** 2)  # @cause"), "is dead"),
    "broadcast": (training("loss = tf.reduce_mean(tf.abs(x @ w @ v - y[:, 0]))  # @cause"), "gives [16, 16]"),
    "softmax twice": (training("p = tf.nn.softmax(x @ w)\nh = tf.nn.softmax(p)  # @cause" + FIT), "a second softmax"),
    "softmax as logits": (training("p = tf.nn.softmax(x @ w * v[0])" + CLASSES + "  # @cause"), "takes logits"),
    "sigmoid as logits": (
        training("loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(y, tf.sigmoid(x @ w @ v)))  # @cause"),
        "probabilities of the sigmoid",
    ),
    "upstream": (training("h = clipped(x @ w)" + FIT, CUSTOM.format("tf.cast(abs(t) < 1, t.dtype)"), 1e-3), "upstream"),
    "small updates": (training("h = x @ w" + FIT, rate=1e-8, steps=70).replace("@update", "@cause"), "is being learnt"),
    "large updates": (training("h = tf.sin(x @ w)" + FIT, rate=3.0).replace("@update", "@cause"), "Lower the learning"),
}
SOUND = {
    "stop_gradient": training("h = tf.stop_gradient(x @ w)" + FIT),
    "straight through": training("h = x @ w\nh += tf.stop_gradient(tf.round(h) - h)" + FIT),
    "custom gradient": training("h = clipped(x @ w)" + FIT, CUSTOM.format("upstream")),
    "frozen": training("h = x @ w * scale" + FIT, "scale = tf.Variable(1.0, trainable=False)\nweights += [scale]"),
    "pairs": training("s = (x @ w @ v)[:, 0]\nloss = tf.reduce_mean((s[:, None] - y[:, 0]) ** 2)"),
    "hinge that is met": training("loss = tf.reduce_mean(tf.nn.relu(x @ w @ v - 99)) + tf.nn.l2_loss(w) / 99"),
    "PReLU of positive numbers": fitted("layers.Dense(4, 'sigmoid'), layers.PReLU()", "'adam'"),
    "accumulation": fitted("layers.Dense(4)", "keras.optimizers.Adam(gradient_accumulation_steps=70)"),
    "at the optimum": training("loss = tf.reduce_mean((w - start) ** 2) + 1", "start, weights = w + 0, [w]", steps=70),
    "warm-up": training("h = x @ w" + FIT, "n = tf.Variable(0.0)", "n.assign_add(1e-8)", 100),
}


@pytest.mark.parametrize("name", BROKEN)
def test_it_stops_once_at_the_line_to_blame(engine, program, name):
    source, said = BROKEN[name]
    written = program(source)
    outcome = engine.run(written, not_learning=True, on_stop=lambda stop: (stop.mark, stop.fault))
    assert [mark for mark, _ in outcome.stops] == ["cause"], outcome.stops
    assert said in outcome.stops[0][1]
    assert (outcome.result, outcome.said) == (engine.plain(written).result, [])


@pytest.mark.parametrize("name", SOUND)
def test_what_is_meant_is_no_finding(engine, program, name):
    outcome = engine.run(program(SOUND[name]), not_learning=True, on_stop=lambda stop: stop.fault)
    assert (outcome.stops, outcome.said) == ([], [])


@pytest.mark.parametrize("path", HEALTHY, ids=lambda path: path.stem)
def test_a_healthy_model_trains_300_steps_in_silence(engine, path):
    outcome = engine.run(Program(path), not_learning=True, on_stop=lambda stop: stop.fault)
    assert (outcome.stops, outcome.said, outcome.error) == ([], [], None)
    assert max(sample["step"] for sample in outcome.samples) > 250


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_trace_that_fails_for_want_of_gradients_stops_at_the_cut(engine, program, library):
    source = f"""
        import {library} as keras

        def misses(labels, scores):
            return tf.abs(labels - tf.cast(tf.argmax(scores, 1), tf.float32))  # @cause

        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        model.compile("sgd", misses)
        try:
            model.fit(np.ones((4, 3)), np.ones(4), verbose=0)
        except ValueError as error:
            result = "No gradients provided" in str(error)
    """
    outcome = engine.run(program(source), not_learning=True, on_stop=lambda s: (s.mark, s["scores.shape[-1]"], s.fault))
    ((mark, width, text),) = outcome.stops
    assert (mark, width, outcome.result) == ("cause", 2, True)
    assert "is an argmax" in text
