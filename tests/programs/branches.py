import tensorflow as tf


@tf.function
def classify(x, verbose=False):
    if x < 2:
        return -x
    kind = tf.constant(0)
    if x > 10:
        kind = tf.constant(1)
    elif x > 5 and x != 7:
        kind = tf.constant(2)
    elif x == 7:
        pass
    else:
        kind -= 1
    if verbose:
        note = "verbose"
        kind += 100
    if x % 2 == 0:
        print
    sign = 1 if x > 6 else -1
    return kind * sign


result = [classify(tf.constant(x), x == 7) for x in (12, 6, 7, 3, 1)]
