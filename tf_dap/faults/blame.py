"""Follows non-finite values through ops, element by element where the op allows.

A blame is an array of numbers: for each bad element, the index of the origin that it stems from.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

FINITE: Any = np.int32(2**31 - 1)
DELIBERATE: Any = np.int32(FINITE - 1)
"""A mask or a constant. Both numbers are above any origin's, so the minimum prefers the earliest real cause."""

_SELECTS = frozenset({"Select", "SelectV2"})
_RESHAPES = frozenset({"Reshape", "ExpandDims", "Squeeze"})
_ELEMENTWISE = _SELECTS | frozenset(
    """Identity StopGradient Snapshot EnsureShape Cast Switch Exit Add AddV2 AddN Sub Mul MulNoNan Div RealDiv DivNoNan
    Neg Abs Square SquaredDifference Sqrt Rsqrt Exp Expm1 Log Log1p Pow Reciprocal Maximum Minimum Relu Relu6 LeakyRelu
    Elu Selu Softplus Sigmoid Tanh Sin Cos Tan Asin Acos Atanh Acosh Xlogy Xdivy FloorMod FloorDiv
    SqrtGrad RsqrtGrad TanhGrad SigmoidGrad ReluGrad ReciprocalGrad""".split()  # noqa: SIM905
)


class Blame(NamedTuple):
    """Each is FINITE where the tensor has no such element. A scalar stands for the whole tensor."""

    nans: Any
    infs: Any

    def collapsed(self) -> Blame:
        return Blame(np.min(self.nans), np.min(self.infs))

    def origins(self) -> list[int]:
        found = np.union1d(self.nans, self.infs)
        return [int(origin) for origin in found if origin < DELIBERATE]


def elements(tensor: Any) -> Any:
    array = np.asarray(tensor)
    return array if array.dtype.kind in "fc" else array.astype(np.float32)  # bfloat16


def is_finite(tensor: Any) -> bool:
    return bool(np.isfinite(elements(tensor)).all())


def of_source(tensor: Any, nans: Callable[[], int], infs: Callable[[], int]) -> Blame:
    array = elements(tensor)
    masks = np.isnan(array), np.isinf(array) & ~np.isnan(array)
    return Blame(
        *(
            np.where(mask, np.int32(origin()), FINITE) if mask.any() else FINITE
            for mask, origin in zip(masks, (nans, infs), strict=True)
        )
    )


def joined(blames: Sequence[Blame | None]) -> Blame | None:
    known = [blame.collapsed() for blame in blames if blame]
    return Blame(min(blame.nans for blame in known), min(blame.infs for blame in known)) if known else None


def through(
    op: str, inputs: Sequence[Blame | None], condition: Any, output: Any, new_origin: Callable[[], int]
) -> Blame:
    """For an output that is not finite. `condition` is the first input of a Select."""
    array = elements(output)
    carried = _aligned(op, inputs, condition, array.shape) or joined(inputs) or Blame(FINITE, FINITE)
    is_nan = np.isnan(array)
    is_inf = np.isinf(array) & ~is_nan
    # A NaN can also come of a real Inf. Of a mask's Inf, it is a new fault.
    nans = np.where((carried.nans >= DELIBERATE) & (carried.infs < DELIBERATE), carried.infs, carried.nans)
    new_origin = functools.cache(new_origin)

    def settle(is_bad: Any, origins: Any) -> Any:
        if not is_bad.any():
            return FINITE
        if (is_new := is_bad & (origins == FINITE)).any():
            origins = np.where(is_new, np.int32(new_origin()), origins)
        return np.where(is_bad, origins, FINITE)

    return Blame(settle(is_nan, nans), settle(is_inf, carried.infs))


def _aligned(op: str, inputs: Sequence[Blame | None], condition: Any, shape: tuple[int, ...]) -> Blame | None:
    if op in _RESHAPES and inputs[0]:
        return Blame(*(part.reshape(shape) if part.ndim else part for part in inputs[0]))
    if op not in _ELEMENTWISE:
        return None
    parts = [blame or Blame(FINITE, FINITE) for blame in inputs]
    if op in _SELECTS and condition is not None:
        chosen = np.asarray(condition)
        if op == "Select":  # it broadcasts a vector over the rows
            chosen = chosen.reshape(chosen.shape + (1,) * (len(shape) - chosen.ndim))
        return Blame(*(np.where(chosen, first, second) for first, second in zip(parts[1], parts[2], strict=True)))
    return Blame(*(functools.reduce(np.minimum, side) for side in zip(*parts, strict=True)))
