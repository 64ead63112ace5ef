import tensorflow as tf


@tf.custom_gradient
def clip_gradient(x):
    def backward(upstream):
        clipped = tf.clip_by_value(upstream, -1.0, 1.0)
        return clipped

    return tf.identity(x), backward


def row_norm(row):
    return tf.norm(row)


def accumulate(total, item):
    return total + item


@tf.function
def step(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = clip_gradient(x)
        norms = tf.map_fn(row_norm, y)
        loss = tf.reduce_sum(tf.scan(accumulate, norms, 0.0))
    return tape.gradient(loss, x)


result = [step(tf.constant([[1.0, 0.5], [k, 2.0]])) for k in (0.5, 6.0)]
