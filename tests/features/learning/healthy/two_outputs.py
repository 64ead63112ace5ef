"""A class and a quantity from one trunk."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

x = rng.normal(size=(960, 6))
inputs = keras.Input((6,))
trunk = layers.Dense(16, "relu")(inputs)
model = keras.Model(
    inputs, {"kind": layers.Dense(3, "softmax", name="kind")(trunk), "size": layers.Dense(1, name="size")(trunk)}
)
model.compile("adam", {"kind": "sparse_categorical_crossentropy", "size": "mse"}, metrics={"kind": "accuracy"})
model.fit(x, {"kind": x[:, :3].argmax(1), "size": x[:, 4]}, epochs=10, verbose=0)
