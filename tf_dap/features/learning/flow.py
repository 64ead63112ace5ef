"""Which tensors lead to a loss, and along which of those paths a gradient can come back."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import tensorflow as tf

from tf_dap.engine.api import FunctionRun, Place, Plan
from tf_dap.features.learning import passes
from tf_dap.features.learning.passes import Pass
from tf_dap.features.learning.places import Symbolic
from tf_dap.graph import ops
from tf_dap.graph.definition import Node, Slot
from tf_dap.tf_internals import backprop

STOP_GRADIENTS = frozenset({"StopGradient", "PreventGradient"})
SAME_NUMBERS = frozenset({"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "Transpose"})
_ROUNDING = frozenset({"Round", "Rint", "Floor", "Ceil", "FloorDiv", "TruncateDiv", "Sign"})
_NUMPY_FUNCTIONS = frozenset({"PyFunc", "PyFuncStateless"})
_COMBINING_LOSSES = frozenset({"AddV2", "Add", "AddN", "Sub", "Pack", "ConcatV2"})


class Tensor(NamedTuple):
    """A tensor of a `Flow`: a slot in one of the flow's symbolic runs."""

    run: FunctionRun
    slot: Slot

    @property
    def producer(self) -> Node | None:
        """The op that gives this tensor. None for an argument."""
        return self.run.plan.definition.producers[self.slot]

    def before_identities(self) -> Tensor:
        """The tensor that this one copies, through any number of Identity ops."""
        return Tensor(self.run, self.run.plan.definition.through_identities(self.slot))


class Barrier(NamedTuple):
    """Why no gradient passes an op."""

    what: str  # completes the sentence "the op at model.py:12 ..."
    advice: str


_OUTSIDE_TAPE = Barrier("runs outside the tape", "Move it inside the `with tf.GradientTape()` block.")
_ASSIGNMENT = Barrier("assigns to a variable", "Use the value itself in the loss, not the variable that stores it.")
_PREDICATE = Barrier("only chooses a branch", "Blend the branches with a smooth weight, such as a sigmoid.")


class Edge(NamedTuple):
    """Says that `result` depends on `source`."""

    source: Tensor
    result: Tensor
    op: Place | None  # None where a tensor is only passed into a function or out of one
    barrier: Barrier | None
    number: int  # in the order of execution

    @property
    def op_type(self) -> str | None:
        return self.op.node.op if self.op else None


def carries_gradient(edge: Edge) -> bool:
    return edge.barrier is None


def any_edge(edge: Edge) -> bool:
    return True


def execution_order(edge: Edge) -> int:
    return edge.number


