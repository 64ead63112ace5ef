"""A callback keeps the learning rate at 0 for the first epoch, and then raises it."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal(size=(1280, 6))
model = keras.Sequential([keras.Input((6,)), layers.Dense(16, "relu"), layers.Dense(1)])
model.compile("adam", "mse")
warm_up = keras.callbacks.LearningRateScheduler(lambda epoch: 1e-3 * epoch)
model.fit(x, x[:, 0], batch_size=16, epochs=4, callbacks=[warm_up], verbose=0)
