import tensorflow as tf


@tf.custom_gradient
def clip_gradient(x):
    def backward(upstream):
        clipped = tf.clip_by_value(upstream, -1.0, 1.0)
        return clipped

    return tf.identity(x), backward


def cube(x):
    squared = x * x
    return squared * x


@tf.function
def slopes(x, branch):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = cube(x)
        first = inner.gradient(y, x)
    second = outer.gradient(first, x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        z = tf.recompute_grad(cube)(clip_gradient(x))
    third = tape.gradient(z, x)
    return tf.switch_case(branch, [lambda: first, lambda: second, lambda: third])


result = [slopes(tf.constant(1.5), tf.constant(k)) for k in range(3)]
