"""The Model view and the "not learning" filter."""

import shutil

import pytest

from .conftest import REPOSITORY
from .launch_json import write_launch_json

pytestmark = pytest.mark.vscode


def test_the_model_view_marks_the_findings_and_stays_after_the_end(open_workbench, workspace, bare_python):
    shutil.copy(REPOSITORY / "examples/not_learning.py", workspace)
    write_launch_json(workspace, python=str(bare_python), stopOnNotLearning=True)
    workbench = open_workbench("not_learning.py")
    workbench.start_debugging()
    for line in ("tf.round(self", "labels - guesses", "self.rectify(self"):
        workbench.wait_for_stop(line)
        workbench.resume()
    workbench.wait_for_end()
    workbench.run_command("Problems: Focus on Problems View")
    problems = workbench.page.locator(".markers-panel .marker-message-line")
    problems.filter(has_text="is dead").wait_for()
    assert problems.count() == 3
    workbench.photograph("problems")
    workbench.run_command("TensorFlow: Show Model")
    view = workbench.page.frame_locator("iframe.webview").frame_locator("#active-frame")
    view.locator("h2", has_text="ended").wait_for()
    assert view.locator("h2").inner_text().startswith("regressor")
    names = [text.strip() for text in view.locator("th[scope=row]").all_inner_texts()]
    assert names == ["embed", "hidden", "rectify ⚠", "head"]
    assert "100%" in view.locator("tr.finding").inner_text()
    assert view.locator("li").count() == 3
    view.locator("li", has_text="broadcasts").locator("button").click()
    workbench.page.locator(".statusbar-item", has_text="Ln 26,").wait_for()
    workbench.toggle_panel()
    workbench.toggle_side_bar()
    workbench.photograph("model")


def test_an_open_model_view_samples_a_run_without_stopping_it(open_workbench, workspace, bare_python):
    shutil.copy(REPOSITORY / "examples/not_learning.py", workspace)
    write_launch_json(workspace, python=str(bare_python))
    workbench = open_workbench("not_learning.py")
    workbench.click_line("import keras")
    workbench.page.keyboard.press("Control+End")
    workbench.set_breakpoint("print(f")
    workbench.run_command("TensorFlow: Show Model")
    view = workbench.page.frame_locator("iframe.webview").frame_locator("#active-frame")
    view.locator("p", has_text="Start TensorFlow Debug").wait_for()
    workbench.run_command("View: Focus First Editor Group")
    workbench.start_debugging()
    workbench.wait_for_stop("print(f")
    view.locator("li", has_text="is dead").wait_for()
    assert "ended" not in view.locator("h2").inner_text()
