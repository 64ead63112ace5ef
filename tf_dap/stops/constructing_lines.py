"""Tells when a breakpoint's expression is meant for the graph, while Python is only constructing a layer on its line.

The line `Dense(8),` has `outputs` each time that the graph has run the layer. Python passes it once before that.
This module does not import TensorFlow.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Collection, Iterator
from types import FrameType, FunctionType, ModuleType

from tf_dap.source_map import part_frames
from tf_dap.stops.graph_frame import GraphFrame
from tf_dap.stops.shadow import ShadowFrame
from tf_dap.tracing.source import SourceFile, source_of

_CLASSES_OF_PARTS = frozenset({"Layer", "Loss", "Metric", "Optimizer", "OptimizerV2"})
_METHODS = frozenset({"compile", "from_pretrained", "from_preset", "from_config"})
_KERAS = ("keras.", "tf_keras.")
_MODULES_THAT_MAKE_MODELS = (".applications", ".saving", ".models")


def is_meant_for_graph(names: Collection[str], frame: FrameType | ShadowFrame) -> bool:
    """Whether an expression with these names must wait for the graph.

    A name that the line reads, or that a loop around the line sets, is the user's own.
    """
    wanted = part_frames.MAIN.intersection(names)
    if not wanted or isinstance(frame, GraphFrame) or not _is_constructing(frame):
        return False
    file = source_of(frame.f_code.co_filename)
    return not wanted <= file.names_read(frame.f_lineno) | file.loop_variables(frame.f_lineno)


def is_for_another_stop(names: Collection[str], error: BaseException, frame: FrameType | ShadowFrame) -> bool:
    """Whether an expression has failed only because it is meant for another of its line's stops.

    The body of a Lambda has no `outputs`, and a ReLU no `kernel`. For Python, `loss` may be the string "mse".
    """
    is_name_missing = isinstance(error, NameError) and error.name in part_frames.ALL
    if isinstance(frame, GraphFrame):
        is_shared_line = frame.event.call.part or (frame.f_code.co_name == "<lambda>" and _is_constructing(frame))
        return is_name_missing and bool(is_shared_line)
    return (is_name_missing or not part_frames.MAIN.isdisjoint(names)) and _is_constructing(frame)


def _is_constructing(frame: FrameType | ShadowFrame) -> bool:
    """Whether a frame's line constructs a part of a Keras model, or compiles a model."""
    file = source_of(frame.f_code.co_filename)
    return any(_makes_part(callee, frame) for callee in _callees_on(file, frame.f_lineno))


def _callees_on(file: SourceFile, line: int) -> Iterator[ast.expr]:
    """What a statement calls, but for a layer that it wires at once, as in `Dense(8)(x)`."""
    calls = [node for node in file.expressions(line) if isinstance(node, ast.Call)]
    wired = {call.func for call in calls}
    return (call.func for call in calls if call not in wired)


def _makes_part(callee: ast.expr, frame: FrameType | ShadowFrame) -> bool:
    if isinstance(callee, ast.Attribute) and callee.attr in _METHODS:
        return not isinstance(_look_up(callee.value, frame), ModuleType)  # as `re.compile` has
    found = _look_up(callee, frame)
    if isinstance(found, type):
        return any(base.__name__ in _CLASSES_OF_PARTS and base.__module__.startswith(_KERAS) for base in found.__mro__)
    if isinstance(found, FunctionType) and found.__module__.startswith(_KERAS):  # such as `load_model` or `ResNet50`
        return any(part in found.__module__ for part in _MODULES_THAT_MAKE_MODELS)
    return False


def _look_up(path: ast.expr, frame: FrameType | ShadowFrame) -> object:
    """What a name such as `keras.layers.Dense` stands for, or None. No code of the user's runs."""
    if isinstance(path, ast.Name):
        return frame.f_locals[path.id] if path.id in frame.f_locals else frame.f_globals.get(path.id)
    if isinstance(path, ast.Attribute):
        owner = _look_up(path.value, frame)
        if isinstance(owner, ModuleType):
            with contextlib.suppress(Exception):
                return getattr(owner, path.attr)
    return None
