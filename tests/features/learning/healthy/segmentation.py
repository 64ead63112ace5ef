"""A label for each pixel, most of them background."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal(size=(480, 8, 8, 1))
inputs = keras.Input((8, 8, 1))
outputs = layers.Conv2D(2, 1, activation="softmax")(layers.Conv2D(8, 3, activation="relu", padding="same")(inputs))
model = keras.Model(inputs, outputs)
model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy")
model.fit(x, x[..., 0] > 1.3, batch_size=16, epochs=10, verbose=0)
