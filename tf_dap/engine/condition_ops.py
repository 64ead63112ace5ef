"""Translates a condition or a tracked expression into TensorFlow ops that give exactly what Python would.

Left to Python is all that could round otherwise, such as NumPy's sum of floats, and all that could have an effect.
"""

from __future__ import annotations

import ast
import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf


class NotCompilable(Exception):
    """The message says why."""


class Library(enum.Enum):
    """Whose rules an operand follows when it meets another."""

    TENSORFLOW = enum.auto()
    NUMPY = enum.auto()
    PYTHON = enum.auto()


class Operand(NamedTuple):
    """A value that only the running graph knows, and what it would be in Python: a tensor, an array or a number."""

    tensor: tf.Tensor
    library: Library = Library.TENSORFLOW


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_TENSORFLOW_FUNCTIONS = (
    *(tf.reduce_all, tf.reduce_any, tf.reduce_max, tf.reduce_mean, tf.reduce_min, tf.reduce_sum, tf.math.reduce_std),
    *(tf.size, tf.shape, tf.norm, tf.math.count_nonzero, tf.abs, tf.square, tf.logical_not, tf.equal),
    *(tf.math.is_nan, tf.math.is_inf, tf.math.is_finite),
)
_ARRAY_METHODS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "max": tf.reduce_max,
    "min": tf.reduce_min,
    "any": tf.reduce_any,
    "all": tf.reduce_all,
}
_TESTS = {"isnan": tf.math.is_nan, "isinf": tf.math.is_inf, "isfinite": tf.math.is_finite}
_NUMPY_FUNCTIONS = {getattr(np, name): op for name, op in {**_ARRAY_METHODS, **_TESTS, "abs": tf.abs}.items()}
_MATH_FUNCTIONS = {getattr(math, name): op for name, op in _TESTS.items()}
_BITS = {tf.bfloat16: (tf.int16, 7), tf.float32: (tf.int32, 23), tf.float64: (tf.int64, 52)}
_NUMBERS = (bool, int, float)


