"""What a step is asked to predict: a built-in loss with its labels and predictions, and some rows of each batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tf_dap.engine.api import Place, Plan
from tf_dap.features.learning import losses, summaries
from tf_dap.features.learning.flow import SAME_NUMBERS
from tf_dap.features.learning.losses import Family
from tf_dap.features.learning.measuring import Query, measure
from tf_dap.features.learning.network import Network, numeric_slot
from tf_dap.features.learning.reducers import Floats
from tf_dap.graph.definition import Slot
from tf_dap.graph.inlining import Scope
from tf_dap.source_map.events import PartRole, SettingCall

_MOST_ROWS = 256  # that are fetched of one batch
_MOST_CELLS = 1 << 16
_MOST_OUTPUTS = 4096  # for one prediction. A language model has too many to compare on the host.


class Task(NamedTuple):
    """One call of a built-in loss."""

    call: SettingCall
    family: Family
    labels: Slot
    predictions: Slot
    weights: Slot | None
    width: int  # of a prediction
    label_width: int
    activation: str  # the type of the op that gives the predictions, such as Softmax
    has_row_for_each_example: bool  # and not for each pixel or time step

    @property
    def loss_name(self) -> str:
        return self.call.names[0]


class LossInputs(NamedTuple):
    """Some rows of a task's tensors in one step."""

    labels: Floats
    predictions: Floats  # as the loss is given them
    weights: Floats | None  # of each row. None if they cannot be told, or if some are negative, as rewards can be.

    def targets(self, task: Task) -> Floats:
        return losses.as_targets(task.family, self.labels, task.width)


class Batch(NamedTuple):
    """Some rows of one step. Each table has the same examples, if the task has a row for each."""

    inputs: Floats | None  # of the model
    features: Floats | None  # see `Network.features`
    answers: list[tuple[Task, LossInputs]]


def setting_calls(plan: Plan, role: PartRole) -> Iterator[tuple[Scope, SettingCall]]:
    for scope in plan.root.with_callees():
        for call in scope.function.source_map.setting_calls:
            if call.role is role:
                yield scope, call


def tasks_of(plan: Plan) -> list[Task]:
    """The built-in losses that a plan computes. One that is only a metric comes after the update, and is left out."""

    def find() -> list[Task]:
        tasks = (_task_of(plan, scope, call) for scope, call in setting_calls(plan, PartRole.LOSS))
        return [task for task in tasks if task]

    return plan.function.cached((plan, Task), find)


def _task_of(plan: Plan, scope: Scope, call: SettingCall) -> Task | None:
    family = losses.FAMILIES.get(call.names[0]) if call.names else None
    labels = numeric_slot(plan, scope, call.tensors.get("y_true"))
    predictions = numeric_slot(plan, scope, call.tensors.get("y_pred"))
    is_only_metric = any(each.op_numbers.stop <= call.op_number for each in scope.function.source_map.backward_passes)
    if family is None or labels is None or predictions is None or is_only_metric:
        return None
    shape = plan.shape_of(predictions)
    label_shape = plan.shape_of(labels)
    if not (shape and label_shape):
        return None
    width = shape[-1] if len(shape) > 1 or family in (Family.CATEGORICAL, Family.SPARSE) else 1
    if not width or width > _MOST_OUTPUTS:
        return None
    is_dense = family is not Family.SPARSE and len(label_shape) == len(shape) and label_shape[-1] in (width, None)
    weights = numeric_slot(plan, scope, call.tensors.get("sample_weight"))
    activation = _last_computing_op(plan, predictions)
    return Task(
        call, family, labels, predictions, weights, width, width if is_dense else 1, activation, len(shape) <= 2
    )


def _last_computing_op(plan: Plan, slot: Slot) -> str:
    producer = plan.definition.producers[slot]
    while producer and producer.op in SAME_NUMBERS:
        producer = plan.definition.producers[producer.inputs[0]]
    return producer.op if producer else ""


def slots_of(network: Network | None, tasks: Sequence[Task]) -> list[Slot]:
    """The tensors that `fetch` reads."""
    slots = [network.model.input, network.features] if network else []
    for task in tasks:
        slots += [task.labels, task.predictions, task.weights]
    return [slot for slot in slots if slot is not None]


def fetch(place: Place, network: Network | None, tasks: Sequence[Task]) -> Batch:
    """Fetch some rows of the step in one dry run. Raises NotAvailable."""
    most_rows = min([_MOST_ROWS, *(_MOST_CELLS // task.width for task in tasks)])

    def query(slot: Slot | None, width: int | None = None) -> Query | None:
        if slot is None or not place.plan.shape_of(slot):  # a scalar has no rows
            return None
        return Query(summaries.Table(width, most_rows), (slot,))

    inputs = query(network.model.input) if network else None
    features = query(network.features) if network else None
    queries = [inputs, features]
    of_tasks = []
    for task in tasks:
        of_task = _TaskQueries(
            query(task.labels, task.label_width), query(task.predictions, task.width), query(task.weights, 1)
        )
        of_tasks.append((task, of_task))
        queries += of_task
    vectors = measure(place, filter(None, queries))
    tables: dict[Query | None, _Table] = {each: _Table.of(vector) for each, vector in vectors.items()}

    answers = []
    for task, of_task in of_tasks:
        if found := _answers(
            task, tables.get(of_task.labels), tables.get(of_task.predictions), tables.get(of_task.weights)
        ):
            answers.append((task, found))
    return Batch(tables[inputs].rows if inputs else None, tables[features].rows if features else None, answers)


class _TaskQueries(NamedTuple):
    labels: Query | None
    predictions: Query | None
    weights: Query | None


class _Table(NamedTuple):
    rows: Floats
    row_count: int  # of the whole tensor

    @classmethod
    def of(cls, vector: Floats) -> _Table:
        """From the result of `summaries.Table`."""
        return cls(vector[2:].reshape(-1, int(vector[1])), int(vector[0]))


def _answers(
    task: Task, labels: _Table | None, predictions: _Table | None, weights: _Table | None
) -> LossInputs | None:
    """None if the labels do not line up with the predictions, or if the NaN filter has something to say first."""
    if not (labels and predictions) or labels.row_count != predictions.row_count:
        return None
    if not (np.isfinite(labels.rows).all() and np.isfinite(predictions.rows).all()):
        return None
    row_weights: Floats | None = None
    if "sample_weight" not in task.call.tensors:
        row_weights = np.ones(len(labels.rows))
    elif weights and weights.row_count == labels.row_count and (weights.rows >= 0).all() and weights.rows.any():
        row_weights = weights.rows[:, 0]
    return LossInputs(labels.rows, predictions.rows, None if task.call.skips_rows else row_weights)
