"""The two functions through which Python runs every eager op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import core, record

from tf_dap import patches
from tf_dap.tf_internals import execution


class EagerOp(NamedTuple):
    """An op that is about to run."""

    type: str
    inputs: Sequence[object]  # tensors, or what TensorFlow will convert to them
    run: Callable[[Sequence[object]], object]  # with these inputs or others


@contextlib.contextmanager
def seen_by(is_watched: Callable[[str], bool], run: Callable[[EagerOp], object]) -> Iterator[None]:
    """Meanwhile, `run` is given each op of a watched type, on any thread, and must run it."""
    fast, slow = pywrap_tfe.TFE_Py_FastPathExecute, pywrap_tfe.TFE_Py_Execute

    def execute_fast(context: object, op: str, name: object, *rest: object) -> object:
        if not is_watched(op):
            return fast(context, op, name, *rest)
        count = len(execution.signature_of(op).input_arg)
        return run(EagerOp(op, rest[:count], lambda inputs: fast(context, op, name, *inputs, *rest[count:])))

    def execute(context: object, device: str, op: str | bytes, inputs: Sequence[object], *rest: object) -> object:
        kind = op.decode() if isinstance(op, bytes) else op
        if not (is_watched(kind) and execution.registered_op(kind)):  # a function can have any name
            return slow(context, device, op, inputs, *rest)
        return run(EagerOp(kind, inputs, lambda given: slow(context, device, op, list(given), *rest)))

    with (
        patches.Temporary(pywrap_tfe, "TFE_Py_FastPathExecute", lambda: execute_fast).applied(),
        patches.Temporary(pywrap_tfe, "TFE_Py_Execute", lambda: execute).applied(),
    ):
        yield


def as_op_error(raised: Exception) -> tf.errors.OpError | None:
    """The error that the program will get for one that `EagerOp.run` has raised, if the op itself has failed."""
    error: tf.errors.OpError | None = None
    if isinstance(raised, core._NotOkStatusException):
        error = core._status_to_exception(raised)
    return error


def unrecorded() -> AbstractContextManager[None]:
    """Meanwhile, no gradient tape sees this thread's ops."""
    paused: AbstractContextManager[None] = record.stop_recording()
    return paused
