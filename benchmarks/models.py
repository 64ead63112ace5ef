"""The program that step_time.py runs: it trains one model, and prints its step times as JSON.

Under tf-dap it alternates blocks of steps with and without its hooks, so that both see the same machine.
"""

import json
import os
import statistics
import sys
import tempfile
import time

import numpy as np
import tensorflow as tf

model_name, tool = sys.argv[1:3]
keras = __import__("tf_keras" if model_name == "seeded" else "keras")
layers = keras.layers
BLOCK, SECONDS = 10, float(os.environ.get("SECONDS_PER_RUN", "5"))


def normalize(t):
    centered = t - tf.reduce_mean(t, -1, keepdims=True)
    return centered * tf.math.rsqrt(tf.reduce_mean(centered * centered, -1, keepdims=True) + 1e-5)  # @watch


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = layers.Dense(192), layers.Dense(64)
        self.up, self.down = layers.Dense(128, activation="relu"), layers.Dense(64)

    def call(self, x):
        q, k, v = tf.split(self.qkv(x), 3, -1)
        x = x + self.out(tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 8.0) @ v)
        return x + self.down(self.up(x))


def body():
    dense = [layers.Rescaling(1e-3), layers.Dense(256, activation="relu"), layers.Dense(128, activation="relu")]
    if model_name == "transformer":
        return [layers.Embedding(1000, 64), *(Block() for _ in range(4)), layers.GlobalAveragePooling1D()]
    if model_name == "lstm":
        return [layers.Embedding(1000, 64), layers.LSTM(64, dropout=0.2)]
    return [*dense[:2], layers.Dropout(0.2, seed=1), dense[2]] if model_name == "seeded" else dense


def switch_hooks(on):
    """`tf_dap.enable()` would also search the heap, and the steps after it would start with cold caches."""
    runtime = sys.modules["tf_dap.runtime.start"].current().runtime
    (runtime.resume if on else runtime.suspend)()


class Clock(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.steps = {True: [], False: []}
        self.late_steps = {True: [], False: []}  # all of them, for a cost that only a few steps have
        self.is_on, self.first_ended, self.latest = True, None, 0.0

    def on_train_batch_end(self, batch, logs=None):
        self.first_ended = self.first_ended or time.time()
        if batch >= BLOCK and batch % BLOCK > 1:
            self.steps[self.is_on].append(time.perf_counter() - self.latest)
        if batch > 300:
            self.late_steps[self.is_on].append(time.perf_counter() - self.latest)
        if batch % BLOCK == 0 and batch > BLOCK and tool == "alternate":
            self.is_on = not self.is_on
            switch_hooks(self.is_on)
        self.model.stop_training = batch > 4 * BLOCK and time.time() - self.first_ended > SECONDS
        self.latest = time.perf_counter()


with tempfile.TemporaryDirectory() as folder:
    if tool == "check_numerics":
        tf.debugging.enable_check_numerics()
    if tool == "dump":
        tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH")
    model = keras.Sequential([keras.Input((32,)), *body(), layers.Lambda(normalize), layers.Dense(1)])
    model.compile("adam", "mse", run_eagerly=tool == "eager", jit_compile=False)
    tokens, clock = np.random.default_rng(0).integers(0, 1000, (32 * 8000, 32)).astype("float32"), Clock()
    model.fit(tokens, tokens[:, :1] / 1000, batch_size=32, verbose=0, callbacks=[clock])
    on, off = (statistics.median(clock.steps[state] or [0]) for state in (True, False))
    means = [statistics.fmean(clock.late_steps[state] or [0]) for state in (True, False)]
    print("timing", json.dumps({"on": on, "off": off, "means": means, "first_ended": clock.first_ended}), flush=True)
