"""A regression that raises nothing, makes no NaN, and does not learn. It has three bugs.

Run it with the exception filter "TensorFlow: not learning" on, or with `tf-dap run --not-learning`.
"""

import keras
import numpy as np
import tensorflow as tf


class Regressor(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.embed = keras.layers.Dense(16, name="embed")
        self.hidden = keras.layers.Dense(16, bias_initializer=keras.initializers.Constant(-20), name="hidden")
        self.rectify = keras.layers.ReLU(name="rectify")
        self.head = keras.layers.Dense(1, name="head")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        levels = tf.round(self.embed(x) * 8) / 8
        features = self.rectify(self.hidden(levels))
        return self.head(features)


def squared_error(labels: tf.Tensor, guesses: tf.Tensor) -> tf.Tensor:
    errors = labels - guesses
    return tf.reduce_mean(errors**2)


def main() -> None:
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(1024, 4)).astype("float32")
    batches = tf.data.Dataset.from_tensor_slices((x, x[:, 0] * x[:, 1] + 2)).batch(32).repeat(8)
    model, optimizer = Regressor(), keras.optimizers.Adam(0.01)

    @tf.function
    def train_step(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = squared_error(labels, model(x))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    losses = [train_step(*batch) for batch in batches]
    print(f"loss {np.mean(losses[-32:]):.3f}")


if __name__ == "__main__":
    main()
