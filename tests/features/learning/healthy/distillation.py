"""A student learns from a frozen teacher, in a train_step of its own."""

import keras
import numpy as np
import tensorflow as tf

layers = keras.layers
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)


class Distiller(keras.Model):
    def __init__(self):
        super().__init__()
        self.teacher = keras.Sequential([keras.Input((6,)), layers.Dense(3)])
        self.student = keras.Sequential([keras.Input((6,)), layers.Dense(8, "relu"), layers.Dense(3)])

    def call(self, x):
        return self.student(x)

    def train_step(self, x):
        with tf.GradientTape() as tape:
            soft = tf.nn.softmax(self.teacher(x) / 2)
            loss = keras.losses.CategoricalCrossentropy(from_logits=True)(tf.stop_gradient(soft), self.student(x) / 2)
        weights = self.student.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}


model = Distiller()
model.compile("adam")
model.fit(rng.normal(size=(960, 6)), epochs=10, verbose=0)