class Translator:
    """Adds the ops of one expression to the graph that is being built. In eager mode it makes a dry run."""

    def __init__(self, look_up: Callable[[str], object], read: Callable[[object], Operand]) -> None:
        """`look_up` gives what a name stands for, a tensor as an Operand. `read` takes a variable."""
        self._look_up, self._read = look_up, read
        self._given_out: list[tf.Tensor] = []  # to NumPy or Python
        self._sees_subnormals = False

    def may_be_true(self, node: ast.expr) -> tf.Tensor:
        """Like `truth`, and also true where only Python can tell, since TensorFlow's kernels take a subnormal for 0."""
        self._given_out.clear()
        truth = self.truth(node)
        floats = (each for each in self._given_out if self._sees_subnormals and each.dtype in _BITS)
        return functools.reduce(tf.logical_or, map(_has_subnormal, floats), truth)

    def truth(self, node: ast.expr) -> tf.Tensor:
        """Both sides of `and` and `or` run. If one of them fails, the condition is Python's after all."""
        match node:
            case ast.BoolOp(op=op, values=values):
                return functools.reduce(
                    tf.logical_and if type(op) is ast.And else tf.logical_or, map(self.truth, values)
                )
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return tf.logical_not(self.truth(operand))
            case ast.Compare(left=left, ops=[_, _, *_] as ops, comparators=others):
                links = zip(ops, itertools.pairwise([left, *others]), strict=True)
                return self.truth(ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for op, (a, b) in links]))
        value = self._value(node)
        if not isinstance(value, Operand):
            return tf.constant(bool(value))
        return tf.convert_to_tensor(_scalar(value.tensor), tf.bool)

    def tensor(self, node: ast.expr) -> tf.Tensor:
        return self._operand(node).tensor

    def _value(self, node: ast.expr) -> Operand | float:
        return self._as_value(self._evaluate(node))

    def _as_value(self, found: Any) -> Operand | float:
        return found if type(found) in (Operand, *_NUMBERS) else self._read(found)

    def _operand(self, node: ast.expr) -> Operand:
        if not isinstance(value := self._value(node), Operand):
            raise NotCompilable(f"{ast.unparse(node)} is no tensor")
        return value

    def _evaluate(self, node: ast.expr) -> object:
        """An Operand, a number, or an object on the way to a function or a variable."""
        match node:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.Name(id=name):
                return self._look_up(name)
            case ast.Attribute(value=owner, attr=name) if not isinstance(found := self._evaluate(owner), Operand):
                return _refuse_mutable_number(getattr(found, name), found)
            case ast.Subscript(value=ast.Attribute(value=owner, attr="shape"), slice=axis):
                return self._length(self._operand(owner), self._integer(axis))
            case ast.Subscript(value=owner, slice=index):
                return self._item(self._evaluate(owner), index)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                value = self._value(operand)
                return value._replace(tensor=-value.tensor) if isinstance(value, Operand) else -value
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                if type(op) in _OPERATORS:
                    sides = self._value(left), self._value(right)
                    self._sees_subnormals |= _may_see_subnormal(op, sides)
                    return _binary(op, *sides)
            case ast.Call(func=ast.Attribute(value=owner, attr=name), args=[], keywords=[]):
                if (found := self._evaluate(owner)) is tf and name == "executing_eagerly":  # as at a stop
                    return True
                value = self._as_value(found)
                self._note_given_out(value)
                return _method(value, name)
            case ast.Call(func=function, args=[first, *rest], keywords=keywords):
                return self._call(self._evaluate(function), first, rest, keywords)
        raise NotCompilable(f"{ast.unparse(node)} is not among the simple expressions")

    def _call(self, function: Any, first: ast.expr, rest: list[ast.expr], keywords: list[ast.keyword]) -> Operand:
        tensor, library = argument = self._operand(first)
        if function in _TENSORFLOW_FUNCTIONS and library is Library.TENSORFLOW:
            options = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
            return Operand(function(tensor, *map(ast.literal_eval, rest), **options))
        if function is not len and function is not abs:
            self._note_given_out(argument)
        if rest or keywords:
            raise NotCompilable("a function has more than one argument")
        if function in _NUMPY_FUNCTIONS:
            return Operand(_NUMPY_FUNCTIONS[function](_require_real(tensor)), Library.NUMPY)
        if function in _MATH_FUNCTIONS:
            return Operand(_MATH_FUNCTIONS[function](_scalar(tensor)), Library.PYTHON)
        if function is abs:
            return Operand(tf.abs(_require_real(tensor)), library)
        if function is len:
            return self._length(argument, 0)
        if function is float or (function is int and tensor.dtype.is_integer):
            return _number(tensor, tf.float64 if function is float else tf.int64)
        raise NotCompilable(f"{function!r} is not among the simple functions")

    def _note_given_out(self, value: Operand | float) -> None:
        if isinstance(value, Operand) and value.library is Library.TENSORFLOW:
            self._given_out.append(value.tensor)

    def _item(self, owner: object, index: ast.expr) -> object:
        if isinstance(owner, list | tuple) and not isinstance(owner, Operand):
            return _refuse_mutable_number(owner[self._integer(index)], owner)
        value = self._as_value(owner)
        if not isinstance(value, Operand) or value.library is Library.PYTHON:
            raise NotCompilable("a number has no items")
        parts = tuple(map(self._index, index.elts if isinstance(index, ast.Tuple) else [index]))
        return value._replace(tensor=value.tensor[parts])

    def _index(self, node: ast.expr) -> Any:
        """One part of a subscript. A dry run only tries the kernels, on tensors with one element."""
        if isinstance(node, ast.Constant) and node.value in (..., None):
            return node.value
        if isinstance(node, ast.Slice):
            bounds = [part and self._integer(part) for part in (node.lower, node.upper, node.step)]
            return slice(None) if tf.executing_eagerly() else slice(*bounds)
        return 0 if tf.executing_eagerly() else self._integer(node)

    def _integer(self, node: ast.expr) -> int:
        if type(value := self._evaluate(node)) is not int:
            raise NotCompilable(f"{ast.unparse(node)} is no fixed integer")
        return value

    def _length(self, operand: Operand, axis: int) -> Operand:
        return Operand(tf.shape(operand.tensor, tf.int64)[axis], Library.PYTHON)


