"""The private names of TensorFlow, Keras and NumPy that this package relies on.

`NAMES` are checked at start. `test_private_names.py` checks the other lists, and finds any name left unlisted.
"""

from __future__ import annotations

SUPPORTED = "TensorFlow 2.15 to 2.22"
PACKAGE = "tensorflow.python."

NAMES = {
    "autograph.impl.api": ["_convert_actual", "autograph_artifact", "StackTraceMapper"],
    "autograph.operators.variables": ["Undefined", "UndefinedReturnValue"],
    "client.pywrap_tf_session": [
        "ExtendSession",
        "TF_DeviceListMemoryBytes",
        "TF_GraphImportGraphDefWithResults",
        "TF_NewSessionRef",
    ],
    "client.session": ["BaseSession._call_tf_sessionrun", "BaseSession._Callable", "BaseSession._extend_graph"],
    "distribute.mirrored_run": ["_MirroredReplicaThread"],
    "distribute.values": ["DistributedVariable"],
    "eager.context": [
        "context",
        "global_seed",
        "internal_operation_seed",
        "set_global_seed",
        "Context.add_function_def",
        "Context.call_function",
        "Context.function_call_options",
        "Context.get_compiler_ir",
        "Context.get_function_def",
        "Context.remove_function",
        "FunctionCallOptions.as_attrs",
    ],
    "eager.backprop": [
        "_extract_tensors_and_variables",
        "_gradient_function",
        "GradientTape._pop_tape",
        "GradientTape._push_tape",
        "GradientTape.watch",
    ],
    "eager.forwardprop": ["ForwardAccumulator._pop_accumulator", "ForwardAccumulator._push_accumulator"],
    "eager.tape": ["pop_tape", "push_tape"],
    "eager.imperative_grad": ["imperative_grad"],
    "ops.ref_variable": ["RefVariable"],
    "ops.resource_variable_ops": ["ResourceVariable", "UninitializedVariable"],
    "ops.gradients_util": ["_AggregatedGrads", "_AsList", "_GradientsHelper", "_MaybeCompile"],
    "eager.core": ["_FallbackException", "_NotOkStatusException", "_status_to_exception"],
    "ops.gen_dataset_ops": ["anonymous_memory_cache", "anonymous_seed_generator", "get_options", "make_iterator"],
    "ops.script_ops": ["EagerFunc", "FuncRegistry.__call__", "_maybe_copy_to_context_device", "_py_funcs"],
    "eager.polymorphic_function.atomic_function": ["from_func_graph"],
    "eager.record": ["record_operation", "should_record_backprop", "stop_recording"],
    "framework.composite_tensor": ["CompositeTensor"],
    "framework.func_graph": ["FuncGraph.as_default"],
    "framework.op_def_library": ["value_to_attr_value"],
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
        "TF_DeleteDeviceList",
        "TF_DeviceListCount",
        "TF_DeviceListName",
        "TFE_ContextClearCaches",
        "TFE_ContextListDevices",
        "TFE_Py_Execute",
        "TFE_Py_FastPathExecute",
        "TFE_Py_RecordGradient",
        "TFE_Py_RegisterGradientFunction",
        "TFE_Py_TapeSetIsEmpty",
        "TFE_Py_TapeSetIsStopped",
        "TFE_Py_TapeSetRecordOperation",
        "TFE_Py_TapeSetRecordOperationBackprop",
        "TFE_Py_TapeSetRestartOnThread",
        "TFE_Py_TapeSetStopOnThread",
    ],
    "trackable.data_structures": ["ListWrapper", "_DictWrapper", "_TupleWrapper"],
    "util.traceback_utils": ["_EXCLUDED_PATHS"],
}
"""The names without which tf-dap cannot start, by their module under `PACKAGE`."""

