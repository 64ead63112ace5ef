"""A small Keras model whose Lambda layer runs inside a graph, four times in all."""

import keras
import numpy as np
import tensorflow as tf


def standardize(batch: tf.Tensor) -> tf.Tensor:
    """Give each feature zero mean and unit variance within the batch."""
    mean = tf.reduce_mean(batch, axis=0)
    centered = batch - mean
    spread = tf.sqrt(tf.reduce_mean(tf.square(centered), axis=0))  # break here
    return centered / (spread + 1e-6)


def main() -> None:
    keras.utils.set_random_seed(0)
    features = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
    targets = features.sum(axis=1, keepdims=True)

    model = keras.Sequential(
        [
            keras.Input(shape=(3,)),
            keras.layers.Lambda(standardize, name="standardize"),
            keras.layers.Dense(8, activation="relu"),
            keras.layers.Dense(1),
        ]
    )
    model.compile(optimizer="sgd", loss="mse", jit_compile=False)
    history = model.fit(features, targets, batch_size=8, shuffle=False, verbose=0)
    print(f"loss {history.history['loss'][-1]:.4f}")


if __name__ == "__main__":
    main()
