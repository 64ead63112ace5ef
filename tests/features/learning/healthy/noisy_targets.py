"""Only a twentieth of the targets' variance can be explained."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal(size=(3200, 8))
model = keras.Sequential([keras.Input((8,)), layers.Dense(16, "relu"), layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, 0.25 * x[:, 0] + rng.normal(size=3200), epochs=5, verbose=0)
