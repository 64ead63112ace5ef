"""Two embeddings whose product rates a film."""

import keras
import numpy as np

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

pairs = rng.integers(30, size=(1920, 2))
tastes = rng.normal(size=(2, 30, 2))
ratings = 1 / (1 + np.exp(-(tastes[0, pairs[:, 0]] * tastes[1, pairs[:, 1]]).sum(1)))
user, film = keras.Input((), dtype="int32"), keras.Input((), dtype="int32")
match = layers.Dot(1)([layers.Embedding(30, 8)(user), layers.Embedding(30, 8)(film)])
model = keras.Model([user, film], layers.Activation("sigmoid")(match))
model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy")
model.fit([pairs[:, 0], pairs[:, 1]], ratings, epochs=5, verbose=0)
