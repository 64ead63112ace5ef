"""Softmax regression, whose class probabilities start flat and sharpen as it learns."""

import numpy as np
import tensorflow as tf

CLASSES, FEATURES, PER_CLASS, STEPS = 5, 8, 4, 200

weights = tf.Variable(tf.random.stateless_normal([FEATURES, CLASSES], seed=[0, 0], stddev=0.02))
step = tf.Variable(0)


@tf.function
def train_step(features: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        logits = features @ weights
        probabilities = tf.nn.softmax(logits)
        chosen = tf.gather(probabilities, labels, batch_dims=1)  # break here
        loss = -tf.reduce_mean(tf.math.log(chosen))
    weights.assign_sub(0.05 * tape.gradient(loss, weights))
    step.assign_add(1)
    return loss


def make_data() -> tuple[np.ndarray, np.ndarray]:
    """Noisy points around one centre for each class, in the order of their labels."""
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(CLASSES), PER_CLASS)
    centres = random.normal(size=(CLASSES, FEATURES))
    return (centres[labels] + 0.5 * random.normal(size=(len(labels), FEATURES))).astype("float32"), labels


def main() -> None:
    features, labels = map(tf.constant, make_data())
    losses = [float(train_step(features, labels)) for _ in range(STEPS)]
    print(f"loss {losses[0]:.4f} at first, {losses[-1]:.4f} at last")


if __name__ == "__main__":
    main()
