"""The few numbers that the findings and the model table need of each tensor. Each is a `measuring.Summary`."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_dap.features.learning.reducers import Numbers, Reducer

_EXCERPT_SIZE = 1024
_MOST_COLUMNS = 256


def total(reducer: Reducer, tensor: tf.Tensor) -> Numbers:
    return [reducer.total(lambda x: x, tensor)]


def shape(reducer: Reducer, tensor: tf.Tensor) -> Numbers:
    return tf.shape(tensor, tf.int64)


def distribution(reducer: Reducer, tensor: tf.Tensor) -> Numbers:
    """The number of elements, their mean, their standard deviation, and the share of them that is 0."""
    count = reducer.count(tensor)
    mean = reducer.total(lambda x: x, tensor) / count
    variance = reducer.total(lambda x: (x - mean) ** 2, tensor) / count
    zeros = reducer.total(_is_zero, tensor) / count
    return [count, mean, variance**0.5, zeros]


def is_finite(reducer: Reducer, tensor: tf.Tensor) -> Numbers:
    """1 if the tensor has no NaN and no Inf, and else 0."""
    return [reducer.total(lambda x: abs(x) < math.inf, tensor) >= reducer.count(tensor)]


# Activations. Each summary is the share of the outputs at which the slope is about 0. With no outputs, it is NaN.


def share_of_zeros(reducer: Reducer, outputs: tf.Tensor) -> Numbers:
    return [reducer.total(_is_zero, outputs) / reducer.count(outputs)]


def flat_share_of_relu6(reducer: Reducer, outputs: tf.Tensor) -> Numbers:
    return [reducer.total(lambda y: (y <= 0) | (y >= 6), outputs) / reducer.count(outputs)]


def flat_share_of_sigmoid(reducer: Reducer, outputs: tf.Tensor) -> Numbers:
    return [reducer.total(lambda y: abs(y - 0.5) > 0.499, outputs) / reducer.count(outputs)]


def flat_share_of_tanh(reducer: Reducer, outputs: tf.Tensor) -> Numbers:
    return [reducer.total(lambda y: abs(y) > 0.999, outputs) / reducer.count(outputs)]


def _is_zero(x: Numbers) -> Numbers:
    """After `tf.compat.v1.disable_tensor_equality`, `x == 0` would not compare the elements."""
    return abs(x) <= 0


# Weights and their gradients


def norm(reducer: Reducer, tensor: tf.Tensor) -> Numbers:
    return [reducer.norm(tensor)]


def distance(reducer: Reducer, old: tf.Tensor, new: tf.Tensor) -> Numbers:
    return [reducer.norm(reducer.floats(new) - reducer.floats(old))]


def excerpt(reducer: Reducer, weight: tf.Tensor) -> Numbers:
    return reducer.excerpt(weight, _EXCERPT_SIZE)


def sparse_norm(reducer: Reducer, values: tf.Tensor, indices: tf.Tensor) -> Numbers:
    """The norm of a `tf.IndexedSlices`. A row of an embedding that is looked up twice has two rows to be added up.

    The indices are sorted to find the repeated ones, since XLA needs fixed shapes and `tf.unique` has none.
    """
    indices = tf.reshape(indices, [-1])
    order = tf.argsort(indices)
    in_order = tf.gather(indices, order)
    is_new_row = tf.not_equal(in_order, tf.roll(in_order, 1, 0))
    count = tf.size(indices)
    row_numbers_in_order = tf.maximum(tf.cumsum(tf.cast(is_new_row, tf.int32)) - 1, 0)
    row_numbers = tf.math.unsorted_segment_sum(row_numbers_in_order, order, count)
    return [reducer.norm(tf.math.unsorted_segment_sum(values, row_numbers, count))]


class TermForm(NamedTuple):
    """Which tensors follow the values of the gradient that one backward pass gives a weight."""

    has_indices: bool
    has_loss_scale: bool


@dataclass(frozen=True)
class NormOfSum:
    """The norm of the sum of several backward passes' gradients, without loss scaling.

    It takes the weight, and then the values, the indices and the loss scale of each term that has them.
    """

    terms: tuple[TermForm, ...]

    def __call__(self, reducer: Reducer, weight: tf.Tensor, *tensors: tf.Tensor) -> Numbers:
        remaining = iter(tensors)
        addends = []
        for term in self.terms:
            values = next(remaining)
            if term.has_indices:  # only dense gradients can be added to each other
                values = tf.math.unsorted_segment_sum(values, next(remaining), tf.shape(weight)[0])
            addend = reducer.floats(values)
            if term.has_loss_scale:
                addend = addend / reducer.floats(tf.cast(next(remaining), addend.dtype))
            addends.append(addend)
        return [reducer.norm(functools.reduce(operator.add, addends))]


# Examples


@dataclass(frozen=True)
class Table:
    """Evenly spaced rows of a tensor. It gives the number of all the rows, that of the columns kept, and the cells.

    With a `width`, a row is that many elements, such as one prediction. Without, it is one example, thinned out.
    """

    width: int | None
    most_rows: int

    def __call__(self, reducer: Reducer, tensor: tf.Tensor) -> Numbers:
        shape: Numbers = [-1, self.width] if self.width else [tf.shape(tensor)[0], -1]
        table = tf.reshape(tensor, shape)
        row_count = tf.shape(table)[0]
        table = table[:: (row_count - 1) // self.most_rows + 1]
        if not self.width:
            table = table[:, :: (tf.shape(table)[1] - 1) // _MOST_COLUMNS + 1]
        head = tf.cast([row_count, tf.shape(table)[1]], tf.float64)
        return tf.concat([head, tf.cast(tf.reshape(table, [-1]), tf.float64)], 0)
