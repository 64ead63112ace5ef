"""Common mistakes between the data, the last layer and the loss: each stops once, on the line to change."""

import json
import subprocess
import textwrap

import pytest

from support.client import TF_DAP

DATA = """
import {package} as keras
layers = keras.layers
keras.utils.set_random_seed(3)
rng = np.random.default_rng(3)
kind = rng.integers(3, size=960)
x = (1.5 * rng.normal(size=(3, 5))[kind] + rng.normal(size=(960, 5))).astype("float32")
size = x[:, 0] - x[:, 2]
"""


def fitted(
    hidden="layers.Dense(16, 'relu')",
    last="layers.Dense(3, 'softmax')",
    loss="'sparse_categorical_crossentropy'",
    optimizer="keras.optimizers.Adam(0.005)",
    data="x, kind",
    epochs=8,
    before="",
    after="",
):
    return f"""
{textwrap.dedent(before)}
model = keras.Sequential([
    {hidden},  # @hidden
    {last},  # @last
])
optimizer = {optimizer}  # @optimizer
model.compile(optimizer, {loss})  # @compile
result = model.fit({data}, epochs={epochs}, verbose=0).history["loss"]  # @fit
{textwrap.dedent(after)}
"""


SUBCLASS = """
class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = layers.Dense(16, "relu")
        self.out = layers.Dense(1, "tanh")  # @last

    def call(self, x):
        return self.out(self.hidden(x))

model = Net()
"""
OWN_LOOP = """
model = keras.Sequential([keras.Input((5,)), layers.Dense(16, "relu"), layers.Dense(3)])
optimizer = keras.optimizers.Adam(2.0)  # @optimizer
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = cross_entropy(y, model(x))
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights))

for batch in tf.data.Dataset.from_tensor_slices((x, rng.permutation(kind))).batch(32).repeat(12):
    step(*batch)
"""
WORDS = """
words = np.array([f"w{number}" for number in range(100)])
texts = [" ".join(rng.choice(words, 8)) for _ in range(96)]
vectorize = layers.TextVectorization(output_sequence_length=8, standardize=None)
vectorize.adapt(texts)
model = keras.Sequential([vectorize, layers.Embedding(102, 4), layers.Flatten(), layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")
model.fit(tf.constant(texts), kind[:96] > 0, verbose=0)
model.predict(tf.constant([text.upper() for text in texts]), verbose=0)  # @predict
"""
UNFROZEN = """
norm = layers.BatchNormalization()  # @norm
model = keras.Sequential([keras.Input((5,)), norm, layers.Dense(1)])
for norm.trainable in (False, True):
    model.compile("adam", "mse")
    model.fit(x[:64] + 3, size[:64], verbose=0)
"""
SCHEDULED = """
drop = layers.Dropout(0.1)  # @drop
raise_rate = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(drop, "rate", 0.3))
"""
UNTRACKED = """
mixer = tf.Variable(tf.eye(5), name="mixer")  # @variable
"""
REGRESSION = {"last": "layers.Dense(1)", "loss": "'mse'", "data": "x, size"}
BINARY = {"last": "layers.Dense(1, 'sigmoid')", "loss": "'binary_crossentropy'"}
BY_KIND = "order = np.argsort(kind)"
TINY = "TINY = keras.initializers.RandomNormal(stddev=0.01, seed=1)"
RING = "ring = rng.normal(size=(960, 2))"
EARLY_END = "keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: setattr(model, 'stop_training', epoch > 6))"

