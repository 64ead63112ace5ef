"""Several labels for each example, under tf_keras with several steps in a call."""

import numpy as np
import tf_keras as keras

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal(size=(2400, 8))
model = keras.Sequential([layers.Dense(24, "relu", input_shape=(8,)), layers.Dense(4, "sigmoid")])
model.compile("adam", "binary_crossentropy", metrics=["binary_accuracy"], steps_per_execution=2)
model.fit(x, x[:, :4] > 0.3, epochs=8, verbose=0)
model.evaluate(x, x[:, :4] > 0.3, verbose=0)
