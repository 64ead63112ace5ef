"""Where Keras 3 and tf_keras construct a model's parts, and where they run them.

A *part* is a layer, a loss, a metric or an optimizer. The last three are *settings*, since `compile` takes them.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol, Self

import tensorflow as tf
from tensorflow.python.autograph.impl import api as autograph

from tf_dap.util import patches

_KERAS_2 = ("tf_keras", "keras")  # the second in TensorFlow 2.15
_DECORATOR_MODULES = ("utils.traceback_utils", "utils.tracking", "dtensor.utils", "trackable.base")


class ConstructionListener(Protocol):
    """Is told of each new part, and of each `compile`, while the line that asked for it is still running."""

    def layer_made(self, layer: object) -> None: ...
    def setting_made(self, setting: object) -> None: ...
    def compiled(self, model: object) -> None: ...


class _Method(NamedTuple):
    """A method that one of Keras' base classes defines or inherits."""

    module: str
    owner: str
    name: str


def _in_keras_2(module: str, owner: str, name: str) -> list[_Method]:
    return [_Method(f"{package}.src.{module}", owner, name) for package in _KERAS_2]


_NEW_LAYER = [
    _Method("keras.src.layers.layer", "Layer", "__new__"),
    *_in_keras_2("engine.base_layer", "Layer", "__new__"),
]
_NEW_SETTING = [
    _Method("keras.src.losses.loss", "Loss", "__init__"),
    _Method("keras.src.metrics.metric", "Metric", "__init__"),
    _Method("keras.src.optimizers.base_optimizer", "BaseOptimizer", "__init__"),
    *_in_keras_2("losses", "Loss", "__init__"),
    *_in_keras_2("optimizers.optimizer", "_BaseOptimizer", "__init__"),
    *_in_keras_2("optimizers.legacy.optimizer_v2", "OptimizerV2", "__init__"),
]
_COMPILE = [
    _Method("keras.src.models.model", "Model", "compile"),
    *_in_keras_2("engine.training", "Model", "compile"),
]


def _classes_with(methods: list[_Method]) -> Iterator[tuple[type, str]]:
    """The defining class and the name of each of these methods that an imported Keras has."""
    for method in methods:
        owner = getattr(sys.modules.get(method.module), method.owner, None)
        for base in getattr(owner, "__mro__", ()):
            if method.name in vars(base):
                yield base, method.name
                break


CONSTRUCTING_MODULES = [method.module for method in (*_NEW_LAYER, *_NEW_SETTING, *_COMPILE)]


def hook_constructions(module: ModuleType, listener: ConstructionListener) -> None:
    """Hook one of the `CONSTRUCTING_MODULES`, which the program has just imported."""

    def on_new_layer(_: object, layer: object) -> None:
        if has_base(layer, "Metric"):  # which is a layer in Keras 2
            listener.setting_made(layer)
        else:
            listener.layer_made(layer)

    hooks: list[tuple[list[_Method], Callable[[object, object], None]]] = [
        (_NEW_LAYER, on_new_layer),
        (_NEW_SETTING, lambda setting, _: listener.setting_made(setting)),
        (_COMPILE, lambda model, _: listener.compiled(model)),
    ]
    for methods, then in hooks:
        of_module = [method for method in methods if method.module == module.__name__]
        for owner, name in _classes_with(of_module):
            call_after(owner, name, then)


