"""A hand-written softmax cross-entropy that takes log(0) once the model is sure of itself.

Run it with the exception filter "TensorFlow: NaN or Inf" on, or with `tf-dap run --nan`.
"""

import keras
import numpy as np
import tensorflow as tf


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    probabilities = tf.nn.softmax(logits)
    logs = tf.math.log(probabilities)  # the fault: tf.nn.log_softmax(logits) would stay finite
    terms = labels * logs
    return -tf.reduce_sum(terms, axis=-1)


def main() -> None:
    keras.utils.set_random_seed(0)
    classes = np.arange(96) % 3
    labels = np.eye(3, dtype="float32")[classes]
    features = 60 * labels + np.random.default_rng(0).normal(size=labels.shape).astype("float32")

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, kernel_initializer="zeros")])
    model.compile(keras.optimizers.Adam(1.0), cross_entropy, jit_compile=False)
    history = model.fit(features, labels, batch_size=8, shuffle=False, verbose=0)
    print(f"loss {history.history['loss'][-1]:.4f}")


if __name__ == "__main__":
    main()
