"""The program that the benchmarks run. It trains one model: `models.py MODEL TOOL [SOCKET]`.

With a socket it trains only in the turns that step_time.py gives it, and reports each one's time and steps.
"""

import sys
import tempfile
import time
from multiprocessing.connection import Client

import numpy as np
import tensorflow as tf

model_name, tool, *address = sys.argv[1:]
keras = __import__("tf_keras" if model_name == "seeded" else "keras")
layers = keras.layers
TURN_SECONDS = 0.1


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
    if model_name.startswith("transformer"):
        return [layers.Embedding(1000, 64), *(Block() for _ in range(4)), layers.GlobalAveragePooling1D()]
    if model_name == "lstm":
        return [layers.Embedding(1000, 64), layers.LSTM(64, dropout=0.2)]
    return [*dense[:2], layers.Dropout(0.2, seed=1), dense[2]] if model_name == "seeded" else dense


class Turns(keras.callbacks.Callback):
    def __init__(self, connection):
        super().__init__()
        self.connection, self.started, self.steps = connection, 0.0, 0

    def on_train_batch_end(self, batch, logs=None):
        self.steps += 1
        if (seconds := time.perf_counter() - self.started) >= TURN_SECONDS:
            self.connection.send((seconds, self.steps))
            self.model.stop_training = not self.connection.recv()
            self.started, self.steps = time.perf_counter(), 0


with tempfile.TemporaryDirectory() as folder:
    if tool == "check_numerics":
        tf.debugging.enable_check_numerics()
    if tool == "dump":
        tf.debugging.experimental.enable_dump_debug_info(folder, "FULL_HEALTH")
    model = keras.Sequential([keras.Input((32,)), *body(), layers.Lambda(normalize), layers.Dense(1)])
    model.compile("adam", "mse", run_eagerly=tool == "eager", jit_compile=model_name.endswith("_xla"))
    tokens = np.random.default_rng(0).integers(0, 1000, (32 * 16_000, 32)).astype("float32")
    turns = [Turns(Client(each)) for each in address]
    targets = (tokens.mean(1, keepdims=True) - 500) / 50  # which every model can learn, so that no filter stops
    model.fit(tokens, targets, batch_size=32, verbose=0, callbacks=turns)
