"""Gives tf.data twins of the functions that are armed, whenever an iterator starts."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from tf_dap.datasets import recipes
from tf_dap.datasets.instrumented import Twin, Twins, is_seeded, set_gate
from tf_dap.debugger import Debugger, contained
from tf_dap.tf_internals import Tensors, pipelines
from tf_dap.tf_internals.pipelines import Recipe
from tf_dap.walk import dataset_loops
from tf_dap.walk.cache import Cache
from tf_dap.walk.functions import Function, Library
from tf_dap.workers import Workers

Call = Callable[[Function, Tensors, int, Cache | None], Tensors]


class Pipelines:
    def __init__(
        self,
        debugger: Debugger,
        library: Library,
        workers: Workers,
        call: Call,
        on_start: Callable[[Function, bool], None],
        unheard: Callable[[], contextlib.AbstractContextManager[None]],
        live: bool,
    ) -> None:
        """With `live`, every function that has source gets a twin, so that a later breakpoint can open its gate."""
        self._debugger = debugger
        self._library = library
        self._workers = workers
        self._call = call
        self._on_start = on_start
        self._unheard = unheard
        self._live = live
        self._twins: weakref.WeakSet[Twin] = weakref.WeakSet()

    def install(self) -> None:
        pipelines.remember_recipes()
        pipelines.around_starting(self._start)

    def wants_twin(self, function: Function) -> bool:
        return not function.obstacle and (self._is_watched(function) or (self._live and function.has_source))

    def _is_watched(self, function: Function) -> bool:
        breakpoints = self._debugger.breakpoints()
        return function.is_armed(breakpoints) or bool(breakpoints.faults and function.has_source)

    def twin(self, function: Function, kernels: Cache | None) -> str:
        """For a dataset that a graph makes. Unless that graph is itself part of a pipeline, it starts new streams."""
        if not isinstance(kernels, Twins):
            kernels = Twins(self._make)
            if is_seeded(function):  # nothing says when the graph's iterator ends
                function.own(kernels)
        twin = kernels.of(function)
        set_gate(twin.name, True)
        return twin.name

    def ungated_twin(self, function: Function) -> Any | None:
        """A FunctionDef for a session, which cannot see a gate."""
        if not self.wants_twin(function):
            return None
        kernels = Twins(self._make)
        function.own(kernels)
        return kernels.of(function).calling_back()

    def on_breakpoints_changed(self) -> None:
        for twin in list(self._twins):
            if self._is_watched(twin.function):
                set_gate(twin.name, True)

    def with_twins(self, function: Function, values: Tensors) -> Tensors:
        """The arguments of a graph call, with its datasets made again if they must be."""
        with contained(self._debugger, "arming a dataset"):
            if not function.is_broken and function.takes_datasets:
                return [self._rebuilt(value, None) for value in values]
        return values

    def _start(self, start: Recipe) -> Any:
        arguments = dict(start.arguments)
        reducer = pipelines.function_name(arguments.get("f"))
        with self._unheard(), contained(self._debugger, "arming a dataset"):
            name = "dataset" if "dataset" in arguments else "input_dataset"
            iterator = arguments.get("iterator", arguments.get("multi_device_iterator"))
            arguments[name] = self._rebuilt(arguments[name], iterator)
        if reducer and self._is_watched(body := self._library[reducer]):
            kernels, parts = Twins(self._make), ("input_dataset", "initial_state", "other_arguments")
            dataset, state, captured = (arguments[part] for part in parts)
            return dataset_loops.reduce(
                dataset, state, captured, body, lambda f, given, count: self._call(f, given, count, kernels)
            )
        return start.make(**arguments)

    def _rebuilt(self, dataset: Any, iterator: Any) -> Any:
        if not (recipe := pipelines.recipe_of(dataset)):
            return dataset
        functions = list(recipes.functions_in(recipe, self._library))
        for function in functions:
            self._on_start(function, self.wants_twin(function))
        if self._debugger.is_evaluating() or not any(map(self.wants_twin, functions)):
            return dataset
        twins, breakpoints = Twins(self._make), self._debugger.breakpoints()
        pipelines.keep_alive(twins, iterator if iterator is not None else dataset)
        rebuilder = recipes.Rebuilder(
            self._library,
            lambda function: self.twin(function, twins) if self.wants_twin(function) else None,
            lambda function: function.is_armed(breakpoints),
        )
        return rebuilder.dataset(dataset)

    def _make(self, function: Function, twins: Twins) -> Twin:
        kernels = weakref.ref(twins)

        def call(inputs: Tensors) -> Tensors:
            if not (is_seeded(function) or self._is_watched(function)):
                set_gate(name, False)
                if self._is_watched(function):  # armed again meanwhile
                    set_gate(name, True)
            output_count = len(function.definition.results)
            return self._workers.run("tf.data", lambda: self._call(function, inputs, output_count, kernels()))

        twin = Twin(function, call)
        name = twin.name
        self._twins.add(twin)
        return twin
