import tensorflow as tf


def double(t):
    return t * 2.0


def keep_going(i, total):
    return i < 3


def accumulate(i, total):
    step = tf.cast(i, tf.float32)
    return i + 1, total + step


@tf.function(autograph=False)
def run(x):
    rows = []
    for k in range(2):
        rows.append(x + k)
    for k in range(2):
        x = x + 1.0
    y = tf.cond(tf.reduce_sum(x) > 7.0, lambda: double(x), lambda: x)  # python only
    i, total = tf.while_loop(keep_going, accumulate, (tf.constant(0), y))
    picked = tf.switch_case(i - 2, [lambda: total, lambda: double(total)])  # python only
    return picked + tf.add_n(rows)


result = [run(tf.constant([1.0, x])) for x in (1.0, 5.0)]
