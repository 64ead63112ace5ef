"""Time per line and long waits, as the editor shows them."""

import re

import pytest

from .launch_json import write_launch_json

pytestmark = pytest.mark.vscode

ATTENTION = """\
import tensorflow as tf

weights = [tf.Variable(tf.random.normal([128, 128], stddev=0.1)) for _ in range(3)]


def attend(x):
    queries, keys, values = [x @ w for w in weights]
    scores = tf.matmul(queries, keys, transpose_b=True)
    attention = tf.nn.softmax(scores)
    return attention @ values


@tf.function
def train_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(attend(x) - x))
    for w, gradient in zip(weights, tape.gradient(loss, weights)):
        w.assign_sub(0.01 * gradient)


batch = tf.random.normal([8, 256, 128])
for _ in range(40):
    train_step(batch)
"""
SLOW = """\
import pathlib

import tensorflow as tf


@tf.function
def step(x):
    while not pathlib.Path(__file__).with_name("seen").exists():
        pass
    return x + 1


step(tf.constant(1.0))
"""


def test_times_stand_beside_the_lines_and_on_the_lenses(open_workbench, workspace, bare_python):
    (workspace / "attention.py").write_text(ATTENTION)
    write_launch_json(workspace, python=str(bare_python), profile=True)
    workbench = open_workbench("attention.py")
    workbench.start_debugging()
    times = re.compile(r"\d+%( slowest)? · \S+ ms")
    workbench.until(lambda: times.search(workbench.line_as_shown("softmax(scores)")), "a line's time")
    workbench.until(lambda: [bool(times.search(lens)) for lens in workbench.code_lenses()] == [True] * 2, "two lenses")
    workbench.wait_for_end()
    workbench.toggle_side_bar()
    workbench.photograph("profile")


def test_a_long_trace_shows_as_a_notification(open_workbench, workspace, bare_python):
    (workspace / "slow.py").write_text(SLOW)
    write_launch_json(workspace, python=str(bare_python))
    workbench = open_workbench("slow.py")
    workbench.start_debugging()
    workbench.until(lambda: "tf-dap: Tracing a graph" in workbench.notifications(), "the progress")
    workbench.photograph("progress")
    (workspace / "seen").touch()
    workbench.until(lambda: "Tracing a graph" not in workbench.notifications(), "its end")
    workbench.wait_for_end()
