"""TensorFlow's function library, and calls into it that pass by our own hook."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tensorflow.core.framework import function_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.framework import errors, op_def_registry

from tf_dap import patches
from tf_dap.tf_internals import callbacks

FunctionDef: Any = function_pb2.FunctionDef

_XLA_ATTRIBUTE = "_XlaMustCompile"
_call_function = context.Context.call_function
_remove_function = context.Context.remove_function
_kernel_epoch = 0


def call(name: str, inputs: Sequence[Any], output_count: int) -> Sequence[Any]:
    try:
        return _call_function(context.context(), name.encode(), list(inputs), output_count) or ()
    except errors.UnknownError as error:
        raise callbacks.restored(error) from None


def call_options() -> Hashable:
    """A function has one set of kernels for each value of these."""
    current = context.context()
    return current.device_spec.device_index or 0, *current.function_call_options.as_attrs().values()


def kernel_epoch() -> int:
    """How often TensorFlow has dropped its kernels."""
    return _kernel_epoch


def count_kernel_epochs() -> None:
    clear = pywrap_tfe.TFE_ContextClearCaches

    def clear_and_count(handle: Any) -> None:
        global _kernel_epoch
        clear(handle)
        _kernel_epoch += 1

    patches.replace(pywrap_tfe, "TFE_ContextClearCaches", clear_and_count, "calls")


def definition_of(name: str) -> Any:
    return context.context().get_function_def(name)


def registered_op(op_type: str) -> Any | None:
    return op_def_registry.get(op_type)


def signature_of(op_type: str) -> Any:
    """A node can also name a function as its op."""
    return op_def_registry.get(op_type) or definition_of(op_type).signature


def register(definition: Any) -> None:
    context.context().add_function_def(definition)


def unregister(name: str) -> None:
    _remove_function(context.context(), name)


def eagerly() -> Any:
    """Unlike `tf.init_scope`, this also works in a program that has turned eager execution off."""
    return context.eager_mode()


def function_tag(name: str) -> str:
    """How an op error names a function. TensorFlow adds "defined at" for the tags that it knows."""
    return f"{{{{function_node {name}}}}}"


def reword(error: Any, message: str) -> None:
    error._message = message


@contextlib.contextmanager
def gradient_tapes_running() -> Iterator[None]:
    """A graph call pauses the thread's gradient tapes, which would break any made in the console."""
    paused = pywrap_tfe.TFE_Py_TapeSetIsStopped()
    pywrap_tfe.TFE_Py_TapeSetRestartOnThread()
    try:
        yield
    finally:
        if paused:
            pywrap_tfe.TFE_Py_TapeSetStopOnThread()


def must_compile(proto: Any) -> bool:
    """For a FunctionDef or a NodeDef."""
    return _XLA_ATTRIBUTE in proto.attr and bool(proto.attr[_XLA_ATTRIBUTE].b)


def compile_with_xla(definition: Any) -> None:
    definition.attr[_XLA_ATTRIBUTE].b = True


def renamed_copy(definition: Any, name: str) -> Any:
    copy = FunctionDef()
    copy.CopyFrom(definition)
    copy.signature.name = name
    copy.attr.pop("api_implements", None)  # or the optimizer may put the original back in its place
    return copy


def can_switch() -> bool:
    """The single-threaded executor, for one, has no Switch op."""
    return context.context().function_call_options.executor_type in (None, "", "DEFAULT")


def copy_context(source: Any, target: Any) -> None:
    """The other attributes describe the whole function and would be untrue of a part of it."""
    if "_construction_context" in source.attr:
        target.attr["_construction_context"].CopyFrom(source.attr["_construction_context"])


def copy_argument_shape(source: Any, source_index: int, target: Any, target_index: int) -> None:
    if source_index in source.arg_attr and "_output_shapes" in (found := source.arg_attr[source_index].attr):
        target.arg_attr[target_index].attr["_output_shapes"].CopyFrom(found["_output_shapes"])


def is_colocated(node: Any) -> bool:
    return "_class" in node.attr


def drop_outside_colocations(definition: Any) -> None:
    present = {f"loc:@{node.name}".encode() for node in definition.node_def}
    for node in definition.node_def:
        if "_class" in node.attr:
            groups = node.attr["_class"].list.s
            groups[:] = [group for group in groups if group in present]