# The source, the line to change, and a part of the message
MISTAKES = {
    "softmax of one": (
        fitted(**BINARY | {"last": "layers.Dense(1, 'softmax')"}, data="x, kind > 0"),
        "last",
        "always 1",
    ),
    "digits in a binary loss": (fitted(**BINARY), "compile", "go from 0 to 2"),
    "labels of -1 and 1": (fitted(**BINARY, data="x, np.sign(size)"), "compile", "Code the two classes as 0 and 1"),
    "no last activation": (fitted(last="layers.Dense(3)"), "last", "needs probabilities"),
    "relu before a cross-entropy": (fitted(last="layers.Dense(3, 'relu')"), "last", "needs probabilities"),
    "sigmoid for a quantity": (
        fitted(**REGRESSION | {"last": "layers.Dense(1, 'sigmoid')"}),
        "last",
        "between 0 and 1",
    ),
    "softmax for several labels": (fitted(loss="'binary_crossentropy'", data="x, x[:, :3] > -1"), "last", "at once"),
    "tanh in a subclass": (
        SUBCLASS + "model.compile('adam', 'mae')\nmodel.fit(x, 9 * size, verbose=0)",
        "last",
        "tanh",
    ),
    "accuracy of a regression": (fitted(**REGRESSION | {"loss": "'mse', metrics=['acc']"}), "compile", "mae"),
    "exact accuracy": (
        fitted(**BINARY | {"loss": "'bce', metrics=[keras.metrics.Accuracy()]"}, data="x, 1.0 * (size > 0)", epochs=1),
        "compile",
        "exactly",
    ),
    "mse on class numbers": (fitted(loss="'mse'", data="x, kind[:, None]"), "compile", "class numbers from 0 to 2"),
    "a large column": (fitted(data="x * [1, 1, 1, 1e5, 1], kind"), "fit", "in column 3, and the others stay under"),
    "saturating pixels": (
        fitted("layers.Dense(16, 'tanh')", data="235 + 3 * x, kind", optimizer="'sgd'"),
        "fit",
        "Inputs reach",
    ),
    "inputs that explode": (
        fitted(**REGRESSION | {"data": "100 * x, size"}, optimizer="'sgd'", epochs=1),
        "fit",
        "Inputs",
    ),
    "large targets": (fitted(**REGRESSION | {"data": "x, 5e4 + 1e3 * size"}), "fit", "targets are about 4"),
    "scaled twice": (fitted("layers.Rescaling(1 / 255)", data="x / 255, kind"), "fit", "scaled twice"),
    "high rate": (fitted(optimizer="keras.optimizers.RMSprop(3.0)"), "optimizer", "of 3 is too high"),
    "high rate in a loop": (OWN_LOOP, "optimizer", "of 2 is too high"),
    "low rate": (fitted(optimizer="keras.optimizers.SGD(1e-6)"), "optimizer", "of 1e-06 is too low"),
    "zeros": (fitted("layers.Dense(16, 'relu', kernel_initializer='zeros')"), "hidden", "start at 0"),
    "large weights": (
        fitted("layers.Dense(16, 'tanh', kernel_initializer=keras.initializers.RandomNormal(stddev=1e4))"),
        "hidden",
        "start at about",
    ),
    "linear": (fitted("layers.Dense(16)", **BINARY, before=RING, data="ring, ring.prod(1) > 0"), "hidden", "is linear"),
    "linear, and stopped early": (
        fitted(
            "layers.Dense(16)",
            **BINARY,
            before=RING,
            data=f"ring, ring.prod(1) > 0, callbacks=[{EARLY_END}]",
            epochs=99,
        ),
        "hidden",
        "is linear",
    ),
    "linear, with a little to gain": (
        fitted("layers.Dense(16)", **REGRESSION | {"data": "x[:, :1], x[:, 0] ** 2 + 2 * x[:, 0]"}, epochs=20),
        "hidden",
        "is linear",
    ),
    "small weights in a deep stack": (
        fitted(
            "*[layers.Dense(32, 'relu', kernel_initializer=TINY) for _ in range(4)]", optimizer="'sgd'", before=TINY
        ),
        "hidden",
        "start at about",
    ),
    "penalty": (
        fitted("layers.Dense(16, 'relu', kernel_regularizer=keras.regularizers.L2(99.0))"),
        "hidden",
        "too strong",
    ),
    "dropout": (fitted("layers.Dropout(0.99)"), "hidden", "drops 99%"),
    "sorted": (fitted(before=BY_KIND, data="x[order], kind[order], shuffle=False, batch_size=8"), "fit", "sorted"),
    "unrelated labels": (fitted(data="x, rng.permutation(kind)"), "fit", "do not seem to go with"),
    "another scale": (fitted(epochs=1, after="model.predict(x * 255, verbose=0)  # @predict"), "predict", "trained on"),
    "validation on another scale": (
        fitted(data="x, kind, validation_data=(x / 255, kind)"),
        "fit",
        "validation inputs",
    ),
    "missing class": (
        fitted(before=BY_KIND, data="x[order], kind[order], validation_split=(kind == 2).mean()"),
        "fit",
        "Class 2",
    ),
    "unknown words": (WORDS, "predict", "outside the vocabulary"),
    "reshuffled": (
        fitted(epochs=1, after="model.predict(tf.data.Dataset.from_tensor_slices(x).shuffle(9).batch(32))  # @predict"),
        "predict",
        "shuffled anew",
    ),
    "batch norm": (UNFROZEN, "norm", "was frozen"),
    "stale rate": (fitted("drop", before=SCHEDULED, data="x, kind, callbacks=[raise_rate]"), "drop", "still uses 0.1"),
    "untracked": (fitted("layers.Lambda(lambda t: t @ mixer, (5,))", before=UNTRACKED), "variable", "Nothing trains"),
}
ALSO_IN_KERAS_2 = ["softmax of one", "no last activation", "high rate", "linear", "another scale", "batch norm"]


