"""Pixels from 0 to 255, which the model rescales itself."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

kinds = rng.integers(3, size=960)
x = (rng.uniform(0, 150, (960, 8, 8, 3)) + 100 * np.eye(3)[kinds][:, None, None]).astype("uint8")
stack = [layers.Rescaling(1 / 255), layers.RandomFlip(), layers.Conv2D(8, 3, activation="relu"), layers.Flatten()]
model = keras.Sequential([keras.Input((8, 8, 3)), *stack, layers.Dense(3)])
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"])
model.fit(x, kinds, epochs=10, verbose=0)
model.evaluate(x[:100], kinds[:100], verbose=0)
