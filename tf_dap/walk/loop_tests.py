"""Joins the end of a loop's body to the loop's next test, which saves a call in each pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf_dap.tf_internals import execution
from tf_dap.walk.drafts import add_node, add_result
from tf_dap.walk.functions import Function
from tf_dap.walk.scope import Scope
from tf_dap.walk.stretch import Stretch

_COMPARISONS = frozenset({"Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"})
_HARMLESS = _COMPARISONS | {"LogicalAnd", "LogicalOr", "LogicalNot", "Const", "Identity", "Cast", "All", "Any"}


def finish_and_test(body: Scope, test: Function) -> Sequence[Any]:
    """The body's results, and then the test's."""
    plan, start, fed = body.plan, body.position, body.edited_constants

    def join() -> Stretch:
        last = plan.stretch(start, len(plan.steps), fed, results=True)
        assert last
        proto = execution.renamed_copy(execution.definition_of(last.name), f"{last.name}_and_{test.name}")
        results, verdict = proto.signature.output_arg, test.definition.proto.signature.output_arg[0].type
        tensors, dtypes = [proto.ret[result.name] for result in results], [result.type for result in results]
        node = add_node(proto, "PartitionedCall", tensors, Tin=dtypes, Tout=[verdict])
        node.attr["f"].func.name = test.name
        add_result(proto, f"{node.name}:output:0", verdict)
        execution.register(proto)
        return Stretch(proto.signature.name, last.inputs, [*last.outputs, *test.definition.results])

    return body.run(plan.function.cached(("tested", start, fed, test.name), join))


def can_join(test: Function) -> bool:
    """It must not fail or read a variable, for it may run before a stop that comes first in the source."""
    return test.outline.op_types <= _HARMLESS
