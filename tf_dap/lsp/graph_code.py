"""Finds the functions that TensorFlow will trace, and which of their parameters hold tensors."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tf_dap.lsp.document import Function, own_nodes, parameters
from tf_dap.lsp.names import Names
from tf_dap.lsp.tensors import Likelihood, Tensors, is_op_on_data

_OTHER_BACKENDS = {"jax", "torch"}
_PYTHON_LITERALS = (ast.Constant, ast.JoinedStr, ast.List, ast.Tuple, ast.Dict, ast.Lambda)
_TENSOR_TYPES = re.compile(r"tensorflow\.(Tensor|RaggedTensor|SparseTensor)$")


@dataclass
class GraphFunction:
    node: Function
    inputs: dict[str, Likelihood]
    options: dict[str | None, ast.expr] = field(default_factory=dict)  # of tf.function


def graph_functions(names: Names) -> list[GraphFunction]:
    calls = [node for node in names.nodes if isinstance(node, ast.Call)]
    if any(names.qualified(call.func).endswith("run_functions_eagerly") and _may_be_on(*call.args) for call in calls):
        return []
    found = list(_keras_functions(names, calls)) if _keras_builds_graphs(names, calls) else []
    return list({function.node: function for function in (*_tf_functions(names, calls), *found)}.values())


def _may_be_on(*switches: ast.expr) -> bool:
    return not switches or not (isinstance(switches[0], ast.Constant) and not switches[0].value)


def _keras_builds_graphs(names: Names, calls: list[ast.Call]) -> bool:
    for node in names.nodes:
        match node:
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)) | ast.Constant(value=str(name)):
                if name.partition(".")[0] in _OTHER_BACKENDS:
                    return False
            case ast.Attribute(attr="run_eagerly", ctx=ast.Store()):
                return False
    switches = (word.value for call in calls for word in call.keywords if word.arg in ("run_eagerly", "dynamic"))
    return not any(map(_may_be_on, switches))


def _keras_functions(names: Names, calls: list[ast.Call]) -> Iterator[GraphFunction]:
    for call in calls:
        if names.qualified(call.func) == "keras.layers.Lambda" and (given := _function_given(names, call, "function")):
            yield GraphFunction(given, {first.arg: Likelihood.SURE for first in parameters(given)[:1]})
    for node in names.nodes:
        if isinstance(node, ast.FunctionDef) and node.name == "call" and len(parameters(node)) > 1:
            owner = names.parent[node]
            if isinstance(owner, ast.ClassDef) and names.is_layer_class(owner):
                inputs = {parameters(node)[1].arg: Likelihood.SURE}
                yield GraphFunction(node, {**_inputs(names, node, {}, []), **inputs})


def _tf_functions(names: Names, calls: list[ast.Call]) -> Iterator[GraphFunction]:
    wrapped: list[tuple[Function, ast.expr]] = [
        (node, decorator)
        for node in names.nodes
        if isinstance(node, ast.FunctionDef)
        for decorator in node.decorator_list[-1:]  # one beneath it could be tf.py_function
    ]
    for call in calls:
        if names.qualified(call.func) == "tensorflow.function" and (given := _function_given(names, call, "func")):
            wrapped.append((given, call))
    for function, wrapper in wrapped:
        if names.qualified(wrapper.func if isinstance(wrapper, ast.Call) else wrapper) == "tensorflow.function":
            options = {word.arg: word.value for word in getattr(wrapper, "keywords", ())}
            name = getattr(function, "name", None)
            uses = [call for call in calls if isinstance(call.func, ast.Name) and call.func.id == name]
            yield GraphFunction(function, _inputs(names, function, options, uses), options)


def _function_given(names: Names, call: ast.Call, keyword: str) -> Function | None:
    given = next(iter([*call.args, *(word.value for word in call.keywords if word.arg == keyword)]), None)
    found = names.values(given) if isinstance(given, ast.Name) else [given]
    if len(found) == 1 and isinstance(found[0], Function) and not getattr(found[0], "decorator_list", None):
        return found[0]
    return None


def _inputs(
    names: Names, function: Function, options: dict[str | None, ast.expr], uses: list[ast.Call]
) -> dict[str, Likelihood]:
    """A tf.function can take any Python value, so a parameter is a sure tensor only on some evidence."""
    positional = [*function.args.posonlyargs, *function.args.args]
    optional = positional[len(positional) - len(function.args.defaults) :]
    outside, found = Tensors(names, {}), {}
    for index, parameter in enumerate(p for p in positional if p.arg not in ("self", "cls")):
        passed = [call.args[index] for call in uses if index < len(call.args)]
        passed += [word.value for call in uses for word in call.keywords if word.arg == parameter.arg]
        passed = [value for given in passed for value in names.values(given) or [given] if isinstance(value, ast.expr)]
        if parameter.annotation and _TENSOR_TYPES.match(names.qualified(parameter.annotation)):
            found[parameter.arg] = Likelihood.SURE
        elif parameter in optional:
            continue
        elif isinstance(options.get("input_signature"), ast.List | ast.Tuple) or any(map(outside.is_sure, passed)):
            found[parameter.arg] = Likelihood.SURE
        elif not parameter.annotation and not any(isinstance(value, _PYTHON_LITERALS) for value in passed):
            found[parameter.arg] = _judge_by_use(names, function, parameter.arg, is_first=index == 0)
    return found


def _judge_by_use(names: Names, function: Function, name: str, is_first: bool) -> Likelihood:
    found = Likelihood.MAYBE
    for node in own_nodes(function):
        if not (isinstance(node, ast.Name) and node.id == name):
            continue
        match names.parent[node]:
            case ast.Call(func=callee) if callee is node or names.qualified(callee) == "builtins.range":
                return Likelihood.NO
            case ast.Call(func=callee) if names.qualified(callee).endswith(".matmul"):
                found = Likelihood.SURE
            case ast.Call(func=callee, args=[first, *_]) if first is node:
                if is_op_on_data(names.qualified(callee)) or names.gives_tensors(callee):
                    found = Likelihood.SURE
            case ast.BinOp(op=operator) if is_first or isinstance(operator, ast.MatMult):
                found = Likelihood.SURE
            case ast.Attribute(attr="shape" | "dtype"):
                found = Likelihood.SURE
    return found
