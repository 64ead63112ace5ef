"""Writes random training steps, with one planted NaN or Inf or with none.

Every value reaches a variable. Decoys make NaNs and Infs that get nowhere.
"""

import random

DTYPES = ["float32", "float32", "float64", "float16", "bfloat16"]
SOUND = [
    "({a} + {b}) / 2",
    "{a} * tf.tanh({b})",
    "tf.tanh({a} @ {b})",
    "tf.where({a} > {b}, {a}, {b})",
    "tf.nn.softmax({a})",
    "tf.sigmoid(tf.transpose({a}))",
]
DECOYS = [
    "{a} + tf.stop_gradient(tf.where({b} > 9, tf.sqrt({b} - 9), zero))",
    "tf.nn.softmax(tf.where([True, False], {a}, tf.constant(-np.inf, dtype)))",
    "{a} * tf.gather(labels, 0)",
    "{a} + tf.stop_gradient(tf.reduce_sum({b} * labels, 1))[0] * zero",
    "{a} * tf.where(tf.math.is_nan(labels), zero, labels)",
    "{a} * tf.stop_gradient(1 / (1 + tf.exp(tf.abs({b}) + 800)))",
    "tf.minimum({a}, tf.constant(np.inf, dtype))",
]
FORWARD = [
    "tf.math.log({a} * zero)",
    "tf.sqrt(-1 - tf.abs({a}))",
    "{a} / ({b} * zero)",
    "(tf.abs({a}) + 1) / 0.0",
    "{a} + tf.constant(1, dtype) / tf.constant(0, dtype)",
    "tf.exp(tf.abs({a}) + 800)",
    "{a} * np.array([1, np.nan])",
    "(tf.abs({a}) + 1) * np.inf",
    "tf.math.rsqrt({a} * zero)",
    "tf.reduce_sum({a} * zero + dtype.max, 0) + {b}",
    "tf.nn.softmax(tf.where([[True], [False]], {a}, tf.constant(-np.inf, dtype)))",
    "({a} * zero + dtype.max) @ ({b} * zero + 2)",
]
BACKWARD = ["tf.sqrt({a} * zero)", "({a} * zero) ** 0.5", "tf.where({a} > 99, tf.math.log({a} * zero), {b})"]
WRITES = ["full.assign_add({a} * zero + dtype.max)", "full.assign_sub({a} * zero - dtype.max)"]


def source(seed, is_planted):
    """The planted line is marked `fault`."""
    rng, lines, count = random.Random(seed), [], 6
    dtype, jit, kind = rng.choice(DTYPES), rng.random() < 0.4, rng.choice([FORWARD, FORWARD, FORWARD, BACKWARD, WRITES])
    planted = rng.randrange(count) if is_planted else None
    for k in range(count):
        name, operands = f"v{k + 1}", {each: f"v{rng.randrange(k + 1)}" for each in "ab"}
        expression = rng.choice(kind if k == planted else rng.choice([SOUND, SOUND, DECOYS])).format(**operands)
        is_write = k == planted and kind is WRITES
        body = [f"{expression}  # @fault", f"{name} = v0 * 1"] if is_write else [f"{name} = {expression}"]
        body[0] += "  # @fault" * (k == planted and not is_write)
        inside = [f"    {line}" for line in body]
        lines += rng.choice(
            [
                body,
                body,
                [f"{name} = v0", "if zero < 1:", *inside],
                [f"{name} = v0", "for _ in tf.range(2):", *inside],
                [f"{name} = v0", "for _ in tf.range(2):", "    steps.assign_add(1)", *inside],
                ["@tf.function", f"def inner{k}():", *inside, f"    return {name}", f"{name} = inner{k}()"],
            ]
        )
    total = " + ".join(f"v{k + 1}" for k in range(count))
    taped = "\n".join(f"        {line}" for line in ["v0 = x * w", *lines, f"loss = {total}"])
    return f"""import numpy as np
import tensorflow as tf
dtype = tf.{dtype}
w, losses, steps = tf.Variable(tf.ones([2, 2], dtype)), tf.Variable(tf.zeros([2, 2], dtype)), tf.Variable(0)
full = tf.Variable(tf.fill([2, 2], tf.constant(dtype.max, dtype)))
@tf.function(jit_compile={jit})
def train(x, labels, zero):
    with tf.GradientTape() as tape:
{taped}
    losses.assign_add(loss)
    w.assign_sub(tape.gradient(loss, w) / 64)
given = [[0.5, 0.25], [0.75, 0.125]], [[1, 0.5], [np.nan, 1]], 0
train(*(tf.constant(each, dtype) for each in given))
result = w, losses, full, steps
"""
