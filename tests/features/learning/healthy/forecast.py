"""A GRU on windows of a series, in their order."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

series = np.sin(np.arange(1000) / 9) + rng.normal(0, 0.1, 1000)
data = keras.utils.timeseries_dataset_from_array(series[:-12, None], series[12:], 12, batch_size=16)
model = keras.Sequential([keras.Input((12, 1)), layers.GRU(8), layers.Dense(1)])
model.compile("adam", "mse", metrics=["mae"])
model.fit(data, epochs=5, verbose=0)
model.predict(data, verbose=0)
