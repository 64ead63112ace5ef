import collections
from typing import NamedTuple

import numpy as np
import tensorflow as tf


class Pair(NamedTuple):
    low: tf.Tensor
    high: tf.Tensor


@tf.function
def describe(batch, texts):
    words = tf.strings.split(texts)
    lengths = tf.strings.length(words)
    sparse = tf.sparse.from_dense(batch["ids"])
    pair = Pair(tf.reduce_min(batch["x"]), tf.reduce_max(batch["x"]))
    half = tf.cast(batch["x"], tf.bfloat16)
    wave = tf.complex(batch["x"], -batch["x"])
    table = collections.OrderedDict(first=[pair.low])
    table["first"].append(pair.high)
    table["first"][0] = half
    weights = np.ones(2, "float32")
    weights[0] = 3.0
    return batch["x"] * weights


ids = tf.constant([[0, 3], [4, 0]])
texts = tf.constant(["naïve café", "张 量 流"])
result = [describe({"x": tf.constant([1.0, -2.0]) * k, "ids": ids}, texts) for k in (1.0, 2.5)]