def _refuse_mutable_number(found: object, owner: object) -> object:
    if type(found) in _NUMBERS and owner is not np and owner is not math:
        raise NotCompilable("Python may change a number that an object holds")
    return found


def _require_real(tensor: tf.Tensor) -> tf.Tensor:
    if not (tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool) or tensor.dtype == tf.uint64:
        raise NotCompilable(f"it takes {tensor.dtype.name} out of TensorFlow")
    return tensor


def _may_see_subnormal(op: ast.AST, sides: Sequence[Operand | float]) -> bool:
    """Whether NumPy or Python does an operation that is more than a comparison with a number far from 0."""
    is_coarse = isinstance(op, ast.cmpop) and any(not isinstance(each, Operand) and abs(each) > 1e-30 for each in sides)
    return not is_coarse and any(isinstance(each, Operand) and each.library is not Library.TENSORFLOW for each in sides)


def _has_subnormal(tensor: tf.Tensor) -> tf.Tensor:
    integers, mantissa_bits = _BITS[tensor.dtype]
    magnitude = tf.bitwise.bitwise_and(tf.bitcast(tensor, integers), integers.max)
    found: tf.Tensor = tf.reduce_any(tf.logical_and(magnitude > 0, magnitude < 1 << mantissa_bits))
    return found


def _scalar(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.shape.rank:
        raise NotCompilable("it may give several values where one is needed")
    return tensor if tensor.shape.rank == 0 else tf.reshape(tensor, [])


def _number(tensor: tf.Tensor, dtype: tf.DType) -> Operand:
    return Operand(tf.cast(_scalar(_require_real(tensor)), dtype), Library.PYTHON)


def _method(owner: Operand | float, name: str) -> Operand:
    match owner, name:
        case Operand(tensor, Library.TENSORFLOW), "numpy":
            return Operand(_require_real(tensor), Library.NUMPY)
        case Operand(tensor, Library.NUMPY), "item":
            return _number(tensor, tf.float64 if tensor.dtype.is_floating else tf.int64)
        case Operand(tensor, Library.NUMPY), "sum" if tensor.dtype.is_bool:
            return Operand(tf.math.count_nonzero(tensor), Library.NUMPY)
        case Operand(tensor, Library.NUMPY), _ if name in _ARRAY_METHODS:
            return Operand(_ARRAY_METHODS[name](tensor), Library.NUMPY)
    raise NotCompilable(f"{name}() is not among the simple methods")


def _binary(op: ast.AST, left: Operand | float, right: Operand | float) -> Operand | float:
    apply, operands = _OPERATORS[type(op)], [each for each in (left, right) if isinstance(each, Operand)]
    if not operands:
        number: float = apply(left, right)
        return number
    (_, library), *others = operands
    if any(other.library is not library for other in others):
        raise NotCompilable("it mixes tensors, arrays and numbers")
    sides: list[Any] = [each.tensor if isinstance(each, Operand) else each for each in (left, right)]
    if library is not Library.TENSORFLOW:
        dtype = np.result_type(*map(_example, (left, right)))
        if not (isinstance(op, ast.cmpop) or _is_exact(op, dtype, library, right)) or dtype.kind not in "biuf":
            raise NotCompilable(f"TensorFlow's {type(op).__name__} of {dtype} may differ from Python's")
        sides = [tf.cast(each, dtype) if tf.is_tensor(each) else tf.constant(dtype.type(each)) for each in sides]
    return Operand(apply(*sides), library)


def _example(value: Operand | float) -> Any:
    """Something that NumPy promotes as it would promote the value."""
    if not isinstance(value, Operand):
        return value
    zero = np.zeros([] if value.tensor.shape.rank == 0 else [1], value.tensor.dtype.as_numpy_dtype)
    return zero.item() if value.library is Library.PYTHON else zero[()]


def _is_exact(op: ast.AST, dtype: np.dtype[Any], library: Library, right: Operand | float) -> bool:
    """Python raises for a division by zero, and its integers never overflow."""
    if isinstance(op, ast.Div | ast.FloorDiv | ast.Mod):
        return not isinstance(right, Operand) and right != 0 and isinstance(op, ast.Div) == (dtype.kind == "f")
    return library is Library.NUMPY or dtype.kind != "i"
