"""A GAN that is trained with train_on_batch, on real and fake batches in turn."""

import numpy as np
import tf_keras as keras

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)

generator = keras.Sequential([layers.Dense(16, "relu", input_shape=(4,)), layers.Dense(2)])
critic = keras.Sequential([layers.Dense(16, "relu", input_shape=(2,)), layers.Dense(1, "sigmoid")])
critic.compile("adam", "binary_crossentropy")
critic.trainable = False
both = keras.Sequential([generator, critic])
both.compile("adam", "binary_crossentropy")
for _ in range(330):
    noise = rng.normal(size=(16, 4))
    critic.train_on_batch(rng.normal(1, 0.5, (16, 2)), np.ones(16))
    critic.train_on_batch(generator.predict_on_batch(noise), np.zeros(16))
    both.train_on_batch(noise, np.ones(16))
