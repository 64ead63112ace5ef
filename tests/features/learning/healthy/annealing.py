"""A callback changes a penalty's weight, which is a variable."""

import keras
import numpy as np
import tensorflow as tf

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)


class Penalty(layers.Layer):
    def __init__(self):
        super().__init__()
        self.strength = tf.Variable(0.0)

    def call(self, x):
        self.add_loss(self.strength * tf.reduce_mean(x * x))
        return x


x = rng.normal(size=(960, 4))
penalty = Penalty()
model = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), penalty, layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse")
anneal = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: penalty.strength.assign(0.001 * epoch))
model.fit(x, x[:, 0], epochs=10, callbacks=[anneal, keras.callbacks.ReduceLROnPlateau("loss")], verbose=0)
