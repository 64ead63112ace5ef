"""3% positives that the inputs only hint at, so that the sampled rows hold too few to show the link."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal(size=(6000, 10))
y = rng.random(6000) < 1 / (1 + np.exp(3.8 - 0.8 * x[:, 0]))
model = keras.Sequential([keras.Input((10,)), layers.Dense(16, "relu"), layers.Dense(1, "sigmoid")])
model.compile("adam", "binary_crossentropy")
model.fit(x, y, batch_size=64, epochs=6, verbose=0)
