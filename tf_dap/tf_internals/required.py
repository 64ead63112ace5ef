"""The private names that the rest of this package relies on, checked once at start."""

from __future__ import annotations

SUPPORTED = "TensorFlow 2.16 to 2.22"
PACKAGE = "tensorflow.python."

NAMES = {
    "autograph.impl.api": ["_convert_actual", "StackTraceMapper"],
    "autograph.operators.variables": ["Undefined", "UndefinedReturnValue"],
    "eager.context": [
        "context",
        "Context.add_function_def",
        "Context.call_function",
        "Context.get_function_def",
        "Context.remove_function",
    ],
    "eager.polymorphic_function.atomic_function": ["from_func_graph"],
    "eager.record": ["stop_recording"],
    "framework.composite_tensor": ["CompositeTensor"],
    "framework.func_graph": ["FuncGraph.as_default"],
    "framework.op_def_registry": ["get"],
    "framework.ops": ["EagerTensor", "SymbolicTensor", "Graph.num_operations"],
    "pywrap_tfe": [
        "TFE_Py_TapeSetIsStopped",
        "TFE_Py_TapeSetRestartOnThread",
        "TFE_Py_TapeSetStopOnThread",
    ],
    "trackable.data_structures": ["ListWrapper", "_DictWrapper", "_TupleWrapper"],
    "util.traceback_utils": ["_EXCLUDED_PATHS"],
}
