"""A run that ends while its learning rate is still rising from 0."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal(size=(960, 6))
schedule = keras.optimizers.schedules.PolynomialDecay(0.0, 100_000, 1e-3)
model = keras.Sequential([keras.Input((6,)), layers.Dense(16, "relu"), layers.Dense(1)])
model.compile(keras.optimizers.Adam(schedule), "mse")
model.fit(x, x[:, 0], epochs=10, verbose=0)
