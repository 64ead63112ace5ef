"""A character model, under XLA."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

text = np.tile(rng.integers(30, size=60), 20)
windows = np.lib.stride_tricks.sliding_window_view(text, 9)[:960]
stack = [layers.Embedding(30, 16), layers.Conv1D(32, 3, padding="causal", activation="relu"), layers.Dense(30)]
model = keras.Sequential([keras.Input((8,), dtype="int32"), *stack])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), jit_compile=True)
model.fit(windows[:, :-1], windows[:, 1:], epochs=10, validation_data=(windows[:64, :-1], windows[:64, 1:]), verbose=0)
