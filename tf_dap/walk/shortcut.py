"""The one graph call that stands for a whole walk, for as long as nothing in it needs Python."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from tf_dap.tf_internals import Tensors
from tf_dap.walk.chain import Chain, Outcome
from tf_dap.walk.definition import Definition


@dataclass(frozen=True, slots=True)
class Shortcut:
    chain: Chain
    cut: int  # the step that the chain's gate is at, or else the end of the plan
    result_indices: list[int]  # among the chain's outputs

    @classmethod
    def through(cls, chain: Chain | None, cut: int, definition: Definition) -> Shortcut | None:
        """None unless the chain takes only the function's arguments, and gives a fresh tensor for each result."""
        if not chain or any(slot >= definition.argument_count for slot in chain.call.inputs):
            return None
        results, outputs = definition.results, chain.call.outputs
        if len(set(results).intersection(outputs)) < len(results):
            return None
        return cls(chain, cut, [outputs.index(slot) for slot in results])

    def attempt(self, arguments: Tensors) -> Outcome:
        return self.chain.attempt([arguments[slot] for slot in self.chain.call.inputs])

    def results(self, outcome: Outcome) -> Tensors | None:
        """None if it has halted or failed. A walk must then take over, for some of its effects may have happened."""
        if isinstance(outcome, tf.errors.OpError) or outcome.passed < len(self.chain.made):
            return None
        return [outcome.outputs[index] for index in self.result_indices]
