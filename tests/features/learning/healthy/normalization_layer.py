"""Columns in the thousands, with a Normalization layer and targets of about 23."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal([3000, 6, 100], [800, 2, 30], (640, 3))
normalize = layers.Normalization()
normalize.adapt(x)
model = keras.Sequential([keras.Input((3,)), normalize, layers.Dense(64, "relu"), layers.Dense(1)])
model.compile("adam", "mae")
model.fit(x, 23 - (x[:, 0] - 3000) / 120, epochs=20, validation_split=0.2, verbose=0)