@pytest.mark.parametrize(
    ("name", "package"), [*((name, "keras") for name in MISTAKES), *((name, "tf_keras") for name in ALSO_IN_KERAS_2)]
)
def test_a_mistake_stops_once_on_the_line_to_change(engine, program, name, package):
    source, mark, said = MISTAKES[name]
    written = program(DATA.format(package=package) + source)
    outcome = engine.run(written, not_learning=True, on_stop=lambda stop: (stop.mark, stop.fault))
    print(outcome.stops)
    assert [stopped_at for stopped_at, _ in outcome.stops] == [mark]
    assert said in outcome.stops[0][1]
    assert (outcome.said, outcome.error) == ([], None)


def test_the_stop_has_live_values_and_the_results_are_the_same(engine, program):
    written = program(DATA.format(package="keras") + MISTAKES["linear"][0])
    outcome = engine.run(written, not_learning=True, on_stop=lambda stop: stop["[*inputs.shape, layer.units]"])
    assert outcome.stops == [[32, 2, 16]]
    assert outcome.result == pytest.approx(engine.plain(written).result, rel=1e-4)


def test_a_short_fit_and_a_dropout_that_works_are_no_findings(engine, program):
    short = fitted(data="x[:320], rng.permutation(kind)[:320]", epochs=3)
    written = program(DATA.format(package="keras") + short + fitted("layers.Dense(256, 'relu'), layers.Dropout(0.8)"))
    assert engine.run(written, not_learning=True, on_stop=lambda stop: stop.fault).stops == []


def check(*arguments):
    return subprocess.run([*TF_DAP, "check", *arguments], capture_output=True, text=True, stdin=subprocess.DEVNULL)


def test_check_goes_on_past_findings_and_lists_them(program):
    source = fitted(last="layers.Dense(3)", epochs=1) + "breakpoint()\ntf.function(tf.sqrt)(-1.0)  # @nan\nprint('end')"
    written = program(DATA.format(package="keras") + source)
    done = check(written.path)
    assert done.returncode == 3
    end, first, *_, count = done.stdout.splitlines()
    assert (end, count) == ("end", "tf-dap: 2 findings.")
    assert first.startswith(f"{written.path}:{written.marks['last']}: Not learning: sparse_categorical_crossentropy")

    found = json.loads(check("--json", "--ignore", f"program.py:{written.marks['last']}", written.path).stdout)
    assert [(each["file"], each["line"], each["title"]) for each in found] == [
        (str(written.path), written.marks["nan"], "NaN or Inf")
    ]


def test_check_lists_a_childs_findings_and_keeps_the_status_of_a_clean_program(program):
    parent = program("""
        import subprocess, sys

        if sys.argv[1:] == ["child"]:
            tf.function(tf.sqrt)(-1.0)  # @nan
        elif sys.argv[1:]:
            subprocess.run([sys.executable, __file__, "child"])
        else:
            sys.exit(7)
    """)
    assert [each["line"] for each in json.loads(check("--json", parent.path, "parent").stdout)] == [parent.marks["nan"]]
    clean = check(parent.path)
    assert (clean.returncode, clean.stdout) == (7, "tf-dap: No findings.\n")
