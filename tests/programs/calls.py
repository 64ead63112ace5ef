import functools

import tensorflow as tf


def scaled(function):
    @functools.wraps(function)
    def wrapper(x, factor=2.0):
        return function(x) * factor

    return wrapper  # python only


@scaled
def shifted(x):
    return x + 1.0


@tf.function
def squared(x):
    y = x * x
    return y


def pairs(x):
    yield x
    yield -x


def power(x, n):
    if n == 0:
        return tf.ones_like(x)
    return x * power(x, n - 1)


def is_small(x):
    return tf.reduce_sum(x) < 40.0


@tf.function
def run(x):
    offset = tf.reduce_max(x)

    def add_offset(t):
        return t + offset

    a = add_offset(shifted(x))
    b = squared(a) + squared(x)
    for item in pairs(x):
        b += item
    c = power(x, 2)
    while is_small(c):
        c = c * 3.0
    try:
        d = int("x")
    except ValueError:
        d = 0.5
    finally:
        e = c + 1.0
    with tf.name_scope("scope"):
        f = e * d
    return b + f


result = [run(tf.constant([1.0, x])) for x in (2.0, 7.0)]