class Flow:
    """The data flow of the forward pass that one backward pass is for, through all calls, branches and loops.

    It is a graph of `Tensor`s and `Edge`s, and holds no values.
    """

    def __init__(self, backward: Pass) -> None:
        plan = backward.owner.plan
        scope = backward.owner.scope
        self.root = Symbolic(plan)
        self.edges_from = collections.defaultdict[Tensor, list[Edge]](list)
        self.edges_to = collections.defaultdict[Tensor, list[Edge]](list)
        self._owner = Place(self.root, 0, scope)
        self._tape = backward.traced.tape
        self._inner_runs: dict[tuple[FunctionRun, Node, str], FunctionRun] = {}  # by caller, op and function name
        self._edge_numbers = itertools.count(1)

        backward_start = backward.start
        self._add_nodes(self.root, [node for node in plan.nodes if plan.index[node] < backward_start])
        loss_slots = map(scope.slot_of, backward.traced.targets)
        self.losses = [Tensor(self.root, slot) for slot in loss_slots if slot is not None]
        self.leading_to_loss = self.before(self.losses, any_edge)
        """The tensors that the loss depends on, whether or not a gradient comes back to them."""

    @classmethod
    def of(cls, backward: Pass) -> Flow:
        """The flow for a backward pass. It is made once, and shared by all calls of the function."""
        plan = backward.owner.plan
        key = ("flow", plan, backward.owner.scope, backward.traced)
        return plan.function.cached(key, lambda: cls(backward))

    @functools.cached_property
    def differentiable(self) -> set[Tensor]:
        """The tensors that a gradient can come back to."""
        return self.before(self.losses, carries_gradient)

    def differentiable_ops(self) -> list[Place]:
        """The ops that a gradient can come back through, in the order of execution."""
        edges: list[Edge] = []
        for tensor in self.differentiable:
            edges += filter(carries_gradient, self.edges_to.get(tensor, ()))
        edges.sort(key=execution_order)
        return list(dict.fromkeys(edge.op for edge in edges if edge.op))

    def symbolic_run_for(self, running: FunctionRun) -> FunctionRun | None:
        """This flow's run that stands for a running function. None if that function is not in the forward pass."""
        if running.plan is self.root.plan:
            return self.root
        if not (running.parent and running.via):
            return None
        outer = self.symbolic_run_for(running.parent)
        if not outer:
            return None
        return self._inner_runs.get((outer, running.via, running.plan.function.name))

    def edges_leaving(self, tensors: Iterable[Tensor]) -> Iterator[Edge]:
        for tensor in tensors:
            yield from self.edges_from.get(tensor, ())

    def after(self, start: Iterable[Tensor], may_follow: Callable[[Edge], bool]) -> set[Tensor]:
        """The `start` tensors, and all that are computed from them over edges that `may_follow` accepts."""

        def results_of(tensor: Tensor) -> set[Tensor]:
            return {edge.result for edge in self.edges_from.get(tensor, ()) if may_follow(edge)}

        return _reachable(start, results_of)

    def before(self, start: Iterable[Tensor], may_follow: Callable[[Edge], bool]) -> set[Tensor]:
        """The `start` tensors, and all that they are computed from over edges that `may_follow` accepts."""

        def sources_of(tensor: Tensor) -> set[Tensor]:
            return {edge.source for edge in self.edges_to.get(tensor, ()) if may_follow(edge)}

        return _reachable(start, sources_of)

    def _add_nodes(self, run: FunctionRun, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.op != "ReduceDataset" and run.plan.enterable(node):
                for body in run.plan.bodies_of(node):
                    self._add_body(run, node, body)
            elif ops.writes_variable(node.op):
                self._add_write(run, node)
            elif node.op not in ops.SHAPE_QUERIES:
                self._add_op(run, node)

    def _add_write(self, run: FunctionRun, node: Node) -> None:
        """A variable depends on what is assigned to it, but no gradient goes back through an assignment."""
        op = _place_of(run, node)
        for variable in run.plan.state.writes.get(node, ()):
            for value in node.inputs[1:]:
                self._link(Tensor(run, value), Tensor(run, variable), op, _ASSIGNMENT)

    def _add_op(self, run: FunctionRun, node: Node) -> None:
        """Each output depends on every input, except that an ordinary IdentityN pairs them off."""
        op = _place_of(run, node)
        is_one_to_one = node.op == "IdentityN" and not backprop.is_custom_gradient(node.proto)
        is_outside_tape = op is not None and bool(node.inputs) and self._is_outside_tape(op)
        for index, output in enumerate(node.outputs):
            barrier = _barrier_of(node, tf.as_dtype(run.plan.definition.dtypes[output]))
            if not barrier and is_outside_tape:
                barrier = _OUTSIDE_TAPE
            sources = [node.inputs[index]] if is_one_to_one else node.inputs
            for source in sources:
                self._link(Tensor(run, source), Tensor(run, output), op, barrier)

    def _add_body(self, outer: FunctionRun, node: Node, body: Plan) -> None:
        """Add one function of a call, branch or loop, and join its arguments and results to the op's."""
        inner = Symbolic(body, outer, node)
        self._inner_runs[outer, node, body.function.name] = inner
        first_argument = ops.first_argument(node.op)
        for argument, given in enumerate(node.inputs[first_argument:]):
            self._link(Tensor(outer, given), Tensor(inner, argument))
        self._add_nodes(inner, body.nodes)

        is_loop = node.op in ops.WHILES
        if is_loop and body is outer.plan.bodies_of(node)[0]:
            return  # the result of a loop's test is no output of the loop
        for index, (result, output) in enumerate(zip(body.definition.results, node.outputs, strict=False)):
            self._link(Tensor(inner, result), Tensor(outer, output))
            if is_loop:  # a result is also an argument of the next iteration
                self._link(Tensor(inner, result), Tensor(inner, index))
            if first_argument:  # an output depends on which branch is taken
                predicate = Tensor(outer, node.inputs[0])
                self._link(predicate, Tensor(outer, output), Place.of_op(outer, node), _PREDICATE)

    def _link(self, source: Tensor, result: Tensor, op: Place | None = None, barrier: Barrier | None = None) -> None:
        edge = Edge(source, result, op, barrier, next(self._edge_numbers))
        self.edges_from[source].append(edge)
        self.edges_to[result].append(edge)

    def _is_outside_tape(self, op: Place) -> bool:
        """Whether the tape was off when an op was made, or when the call, branch or loop around the op was."""
        if not self._tape:
            return False
        serial = self._owner.scope.function.source_map.serial
        for place in op.chain():
            if place.is_in_same_function(self._owner):
                return not self._tape.has_recorded(serial, place.plan.op_numbers[place.node])
        return True


def trained(backward: Pass) -> list[Tensor]:
    """The handles of the variables whose gradients the program asks for, as tensors of the pass's flow."""
    root = Flow.of(backward).root
    arguments = passes.arguments_by_variable(backward.owner)
    return [Tensor(root, arguments[variable]) for variable in backward.sources() if variable in arguments]


def has_weights_after(backward: Pass, op: Place) -> bool:
    """Whether a trained variable joins in between an op and the loss.

    If so, the op is inside the model, as a hidden layer's ReLU is. Otherwise it gives the model's output or is part of
    the loss. Adding a weight penalty or another loss does not count as joining in.
    """
    flow = Flow.of(backward)
    outputs = {Tensor(op.run, slot) for slot in op.node.outputs}
    later = flow.after(outputs, carries_gradient) & flow.differentiable
    earlier = flow.before(outputs, carries_gradient)

    def joins_in(edge: Edge) -> bool:
        if not carries_gradient(edge) or edge.source in later:
            return False
        is_argument = edge.source.producer is None  # such as a weight that is used both before and after the op
        return is_argument or edge.source not in earlier

    def may_be_in_layer(tensor: Tensor) -> bool:
        return tensor.producer is not None and tensor.producer.op not in _COMBINING_LOSSES

    side_inputs = flow.before(filter(may_be_in_layer, later - outputs), joins_in)
    return not side_inputs.isdisjoint(trained(backward))


def _place_of(run: FunctionRun, node: Node) -> Place | None:
    """None for a node that is in no function of the user's graph, such as one that inlining has added."""
    return Place.of_op(run, node) if node in run.plan.scopes else None


def _barrier_of(node: Node, dtype: tf.DType) -> Barrier | None:
    """What keeps a gradient from passing an op's output of this dtype, if anything does."""
    straight_through = "or pass the gradient around it: x + tf.stop_gradient(f(x) - x)."
    if backprop.overrides_gradient(node.proto):
        return None
    if node.op in STOP_GRADIENTS:
        return Barrier("is a stop_gradient", "Remove it, if this is to be trained.")
    if node.op in _NUMPY_FUNCTIONS:
        return Barrier("goes through NumPy", "Write it in TensorFlow's ops, or give it a tf.custom_gradient.")
    if dtype == tf.bool and node.op != "Cast":
        return Barrier(f"is a comparison ({node.op})", "Train on the score itself, or on a sigmoid of it.")
    if node.op in ("ArgMax", "ArgMin"):
        return Barrier(f"is an {node.op.lower()}", "Train on the logits or on a softmax of them.")
    if not (dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)):
        what = f"casts to {dtype.name}" if node.op == "Cast" else f"gives {dtype.name} ({node.op})"
        return Barrier(what, f"Stay in floats, {straight_through}")
    if node.op in _ROUNDING:
        return Barrier(f"rounds ({node.op})", f"Leave it out while training, {straight_through}")
    if not (node.bodies or backprop.has_gradient_function(node.op)):
        return Barrier(f"has no gradient ({node.op})", f"Use another op, {straight_through}")
    return None


def _reachable(start: Iterable[Tensor], neighbours_of: Callable[[Tensor], set[Tensor]]) -> set[Tensor]:
    found = set(start)
    to_visit = list(found)
    while to_visit:
        new = neighbours_of(to_visit.pop()) - found
        found |= new
        to_visit += new
    return found
