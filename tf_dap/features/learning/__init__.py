"""LossInputs "why doesn't it learn?": gradients at a stop, why one is missing, and findings from sampled steps."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tf_dap.app import App, DapRequest
from tf_dap.source_map.filters import Filter
from tf_dap.util.json_types import Json

if TYPE_CHECKING:
    from tf_dap.hosts.dap_client import DapClient
    from tf_dap.hosts.host import Host
    from tf_dap.runtime_api import RuntimeApi

NOT_LEARNING = Filter(
    name="not_learning",
    dap_id="tf_not_learning",
    label="TensorFlow: not learning",
    description="Stop once at each line that keeps a model from learning, such as one that cuts a gradient.",
    launch_option="stopOnNotLearning",
    help="stop at a line that keeps a model from learning",
)
MODEL_SAMPLE = "modelSample"
"""The DAP event that carries a sampled training step to the Model view. A client subscribes with `modelWatch`."""


def register(app: App) -> None:
    app.add_filter(NOT_LEARNING)
    app.add_request(DapRequest("modelWatch", disarm={"enabled": False}))
    app.on_dap_client(_answer_model_watch)
    app.on_tensorflow(_plug_in)


def _answer_model_watch(host: Host, client: DapClient) -> None:
    def watch_model(arguments: Json) -> Json:
        events = host.watches.events - {MODEL_SAMPLE}
        if arguments.get("enabled") is not False:
            events |= {MODEL_SAMPLE}
        host.watch(host.watches._replace(events=events))
        return {}

    client.answer("modelWatch", watch_model)


def _plug_in(runtime: RuntimeApi) -> None:
    from tf_dap.features.learning import wiring

    wiring.plug_in(runtime)
