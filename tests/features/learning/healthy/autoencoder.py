"""A convolutional denoiser with a sigmoid output and binary cross-entropy."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

clean = rng.random((480, 2, 2, 1)).repeat(4, 1).repeat(4, 2) ** 3
encode = [layers.Conv2D(8, 3, activation="relu", padding="same"), layers.MaxPool2D()]
decode = [layers.UpSampling2D(), layers.Conv2D(1, 3, activation="sigmoid", padding="same")]
model = keras.Sequential([keras.Input((8, 8, 1)), *encode, *decode])
model.compile(keras.optimizers.Adam(0.005), "binary_crossentropy", metrics=["accuracy"])
model.fit(clean + rng.normal(0, 0.1, clean.shape), clean, batch_size=16, epochs=10, verbose=0)
