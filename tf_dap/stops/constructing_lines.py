"""Tells when a breakpoint's expression is meant for the graph, while Python is only constructing a layer on its line.

The line `Dense(8),` has `outputs` each time that the graph has run the layer. Python passes it once before that.
This module does not import TensorFlow.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection, Iterator
from types import FrameType, FunctionType, ModuleType

from tf_dap.stops.graph_frame import GraphFrame
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.tracing.source import SourceFile, source_of

_NAMES_IN_GRAPH = frozenset({"layer", "inputs", "outputs", "y_true", "y_pred", "loss"})
_CLASSES_OF_PARTS = frozenset({"Layer", "Loss", "Metric", "Optimizer", "OptimizerV2"})
_METHODS = frozenset({"compile", "from_pretrained", "from_preset", "from_config"})
_KERAS = ("keras.", "tf_keras.")
_MODULES_THAT_MAKE_MODELS = (".applications", ".saving", ".models")


def is_meant_for_graph(names: Collection[str], frame: FrameType | ShadowFrame) -> bool:
    """Whether an expression with these names must wait for the graph. A name that the line reads is the user's own."""
    wanted = _NAMES_IN_GRAPH.intersection(names)
    if not wanted or not is_constructing(frame):
        return False
    return not wanted <= source_of(frame.f_code.co_filename).names_read(frame.f_lineno)


def is_constructing(frame: FrameType | ShadowFrame) -> bool:
    """Whether Python is about to construct a part of a Keras model on a frame's line, or to compile a model."""
    if isinstance(frame, GraphFrame):
        return False
    file = source_of(frame.f_code.co_filename)
    return any(_makes_part(callee, frame) for callee in _callees_on(file, frame.f_lineno))


def _callees_on(file: SourceFile, line: int) -> Iterator[ast.expr]:
    """What a statement calls, but for a layer that it wires at once, as in `Dense(8)(x)`."""
    calls = [node for node in file.expressions(line) if isinstance(node, ast.Call)]
    wired = {call.func for call in calls}
    return (call.func for call in calls if call not in wired)


def _makes_part(callee: ast.expr, frame: FrameType | ShadowFrame) -> bool:
    if isinstance(callee, ast.Attribute) and callee.attr in _METHODS:
        return True
    found = _look_up(callee, frame)
    if isinstance(found, type):
        return any(base.__name__ in _CLASSES_OF_PARTS and base.__module__.startswith(_KERAS) for base in found.__mro__)
    if isinstance(found, FunctionType) and found.__module__.startswith(_KERAS):  # such as `load_model` or `ResNet50`
        return any(part in found.__module__ for part in _MODULES_THAT_MAKE_MODELS)
    return False


def _look_up(path: ast.expr, frame: FrameType | ShadowFrame) -> object:
    """What a name such as `keras.layers.Dense` stands for, or None. No code of the user's runs."""
    if isinstance(path, ast.Name):
        return frame.f_locals.get(path.id, frame.f_globals.get(path.id))
    if isinstance(path, ast.Attribute):
        owner = _look_up(path.value, frame)
        if isinstance(owner, ModuleType):
            with contextlib.suppress(Exception):
                return getattr(owner, path.attr)
    return None
