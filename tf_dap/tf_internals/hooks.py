"""The places where tf-dap steps into TensorFlow. Each function installs one hook."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.eager import backprop, context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph, ops
from tensorflow.python.ops import gradients_util, ref_variable, resource_variable_ops
from tensorflow.python.util import traceback_utils

from tf_dap import patches


def _text(name: str | bytes) -> str:
    return name.decode() if isinstance(name, bytes) else name


def around_graph_building(scope: Callable[[], AbstractContextManager[object]]) -> None:
    """Also covers the scratch graphs in which Keras infers shapes."""
    as_default = func_graph.FuncGraph.as_default

    @contextlib.contextmanager
    def within_scope(graph: Any) -> Iterator[Any]:
        with scope(), as_default(graph) as entered:
            yield entered

    patches.replace(func_graph.FuncGraph, "as_default", within_scope)


def around_converted_calls(scope: Callable[[CodeType], AbstractContextManager[object]]) -> None:
    """AutoGraph enters a StackTraceMapper for each call of converted code, in eager mode too."""
    mapper = autograph.StackTraceMapper

    @contextlib.contextmanager
    def within_scope(converted: Any) -> Iterator[None]:
        with scope(converted.__code__), mapper(converted):
            yield

    patches.replace(autograph, "StackTraceMapper", within_scope)


def on_conversion(
    scope: Callable[[], AbstractContextManager[object]],
    converted: Callable[[CodeType, CodeType, Callable[[], dict[int, int]]], None],
) -> None:
    """`converted` gets the user's code, AutoGraph's, and a map from generated lines to the user's."""
    convert = autograph._convert_actual

    def convert_and_report(entity: Any, program_context: Any) -> Any:
        with scope():
            result = convert(entity, program_context)
            source_map = result.ag_source_map
            converted(
                entity.__code__,
                result.__code__,
                lambda: {place.lineno: origin.loc.lineno for place, origin in source_map.items()},
            )
        return result

    patches.replace(autograph, "_convert_actual", convert_and_report)


def on_function_added(added: Callable[[str, Any], None]) -> None:
    """Gradient building goes on to change the graph and to register it again under other names."""
    register = atomic_function.from_func_graph

    def register_and_report(name: str | bytes, graph: Any, *args: Any, **kwargs: Any) -> Any:
        function = register(name, graph, *args, **kwargs)
        added(_text(name), graph)
        return function

    patches.replace(atomic_function, "from_func_graph", register_and_report)


def on_function_removed(removed: Callable[[str], None]) -> None:
    """`removed` runs inside finalizers, on any thread, so it must not take a lock."""
    remove = context.Context.remove_function

    def remove_and_report(ctx: Any, name: str | bytes) -> None:
        remove(ctx, name)
        removed(_text(name))

    patches.replace(context.Context, "remove_function", remove_and_report, "calls")


def replace_graph_calls(call: Callable[[str, Sequence[Any], int], Sequence[Any]]) -> None:
    def call_function(ctx: Any, name: bytes, tensor_inputs: Sequence[Any], num_outputs: int) -> Any:
        return call(name.decode(), tensor_inputs, num_outputs) or None

    patches.replace(context.Context, "call_function", call_function, "calls")


class _NameScope(str):
    """A tape hands the forward op's name scope back to the gradient function, so it can carry the op too."""

    op: Any


def around_gradients(scope: Callable[[Any], AbstractContextManager[object]]) -> None:
    """`scope` gets the op of a graph whose gradient is about to be built."""
    record, by_tape, by_graph = (
        pywrap_tfe.TFE_Py_RecordGradient,
        backprop._gradient_function,
        gradients_util._MaybeCompile,
    )

    def record_with_op(op_type: str, inputs: Any, attrs: Any, outputs: Any, name_scope: Any = None) -> Any:
        if outputs and isinstance(outputs[0], ops.SymbolicTensor):
            name_scope = _NameScope(name_scope or "")
            name_scope.op = outputs[0].op
        return record(op_type, inputs, attrs, outputs, name_scope)

    def gradient_by_tape(*args: Any) -> Any:
        if type(args[-1]) is not _NameScope:
            return by_tape(*args)
        with scope(args[-1].op):
            return by_tape(*args)

    def gradient_by_graph(name_scope: str, op: Any, *args: Any) -> Any:
        with scope(op):
            return by_graph(name_scope, op, *args)

    patches.replace(pywrap_tfe, "TFE_Py_RecordGradient", record_with_op)
    patches.replace(gradients_util, "_MaybeCompile", gradient_by_graph)
    pywrap_tfe.TFE_Py_RegisterGradientFunction(gradient_by_tape)


def on_variable_made(made: Callable[[Any], None]) -> None:
    def reporting(initialize: Callable[..., None]) -> Callable[..., None]:
        def initialize_and_report(variable: Any, *args: Any, **kwargs: Any) -> None:
            initialize(variable, *args, **kwargs)
            made(variable)

        return initialize_and_report

    for kind in (
        resource_variable_ops.ResourceVariable,
        resource_variable_ops.UninitializedVariable,
        ref_variable.RefVariable,
    ):
        patches.replace(kind, "__init__", functools.wraps(kind.__init__)(reporting(kind.__init__)))


def hide_from_tracebacks(folder: str) -> None:
    traceback_utils._EXCLUDED_PATHS = (*traceback_utils._EXCLUDED_PATHS, folder)