IN_TESTS = {
    "keras.src.ops": "function.Function._run_through_graph node.Node symbolic_arguments.SymbolicArguments.fill_in",
    "tf_keras.src.engine.functional": "Functional._run_internal_graph node_module.Node.map_arguments",
    "keras.src.backend.common.global_state": "get_global_attribute set_global_attribute",
    "keras.src.layers.layer": "CallContext Layer.__call__ Layer._maybe_build",
    "tf_keras.src.engine.base_layer": "Layer.__call__ Layer._maybe_build",
    "tf_keras.src.backend": """
        RandomGenerator.dropout RandomGenerator.make_legacy_seed RandomGenerator.make_seed_for_stateless_op
        RandomGenerator.random_normal RandomGenerator.random_uniform RandomGenerator.truncated_normal
    """,
    "tf_keras.src.engine.base_layer_utils": "call_context CallContext.enter",
    "tf_keras.src.mixed_precision.autocast_variable": "_autocast_dtype enable_auto_cast_variables",
    "tensorflow.core.framework": """
        attr_value_pb2.AttrValue attr_value_pb2.NameAttrList dataset_options_pb2.Options.FromString
        function_pb2.FunctionDef node_def_pb2.NodeDef op_def_pb2.OpDef
        function_pb2.FunctionDefLibrary.FromString op_def_pb2.OpList.FromString tensor_pb2.TensorProto.FromString
        tensor_pb2.VariantTensorDataProto.FromString
    """,
    "tensorflow.core.function.polymorphism": "function_cache.FunctionCache.lookup",
    "tensorflow.core.protobuf": """
        config_pb2.ConfigProto.FromString config_pb2.RunOptions.FromString rewriter_config_pb2.RewriterConfig.OFF
        debug_event_pb2.DebugEvent.FromString debug_event_pb2.TensorDebugMode.Name
    """,
    "tensorflow.python.client.pywrap_tf_session": """
        TF_CloseSession TF_DeleteBuffer TF_DeleteSession TF_DeleteSessionOptions TF_GetBuffer
        TF_ImportGraphDefOptionsAddInputMapping TF_ImportGraphDefOptionsRemapControlDependency
        TF_ImportGraphDefOptionsSetValidateColocationConstraints TF_NewBufferFromString TF_NewSessionOptions
        TF_OperationName TF_TryEvaluateConstant_wrapper
    """,
    "tensorflow.python.debug.lib.debug_events_reader": "DebugDataReader GraphExecutionTraceDigest",
    "tensorflow.python.lib.io": "tf_record.tf_record_random_reader",
    "tensorflow.python.util": "nest.flatten_with_tuple_paths",
    "tensorflow.compiler.xla.service": "hlo_pb2.HloProto.FromString",
    "tensorflow.tsl.profiler.protobuf": "xplane_pb2.XSpace.FromString",
    "tensorflow.python.profiler.internal": "_pywrap_profiler.ProfilerSession",
    "tensorflow.python.eager": """
        context.anonymous_name context.eager_mode polymorphic_function.polymorphic_function.Function
        polymorphic_function.tracing_compilation._create_concrete_function
    """,
    "tensorflow.python.framework": """
        c_api_util.ScopedTFImportGraphDefOptions c_api_util.ScopedTFImportGraphDefResults errors.UnknownError
        errors.exception_type_from_error_code func_graph.FuncGraph.outer_graph ops.get_default_graph
        func_graph.FuncGraph.function_captures
        graph_to_function_def.graph_to_function_def ops._gradient_registry.lookup
    """,
    "tensorflow.python.ops": """
        control_flow_v2_func_graphs.ControlFlowFuncGraph gen_dataset_ops.map_dataset gen_dataset_ops.options_dataset
        gen_dataset_ops.parallel_map_dataset_v2 gen_experimental_dataset_ops
        resource_variable_ops.ResourceVariable._init_from_handle
        resource_variable_ops.BaseResourceVariable script_ops._py_funcs.insert tensor_array_ops._GraphTensorArrayV2
    """,
    "tensorflow.python.trackable": "base.Trackable",
}
"""The other names, by their owner. Only the tests check them, so that one missing name costs only its feature."""

ON_INSTANCES = {
    "Dataset": "_inputs",
    "EagerFunc": "_func _out_dtypes",
    "EagerTensor": "_handle_data _id _summarize_value",
    "Function": "_function_cache",
    "GradientTape": "_persistent _recording _tape",
    "Graph": "_c_graph _functions",
    "Module": "_name",
    "MonitoredSession": "_sess",
    "OpError": "_message",
    "Operation": "_c_op _id _tf_output",
    "RefVariable": "_variable",
    "ShuffleDataset": "_reshuffle_each_iteration",
    "Session": "_config _session _target",
    "SymbolicTensor": "_as_tf_output _shape",
    "TensorArray": "_implementation",
    "TensorArray._implementation": "_tensor_array",
    "Variable": "_handle _trainable",
    "keras.Layer": "_loss_ids _losses",
    "keras.Loss": "_fn_kwargs",
    "keras.Model": "_compile_metrics",
    "keras.Model._compile_metrics": "_user_metrics _user_weighted_metrics",
    "keras.Variable": "_value",
    "keras softmax": "_keras_logits",
    "masked tensor": "_keras_mask",
    "numpy RandomState": "_bit_generator",
    "numpy MT19937": "_legacy_seeding",
    "tf_keras CallContext": "_state",
    "tf_keras Layer": "_callable_losses _eager_losses _losses _thread_local",
    "tf_keras MetricsContainer": "_user_metrics _user_weighted_metrics",
    "tf_keras optimizers": "_BaseOptimizer",
    "tf_keras backend": "_SEED_GENERATOR",
}
"""Attributes that exist only on instances, by the kind of object. The tests check them on real ones."""
