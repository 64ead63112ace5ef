"""XOR, which sits on a plateau before it is learnt."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = np.tile([[0.0, 0], [0, 1], [1, 0], [1, 1]], (100, 1))
model = keras.Sequential([keras.Input((2,)), layers.Dense(8, "tanh"), layers.Dense(1, "sigmoid")])
model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy")
model.fit(x, x[:, 0] != x[:, 1], batch_size=4, epochs=12, shuffle=False, verbose=0)
