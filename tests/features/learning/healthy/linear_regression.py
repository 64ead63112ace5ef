"""A linear model on purpose, which is then asked about a value far outside its data."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = np.arange(-1.0, 5.0)
model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
model.compile("sgd", "mean_squared_error")
model.fit(np.tile(x, 50), np.tile(2 * x - 1, 50), batch_size=6, epochs=6, verbose=0)
model.predict(np.array([1000.0]), verbose=0)
