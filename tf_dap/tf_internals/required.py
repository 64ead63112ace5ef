"""The private names that the rest of this package relies on, checked once at start."""

from __future__ import annotations

SUPPORTED = "TensorFlow 2.16 to 2.22"
PACKAGE = "tensorflow.python."

NAMES = {
    "autograph.impl.api": ["_convert_actual", "autograph_artifact", "StackTraceMapper"],
    "autograph.operators.variables": ["Undefined", "UndefinedReturnValue"],
    "client.pywrap_tf_session": ["ExtendSession", "TF_GraphImportGraphDefWithResults", "TF_NewSessionRef"],
    "client.session": ["BaseSession._call_tf_sessionrun", "BaseSession._Callable", "BaseSession._extend_graph"],
    "distribute.mirrored_run": ["_MirroredReplicaThread"],
    "distribute.values": ["DistributedVariable"],
    "eager.context": [
        "context",
        "Context.add_function_def",
        "Context.call_function",
        "Context.function_call_options",
        "Context.get_function_def",
        "Context.remove_function",
        "FunctionCallOptions.as_attrs",
    ],
    "eager.backprop": ["_gradient_function"],
    "ops.ref_variable": ["RefVariable"],
    "ops.resource_variable_ops": ["ResourceVariable", "UninitializedVariable"],
    "ops.gradients_util": ["_MaybeCompile"],
    "eager.core": ["_status_to_exception"],
    "ops.gen_dataset_ops": ["anonymous_memory_cache", "anonymous_seed_generator", "get_options", "make_iterator"],
    "ops.script_ops": ["EagerFunc", "FuncRegistry.__call__", "_maybe_copy_to_context_device", "_py_funcs"],
    "eager.polymorphic_function.atomic_function": ["from_func_graph"],
    "eager.record": ["stop_recording"],
    "framework.composite_tensor": ["CompositeTensor"],
    "framework.func_graph": ["FuncGraph.as_default"],
    "framework.op_def_registry": ["get"],
    "framework.ops": [
        "EagerTensor",
        "SymbolicTensor",
        "Graph.num_operations",
        "Graph._add_new_tf_operations",
        "Graph._create_op_from_tf_operation",
        "Graph._create_op_helper",
    ],
    "pywrap_tfe": [
        "TFE_ContextClearCaches",
        "TFE_Py_RecordGradient",
        "TFE_Py_RegisterGradientFunction",
        "TFE_Py_TapeSetIsStopped",
        "TFE_Py_TapeSetRestartOnThread",
        "TFE_Py_TapeSetStopOnThread",
    ],
    "trackable.data_structures": ["ListWrapper", "_DictWrapper", "_TupleWrapper"],
    "util.traceback_utils": ["_EXCLUDED_PATHS"],
}
