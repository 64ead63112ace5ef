"""A Sequential model of built-in layers, as a new user meets it."""

import re

import pytest

from .launch_json import write_launch_json

pytestmark = pytest.mark.vscode

SMALL_SCREEN = {"width": 1280, "height": 800}
CONVOLUTIONS = """\
import keras
import numpy as np
from keras import layers

model = keras.Sequential([
    keras.Input((24, 24, 8)),
    layers.Conv2D(32, 9),
    layers.ReLU(),
    layers.GlobalAveragePooling2D(),
    layers.Dense(1),
])
model.compile("adam", "mse")
x = np.random.rand(320, 24, 24, 8)
model.fit(x, x.mean((1, 2, 3)), batch_size=8, verbose=0)
"""


def test_a_layer_of_a_list_stops_and_steps_to_the_loss(open_workbench, workspace, bare_python):
    (workspace / "train.py").write_text(CONVOLUTIONS)
    write_launch_json(workspace, python=str(bare_python))
    workbench = open_workbench("train.py")
    workbench.page.set_viewport_size(SMALL_SCREEN)
    workbench.set_breakpoint("GlobalAverage")
    workbench.set_condition("GlobalAverage", "outputs.shape[0] == 8")
    workbench.start_debugging()
    workbench.wait_for_stop("GlobalAverage")
    workbench.until(lambda: "outputs = float32[8,32]" in workbench.line_as_shown("GlobalAverage"), "the inline value")
    workbench.until(lambda: "→ float32[8,16,16,32]" in workbench.line_as_shown("Conv2D"), "the shape")
    workbench.photograph("layer")
    for line in ("layers.Dense", "model.compile"):
        workbench.step_over()
        workbench.wait_for_stop(line)
    workbench.until(lambda: any(row.startswith("y_pred") for row in workbench.variables()), "the loss's names")
    workbench.photograph("loss")


def test_the_slowest_layer_is_marked(open_workbench, workspace, bare_python):
    (workspace / "train.py").write_text(CONVOLUTIONS)
    write_launch_json(workspace, python=str(bare_python), profile=True)
    workbench = open_workbench("train.py")
    workbench.page.set_viewport_size(SMALL_SCREEN)
    workbench.start_debugging()
    workbench.until(lambda: re.search(r"\d+% slowest · [\d.]+ ms", workbench.line_as_shown("Conv2D")), "its time")
    workbench.wait_for_end()
    workbench.photograph("layer-profile")
