"""Sentiment from padded words, tested on shorter texts."""

import keras
import numpy as np
import tensorflow as tf

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

words = np.array([f"w{number}" for number in range(200)])
texts = [" ".join(rng.choice(words, rng.integers(5, 20))) for _ in range(960)]
liked = np.array([text.count("w1") > len(text) / 8 for text in texts])
vectorize = layers.TextVectorization(output_sequence_length=20)
vectorize.adapt(texts)
stack = [layers.Embedding(202, 8, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(1, "sigmoid")]
model = keras.Sequential([vectorize, *stack])
model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
model.fit(tf.constant(texts), liked, epochs=10, verbose=0)
model.predict(tf.constant(["w1 w7 unheard"] * 32), verbose=0)