def call_after(owner: type, name: str, then: Callable[[object, object], None]) -> None:
    """Call `then` with a method's first argument and its result. An error's traceback does not show the hook."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(first: object, /, *args: object, **kwargs: object) -> object:
        try:
            result = original(first, *args, **kwargs)
        except Exception as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        then(first, result)
        return result

    patches.replace(owner, name, autograph.autograph_artifact(_with_signature_of(original, method)))


def _with_signature_of(original: Callable[..., object], wrapper: Callable[..., object]) -> Callable[..., object]:
    """Keras reads signatures with `getfullargspec`, which does not look through `functools.wraps`."""
    vars(wrapper)["__signature__"] = inspect.signature(original)
    return wrapper


# While a graph is traced


class Callee(enum.Enum):
    """What Keras calls. The total loss and all the metrics are methods of the model."""

    LAYER = enum.auto()
    TOTAL_LOSS = enum.auto()
    LOSS = enum.auto()
    ALL_METRICS = enum.auto()
    METRIC = enum.auto()
    OPTIMIZER = enum.auto()


FAILED = object()
"""The result of a call that has raised an error."""

EndOfCall = Callable[[object], None]
"""Takes the result of a call."""
BeginCall = Callable[[Callee, object, dict[str, object]], EndOfCall]
"""Takes what is called, the part or model, and the arguments by the names that a frame shows."""
_Parameters = Mapping[str, str | None]
"""A method's first parameters, each with the name that a frame shows it by, if any."""

_LAYER_CALL = [method._replace(name="__call__") for method in _NEW_LAYER]
_TOTAL_LOSS = [method._replace(name="compute_loss") for method in _COMPILE]
_ALL_METRICS = [method._replace(name="compute_metrics") for method in _COMPILE]
_LOSS_CALL = [method._replace(name="__call__") for method in _NEW_SETTING if method.owner == "Loss"]
_APPLY = [
    _Method("keras.src.optimizers.base_optimizer", "BaseOptimizer", "apply"),
    _Method("keras.src.optimizers.loss_scale_optimizer", "LossScaleOptimizer", "apply"),
]
_APPLY_IN_KERAS_2 = [
    *_in_keras_2("optimizers.optimizer", "_BaseOptimizer", "apply_gradients"),
    *_in_keras_2("optimizers.legacy.optimizer_v2", "OptimizerV2", "apply_gradients"),
]
_OF_MODEL: _Parameters = {"x": None, "y": "y_true", "y_pred": "y_pred", "sample_weight": "sample_weight"}
_OF_SETTING: _Parameters = {name: name for name in ("y_true", "y_pred", "sample_weight")}


_CALLS: list[tuple[list[_Method], Callee, _Parameters]] = [
    (_LAYER_CALL, Callee.LAYER, {"inputs": "inputs"}),
    (_TOTAL_LOSS, Callee.TOTAL_LOSS, _OF_MODEL),
    (_LOSS_CALL, Callee.LOSS, _OF_SETTING),
    (_ALL_METRICS, Callee.ALL_METRICS, _OF_MODEL),
    (_APPLY, Callee.OPTIMIZER, {"grads": "gradients", "trainable_variables": "variables"}),
    (_APPLY_IN_KERAS_2, Callee.OPTIMIZER, {"grads_and_vars": "grads_and_vars"}),
]


class CallReporter:
    """Reports each call of a part in a trace. Keras is patched only meanwhile, so eager calls pay nothing."""

    def __init__(self, begin: BeginCall) -> None:
        self._begin = begin
        self._patches: dict[tuple[type, str], patches.Temporary] = {}

    def applied(self) -> contextlib.AbstractContextManager[None]:
        temporaries = []
        for methods, callee, parameters in _CALLS:
            for owner, name in _classes_with(methods):
                make = functools.partial(self._reporting_method, owner, name, callee, parameters)
                new_patch = patches.Temporary(owner, name, make)
                temporaries.append(self._patches.setdefault((owner, name), new_patch))  # all threads must share one
        return patches.all_applied(temporaries)

    def _reporting_method(self, owner: type, name: str, callee: Callee, parameters: _Parameters) -> object:
        return _reporting(vars(owner)[name], self._begin, callee, parameters)


class _ReportedCall:
    """A context around one call. Unlike a generator's, it adds no frame to the traceback of the program's error."""

    def __init__(self, end: EndOfCall) -> None:
        self._end = end
        self.result = FAILED

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._end(self.result)


