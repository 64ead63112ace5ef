"""Drives the VS Code workbench as a user would. Every selector of its page is in this module."""

import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode, urlsplit

from playwright.sync_api import Locator, Page
from playwright.sync_api import TimeoutError as PlaywrightTimeout

T = TypeVar("T")

# Long enough to import TensorFlow under a debugger on a busy machine.
TIMEOUT_S = 180
ATTEMPT_MS = 3000
VISIBLE_TEXT = Path(__file__).with_name("visible_text.js").read_text()
THEMES = {
    "high-contrast": ("Dark High Contrast", "hc-black"),
    "dark": ("Dark Modern", "vs-dark"),
    "light": ("Light Modern", "vs"),
}


@dataclass(frozen=True)
class Hover:
    """What can be seen of a debug hover: its first line, and the rows below it."""

    text: str
    rows: list[str]


class Workbench:
    def __init__(self, page: Page) -> None:
        self.page = page
        page.set_default_timeout(TIMEOUT_S * 1000)

    def until(self, attempt: Callable[[], T | None], what: str) -> T:
        """Repeat `attempt` until it returns something true."""
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            try:
                if result := attempt():
                    return result
            except PlaywrightTimeout:
                pass
            self.page.wait_for_timeout(100)
        raise TimeoutError(f"Gave up waiting for {what}. The page says:\n{self._page_text()}")

    def open_file(self, name: str) -> None:
        self.page.locator(".explorer-folders-view .monaco-list-row", has_text=name).dblclick()
        self.page.locator(".editor-instance .view-line").first.wait_for()
        # F5 and F9 do nothing until the editor's language and the debugger are registered.
        self.page.locator('[id="status.editor.mode"]', has_text="Python").wait_for()
        self.until(lambda: self._has_command("Debug: Start Debugging"), "a debugger")

    def open_notebook(self, name: str) -> None:
        self.page.locator(".explorer-folders-view .monaco-list-row", has_text=name).dblclick()
        self.page.locator(".cell-editor-container .view-line").first.wait_for()

    def click_recording(self, name: str) -> None:
        """Wait for the custom editor first. VS Code registers it late, and until then a click shows a binary file."""
        row = self.page.locator(".explorer-folders-view .monaco-list-row", has_text=name)

        def is_editor_offered() -> bool:
            self._choose(row.locator(".label-name"), "Open With...")
            try:
                self._entry("TensorFlow Recording").wait_for(timeout=ATTEMPT_MS)
            finally:
                self.page.keyboard.press("Escape")
            return True

        self.until(is_editor_offered, "the editor for recordings")
        row.click()

    def reload(self, file: str, with_extension: Path | None = None) -> None:
        """Load the window again, and with it the extension in this folder."""
        if with_extension:
            place = f"vscode-remote://{urlsplit(self.page.url).netloc}{with_extension}"
            self.page.goto(
                f"{self.page.url}&{urlencode({'payload': json.dumps([['extensionDevelopmentPath', place]])})}"
            )
        else:
            with self.page.expect_navigation():
                self.run_command("Developer: Reload Window")
        self.page.locator(".monaco-workbench .statusbar").wait_for()
        self.until(lambda: self._has_command("Debug: Start Debugging"), "a debugger")
        if not self.page.locator(".explorer-folders-view").is_visible():
            self.run_command("View: Show Explorer")
        self.open_file(file)

    def run_command(self, title: str, answer: str | None = None) -> None:
        """A webview that takes the focus late closes the palette, so this tries again."""

        def attempt() -> bool:
            self._search_commands(title)
            self._entry(title).click(timeout=ATTEMPT_MS)
            if answer is not None:
                box = self.page.locator(".quick-input-widget:has(.quick-input-message:visible) .quick-input-box input")
                box.fill(answer, timeout=ATTEMPT_MS)
                box.press("Enter", timeout=ATTEMPT_MS)
                self.page.locator(".tab.active", has_text=answer).wait_for(timeout=ATTEMPT_MS)
            return True

        self.until(attempt, title)

    def pick(self, label: str) -> None:
        """Choose an entry of the open quick pick."""
        self._entry(label).click()

    def set_breakpoint(self, line_text: str) -> None:
        self._line(line_text).click()
        marks = self.page.locator(".glyph-margin-widgets .codicon-debug-breakpoint")
        earlier = marks.count()
        self.page.keyboard.press("F9")
        marks.nth(earlier).wait_for()

    def set_condition(self, line_text: str, condition: str) -> None:
        self.click_line(line_text)
        self.run_command("Debug: Edit Breakpoint")
        self.page.locator(".breakpoint-widget .monaco-editor.focused").wait_for()
        self.page.keyboard.insert_text(condition)
        self.page.keyboard.press("Enter")
        self.page.locator(".glyph-margin-widgets .codicon-debug-breakpoint-conditional").wait_for()

    def start_debugging(self) -> None:
        self.page.keyboard.press("F5")

    def resume(self) -> None:
        self.page.locator(".debug-toolbar .codicon-debug-continue").click()

    def step_over(self) -> None:
        self.page.locator(".debug-toolbar .codicon-debug-step-over").click()

    def restart(self) -> None:
        self.page.locator(".debug-toolbar .codicon-debug-restart").click()

    def stop_debugging(self) -> None:
        """End the session, if there is one, so that its program does not outlive the test."""
        stop = self.page.locator(".debug-toolbar .codicon-debug-stop")
        if stop.is_visible():
            self.page.keyboard.press("Escape")
            stop.click()
            self.wait_for_end()

    def wait_for_end(self) -> None:
        self.page.locator(".debug-toolbar").wait_for(state="hidden")

    def wait_for_stop(self, line_text: str) -> None:
        """Wait until the line with this text is marked as the one about to run."""
        mark = self.page.locator(".view-overlays .debug-top-stack-frame-line").first
        dialog = self.page.locator(".monaco-dialog-box")

        def stopped() -> bool:
            assert not dialog.is_visible(), dialog.inner_text()
            marked = mark.bounding_box(timeout=ATTEMPT_MS)
            line = self._line(line_text).bounding_box(timeout=ATTEMPT_MS)
            return marked is not None and line is not None and abs(marked["y"] - line["y"]) < 2

        self.until(stopped, f"a stop at {line_text!r}")

    def hover(self, name: str, line_text: str, *, other_than: Hover | None = None) -> Hover:
        """Rest the mouse on `name` in the line with this text.

        Two stops at one line look alike, so after `resume` pass the last hover as `other_than`.
        """
        widget = self.page.locator(".debug-hover-widget")
        word = self._line(line_text).get_by_text(re.compile(rf"\b{re.escape(name)}\b")).last

        def attempt() -> Hover | None:
            self.page.mouse.move(0, 0)
            self.page.keyboard.press("Escape")
            widget.wait_for(state="hidden", timeout=ATTEMPT_MS)
            self._point_at(word, name)
            widget.wait_for(timeout=ATTEMPT_MS)
            text = _visible(widget.locator(".title:visible, .value:visible").first)
            if not text or (other_than and text == other_than.text):
                return None
            rows = _visible_rows(widget)
            # Only a value with children has a title, and its rows are drawn after it.
            if not rows and widget.locator(".title").is_visible():
                return None
            return Hover(text, rows)

        return self.until(attempt, f"a hover on {name!r}")

    def toggle_panel(self) -> None:
        """Hide or show the panel that holds the terminal."""
        self.run_command("View: Toggle Panel Visibility")

    def toggle_side_bar(self) -> None:
        self.run_command("View: Toggle Primary Side Bar Visibility")

    def open_scope(self, name: str) -> None:
        self._toggle_scope(name, to_expanded=True)

    def close_scope(self, name: str) -> None:
        """Close the scope that VS Code opens by itself, which it does a moment after it has listed the scopes."""
        self._scope(name, is_expanded=True).wait_for()
        self._toggle_scope(name, to_expanded=False)

    def variables(self) -> list[str]:
        """What can be seen of each row of the Variables pane."""
        return _visible_rows(self.page.locator(".debug-variables"))

    def choose_for_variable(self, name: str, item: str) -> None:
        """From the context menu of a row in the Variables pane."""
        self._choose(self.page.locator(".debug-variables .name", has_text=re.compile(rf"^{name}\b")).first, item)

    def choose_for_watch(self, expression: str, item: str) -> None:
        """Add the expression to the Watch pane, and use its context menu."""
        self.page.locator(".pane-header", has_text="Watch").hover()
        self.page.get_by_role("button", name="Add Expression").click()
        self.page.locator(".debug-watch input").fill(expression)
        self.page.keyboard.press("Enter")
        row = self.page.locator(".debug-watch .monaco-list-row", has_text=f"{expression} =")
        self._choose(row.locator(".name"), item)

    def choose_for_word(self, name: str, line_text: str, item: str) -> None:
        """From the editor's context menu."""
        self._choose(self._line(line_text).get_by_text(re.compile(rf"^\s*{name}\s*$")).first, item)

    def answer(self, title: str, text: str) -> None:
        """Type into the input box with this title."""
        self.page.locator(".quick-input-title", has_text=title).wait_for()
        box = self.page.locator(".quick-input-box input")
        box.fill(text)
        box.press("Enter")

    def save_as(self, path: Path) -> None:
        """Answer a save dialog. It lists its folder first, and then writes its default name over whatever is typed."""
        box = self.page.locator(".quick-input-box input")
        progress = self.page.locator(".quick-input-progress.active")

        def shows(ending: str) -> bool:
            return box.is_visible() and box.input_value().endswith(ending) and not progress.count()

        def has_taken_the_path() -> bool:
            box.fill(str(path), timeout=ATTEMPT_MS)
            return shows(str(path))

        self.until(lambda: shows(path.suffix), "the save dialog's default name")
        self.until(has_taken_the_path, "the save dialog to take the path")
        box.press("Enter")

    def evaluate(self, source: str) -> None:
        self.run_command("Debug Console: Focus on Debug Console View")
        self.page.locator(".repl-input-wrapper .monaco-editor.focused").wait_for()
        self.page.keyboard.insert_text(source)
        self.page.keyboard.press("Enter")

    def line_as_shown(self, line_text: str) -> str:
        """With its inlay hints and inline values."""
        return self._line(line_text).inner_text(timeout=ATTEMPT_MS).replace("\xa0", " ")

    def code_lenses(self) -> list[str]:
        return [text.replace("\xa0", " ") for text in self.page.locator(".codelens-decoration").all_inner_texts()]

    def notifications(self) -> str:
        return " ".join(self.page.locator(".notification-list-item-message").all_inner_texts())

    def warning_count(self) -> int:
        return self.page.locator(".editor-instance .squiggly-warning").count()

    def click_line(self, line_text: str) -> None:
        self._line(line_text).click(position={"x": 4, "y": 4})

    def photograph(self, name: str, wait_for_theme: Callable[[str], object] = str) -> None:
        """In every theme, if TF_DAP_SCREENSHOTS names a folder."""
        for theme, (title, kind) in THEMES.items() if (folder := os.environ.get("TF_DAP_SCREENSHOTS")) else ():
            self.run_command("Preferences: Color Theme")
            self.page.locator(".quick-input-box input[placeholder*=Theme]").fill(title)
            self.pick(title)
            self.page.locator(f".monaco-workbench.{kind}").wait_for()
            wait_for_theme(theme)
            self.page.mouse.move(0, 0)
            self.page.screenshot(path=f"{folder}/{name}-{theme}.png")

    def call_stack(self) -> list[str]:
        """The function names in the Call Stack pane, innermost first."""
        return self.page.locator(".debug-call-stack .stack-frame .label").all_inner_texts()

    def wait_for_terminal(self, text: str) -> None:
        self.page.locator(".terminal-wrapper .xterm-rows", has_text=text).wait_for()

    def dismiss_dialog(self) -> str:
        """Wait for a modal dialog, close it and return its text."""
        dialog = self.page.locator(".monaco-dialog-box")
        text = dialog.inner_text()
        self.page.keyboard.press("Escape")
        dialog.wait_for(state="hidden")
        return text

    def _scope(self, name: str, is_expanded: bool) -> Locator:
        rows = f'.debug-variables .monaco-list-row[aria-expanded="{str(is_expanded).lower()}"]'
        return self.page.locator(f"{rows} .scope", has_text=name)

    def _toggle_scope(self, name: str, to_expanded: bool) -> None:
        """The rows move while another scope is filled in, so a click can miss."""

        def attempt() -> bool:
            if not self._scope(name, to_expanded).count():
                self._scope(name, not to_expanded).click(timeout=ATTEMPT_MS)
            self._scope(name, to_expanded).wait_for(timeout=ATTEMPT_MS)
            return True

        self.until(attempt, f"the scope {name} to open or close")

    def _choose(self, target: Locator, item: str) -> None:
        entry = self.page.get_by_role("menuitem", name=item)

        def attempt() -> bool:
            self.page.keyboard.press("Escape")
            # A word's span also holds the spaces around it.
            width, text = target.evaluate("span => [span.offsetWidth, span.textContent]", timeout=ATTEMPT_MS)
            x = width * (len(text) - len(text.lstrip()) + 0.5) / len(text)
            target.click(button="right", position={"x": x, "y": 8}, timeout=ATTEMPT_MS)
            # A menu ignores a click that comes just after it has opened.
            entry.hover(timeout=ATTEMPT_MS)
            self.page.keyboard.press("Enter")
            return True

        self.until(attempt, f"{item} in a context menu")

    def _search_commands(self, title: str) -> None:
        self.page.keyboard.press("F1")
        self.page.locator(".quick-input-box input").fill(f">{title}", timeout=ATTEMPT_MS)

    def _has_command(self, title: str) -> bool:
        try:
            self._search_commands(title)
            self._entry(title).wait_for(timeout=ATTEMPT_MS)
        finally:
            self.page.keyboard.press("Escape")
        return True

    def _entry(self, label: str) -> Locator:
        whole = re.compile(rf"^\s*{re.escape(label)}$")  # a space follows an icon
        return self.page.locator(".quick-input-list .label-name", has_text=whole).first

    def _line(self, text: str) -> Locator:
        return self.page.locator(":is(.editor-instance, .cell-editor-container) .view-line", has_text=text)

    def _point_at(self, span: Locator, name: str) -> None:
        # One span can hold several words; the editor's font is monospaced.
        text = span.inner_text(timeout=ATTEMPT_MS)
        box = span.bounding_box(timeout=ATTEMPT_MS)
        found = re.search(rf"\b{re.escape(name)}\b", text)
        if box and found:
            character = box["width"] / len(text)
            x = box["x"] + character * sum(found.span()) / 2
            y = box["y"] + box["height"] / 2
            # VS Code ignores a return to the column that it last showed a hover for.
            self.page.mouse.move(x - 2 * character, y)
            self.page.mouse.move(x, y)

    def _page_text(self) -> str:
        return self.page.locator("body").inner_text()


def _visible(element: Locator) -> str:
    return str(element.evaluate(VISIBLE_TEXT, timeout=ATTEMPT_MS))


def _visible_rows(tree: Locator) -> list[str]:
    # Lists reuse their elements as they scroll, so the DOM's order is not the screen's.
    rows = tree.locator(".monaco-list-row").evaluate_all(
        f"rows => rows.sort((a, b) => a.dataset.index - b.dataset.index).map(\n{VISIBLE_TEXT})"
    )
    return [row for row in rows if row]
