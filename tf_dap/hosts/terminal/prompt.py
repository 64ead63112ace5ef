"""pdb, taught to stand in a shadow frame."""

from __future__ import annotations

import ast
import contextlib
import linecache
import pdb
import re
import sys
import threading
from types import FrameType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from tf_dap.frames import console
from tf_dap.frames.graph_frame import GraphFrame
from tf_dap.frames.shadow import ShadowFrame

if TYPE_CHECKING:
    from tf_dap.hosts.terminal.host import TerminalHost


class Prompt(pdb.Pdb):
    currentbp: int
    steps_by_op = False
    _host: TerminalHost
    _one_at_a_time: threading.RLock

    @classmethod
    def made_of(cls, debugger: pdb.Pdb, host: TerminalHost) -> Prompt:
        """The same object, since a pdb that is running is already some frames' trace function."""
        adopted: Any = debugger
        adopted._host, adopted._one_at_a_time = host, threading.RLock()
        adopted.__class__ = cls if type(debugger) is pdb.Pdb else type("Pdb", (cls, type(debugger)), {})
        return adopted  # type: ignore[no-any-return]

    def canonic(self, filename: str) -> str:
        return self._host.canonical(filename)

    def checkline(self, filename: str, lineno: int, *rest: Any) -> Any:
        """`break name` would wait on the `def` line, which no graph passes."""
        is_by_name = not re.search(r"[\s:]\d+\s*$", self.lastcmd.partition(",")[0])
        return super().checkline(filename, _first_statement(filename, lineno) if is_by_name else lineno, *rest)

    def set_break(
        self, filename: str, lineno: int, temporary: Any = False, cond: Any = None, funcname: Any = None
    ) -> Any:
        return super().set_break(filename, lineno, temporary, cond)

    def stop_here(self, frame: FrameType) -> bool:
        return self._host.is_users(frame.f_code.co_filename) and super().stop_here(frame)

    def get_stack(self, f: Any, t: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack = [entry for entry in super().get_stack(f, t)[0] if self._host.is_shown(entry[0].f_code.co_filename)]
        return stack, len(stack) - 1

    def interaction(self, frame: Any, traceback: Any) -> None:
        if isinstance(frame, FrameType) and self._host.services:
            self._host.services.on_python_hit(self.canonic(frame.f_code.co_filename), frame.f_lineno)
        with self._one_at_a_time:
            self.steps_by_op = False
            self._host.evaluate(super().interaction, frame, traceback)
        if self.quitting:
            self._host.end_program(1)
        if self._host.services:
            self._host.services.on_breakpoints_changed()

    def break_here(self, frame: FrameType) -> bool:
        with self._host.evaluating():
            return super().break_here(frame)

    def set_return(self, frame: Any) -> None:
        if isinstance(frame, ShadowFrame):
            caller = frame.f_back
            while caller and not self._host.is_users(caller.f_code.co_filename):
                caller = caller.f_back
            self._set_stopinfo(caller, frame)  # type: ignore[attr-defined]
        else:
            super().set_return(frame)

    def default(self, line: str) -> None:
        frame: Any = self.curframe
        if not isinstance(frame, GraphFrame):
            super().default(line)
            return
        try:
            with console.prepared(frame, line.removeprefix("!"), self.message) as (source, names):
                with contextlib.ExitStack() as restore:
                    restore.callback(setattr, sys, "displayhook", sys.displayhook)
                    sys.displayhook = self.displayhook
                    scope = {**frame.event.call.globals, "globals": lambda: frame.event.call.globals, **names}
                    before = dict(scope)
                    exec(compile(source + "\n", "<stdin>", "single"), scope)
                names.update({name: value for name, value in scope.items() if before.get(name) is not value})
        except Exception as error:
            self.error(f"{type(error).__name__}: {error}")

    def do_stepi(self, arg: str) -> bool:
        """stepi

        Run one op of the graph.
        """
        self.set_step()
        self.steps_by_op = True
        return True

    def do_p(self, arg: str) -> None:
        super().do_p(arg)
        frame: Any = self.curframe
        if isinstance(frame, GraphFrame) and (note := frame.note(arg)):
            self.message(f"({note})")

    do_p.__doc__ = pdb.Pdb.do_p.__doc__

    def set_convenience_variable(self, frame: Any, name: str, value: object) -> None:
        """From 3.12, pdb keeps these among the globals, of which a graph frame can give a new copy each time."""
        holder = SimpleNamespace(f_globals=frame.event.call.globals) if isinstance(frame, GraphFrame) else frame
        super().set_convenience_variable(holder, name, value)  # type: ignore[misc]

    def _getsourcelines(self, target: Any) -> Any:
        return super()._getsourcelines(target.f_code if isinstance(target, ShadowFrame) else target)  # type: ignore[misc]


def _first_statement(filename: str, line: int) -> int:
    with contextlib.suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(filename)))):
            if isinstance(node, ast.FunctionDef):
                first = node.body[1 if ast.get_docstring(node) and node.body[1:] else 0]
                if min([node.lineno, *(part.lineno for part in node.decorator_list)]) <= line <= first.lineno:
                    return first.lineno
    return line
