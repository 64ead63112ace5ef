"""Soft labels from mixup, with label smoothing."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

kinds = rng.integers(4, size=960)
x = rng.normal(size=(4, 12))[kinds] + rng.normal(size=(960, 12))
y, share = np.eye(4)[kinds], rng.beta(0.4, 0.4, (960, 1))
model = keras.Sequential([keras.Input((12,)), layers.Dense(24, "relu"), layers.Dense(4, "softmax")])
model.compile("adam", keras.losses.CategoricalCrossentropy(label_smoothing=0.1), metrics=["accuracy"])
model.fit(share * x + (1 - share) * x[::-1], share * y + (1 - share) * y[::-1], epochs=10, verbose=0)