def _reporting(
    original: Callable[..., object], begin: BeginCall, callee: Callee, parameters: _Parameters
) -> Callable[..., object]:
    """What takes the place of a method. AutoGraph treats it as it treats the original."""

    def reported(part: object, args: tuple[object, ...], kwargs: dict[str, object]) -> _ReportedCall:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        names = {shown: given[name] for name, shown in parameters.items() if shown and given.get(name) is not None}
        pairs = names.pop("grads_and_vars", None)
        if isinstance(pairs, list):  # and no iterator, which can be read only once
            names["gradients"] = [gradient for gradient, _ in pairs]
            names["variables"] = [variable for _, variable in pairs]
        return _ReportedCall(begin(callee, part, names))

    @functools.wraps(original)
    def method(part: object, /, *args: object, **kwargs: object) -> object:
        with reported(part, args, kwargs) as call:  # AutoGraph converts no call in the head of a `with`
            call.result = original(part, *args, **kwargs)
        return call.result

    return _with_signature_of(original, method)


def reporting_metrics(model: object, begin: BeginCall) -> contextlib.AbstractContextManager[None]:
    """Meanwhile, report the updates of the metric objects that `compile` was given. They share no method to patch."""
    return patches.all_applied(_patch_of_metric(metric, begin) for metric in metrics_given_to(model))


def metrics_given_to(model: object) -> list[object]:
    """The metric objects that `compile` was given, each once. Those given by name are left out."""
    container = getattr(model, "_compile_metrics", None) or getattr(model, "compiled_metrics", None)
    given = [getattr(container, "_user_metrics", None), getattr(container, "_user_weighted_metrics", None)]
    return list({id(each): each for each in tf.nest.flatten(given) if has_base(each, "Metric")}.values())


class _Attributes:
    """Sets another object's attributes without that object's `__setattr__`, in which Keras tracks them."""

    def __init__(self, owner: object) -> None:
        self.__dict__ = vars(owner)


def _patch_of_metric(metric: Any, begin: BeginCall) -> patches.Temporary:
    update = metric.update_state

    @functools.wraps(update)
    def unbound_update(_: object, /, *args: object, **kwargs: object) -> object:
        return update(*args, **kwargs)

    reporting = _reporting(unbound_update, begin, Callee.METRIC, _OF_SETTING)
    return patches.Temporary(_Attributes(metric), "update_state", lambda: MethodType(reporting, metric))


# Facts about parts


def has_base(value: object, class_name: str) -> bool:
    return any(base.__name__ == class_name and _is_of_keras(base.__module__) for base in type(value).__mro__)


def _is_of_keras(module: object) -> bool:
    return str(module).startswith(("keras.", "tf_keras."))


def is_decorator(frame: FrameType) -> bool:
    """Whether a frame is that of a decorator which Keras puts on constructors."""
    return str(frame.f_globals.get("__name__")).endswith(_DECORATOR_MODULES)


def is_step(frame: FrameType) -> bool:
    """Whether a frame is one of Keras' own step functions, whose `data` is the batch."""
    is_named_so = frame.f_code.co_name in ("train_step", "test_step", "predict_step")
    return is_named_so and _is_of_keras(frame.f_globals.get("__name__"))


def is_sequential_or_functional(layer: object) -> bool:
    """Whether a layer is a Sequential or Functional model, which does nothing but call other layers."""
    return has_base(layer, "Sequential") or has_base(layer, "Functional")


def optimizers_of(model: object) -> list[object]:
    """A compiled model's optimizer, and the optimizer inside it if it scales the loss."""
    optimizer = getattr(model, "optimizer", None)
    found = [optimizer, getattr(optimizer, "inner_optimizer", None)]
    return [each for each in found if hasattr(each, "apply_gradients")]


def weights_of(layer: Any) -> list[Any]:
    """A layer's variables. A model of Keras 2 refuses to give them before it is built."""
    return list(layer.weights) if layer.built else []


def short_name_of(weight: Any) -> str:
    """Such as `kernel`, which is `dense/kernel:0` in Keras 2."""
    return str(weight.name).rpartition("/")[2].removesuffix(":0")
