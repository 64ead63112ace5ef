"""Turns one thread's calls, lines and returns into tape events."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, Protocol

from tf_dap.record import surroundings
from tf_dap.record.activation import Activation, Level
from tf_dap.record.camera import Camera
from tf_dap.record.catalog import Catalog, Role, Script
from tf_dap.record.converted import Block
from tf_dap.record.tapes import tape_of
from tf_dap.tape.events import Call, Event, Kind, Statement, Tape
from tf_dap.tape.snapshots import Ref, Snapshot, has_tensors
from tf_dap.tf_internals import graphs, replicas


class Onlooker(Protocol):
    """Stands in for the debugger, which is muted while the recorder listens."""

    def line(self, activation: Activation, statement: Statement, python_only: bool) -> None: ...
    def returned(self, activation: Activation) -> None: ...
    def raised(self, activation: Activation, error: BaseException, leaves_user_code: bool) -> None: ...
    def called_breakpoint(self, activation: Activation, python_only: bool) -> None: ...
    def warn(self, message: str) -> None: ...
    def failed(self, error: Exception) -> None: ...


class Recorder:
    """Listens for as long as one thread is inside its outermost graph or converted function."""

    def __init__(self, catalog: Catalog, onlooker: Onlooker, below: Activation | None = None) -> None:
        """`below` is the function that waits for this thread, if it traces one replica."""
        self._catalog = catalog
        self._onlooker = onlooker
        self._camera = Camera(tape_of)
        self._tapes: set[Tape] = set()
        self._functions_of = functools.cache(surroundings.functions_of)
        self._broken = False
        self.top = below

    def finish(self) -> None:
        self.top = None
        self._functions_of.cache_clear()
        self._camera.finish()

    def on_call(self, frame: FrameType) -> bool:
        return bool(self._guarded(self._call, frame))

    def on_line(self, frame: FrameType) -> None:
        if activation := self._owner(frame):
            for statement, python_only in self._guarded(self._line, activation, frame) or ():
                self._onlooker.line(activation, statement, python_only)

    def on_exception(self, frame: FrameType, error: BaseException) -> None:
        if (activation := self._owner(frame)) and activation.last_error is not error:
            activation.last_error = error
            self._onlooker.raised(activation, error, leaves_user_code=False)

    def on_return(self, frame: FrameType, raised: bool) -> None:
        if not (activation := self._owner(frame)):
            return
        if block := activation.levels[-1].block:
            if block.is_loop_body and not raised:
                for statement, python_only in self._guarded(self._loop_again, activation, block) or ():
                    self._onlooker.line(activation, statement, python_only)
            self._guarded(activation.leave_block)
            return
        if raised and activation.last_error and not activation.call.direct:
            self._onlooker.raised(activation, activation.last_error, leaves_user_code=True)
        self._guarded(self._return, activation)
        self.top = activation.caller
        self._onlooker.returned(activation)

    def on_breakpoint_call(self) -> bool:
        """False if the call came from no code that is being followed."""
        if not (activation := self.top):
            return False
        if not (activation.is_python_only or activation.obstacle):
            self._guarded(self._write, Kind.BREAK, activation, graphs.graph_being_built())
        self._onlooker.called_breakpoint(activation, activation.is_python_only)
        return True

    def write_aside(self, kind: Kind, call: Call, statement: Statement, values: Mapping[str, object]) -> None:
        """For a line that Python ran earlier, and whose ops have only now been made."""
        graph = graphs.graph_being_built()
        if graph is None or not graph.building_function or (tape := tape_of(graph)).abandoned:
            return
        call.routine.traced.add(statement)
        call.replica = replicas.current()
        caller = self.top.latest.get(tape) if self.top else None
        names = self._camera.take(values, frozenset())
        tape.events.append(Event(kind, call, statement, graphs.op_count(graph), caller, names, {}))

    def _guarded(self, step: Callable[..., Any], *args: Any) -> Any:
        """An exception that left a trace function would surface in the user's code."""
        if self._broken:
            return None
        try:
            return step(*args)
        except Exception as error:
            self._broken, self.top = True, None
            for tape in self._tapes:
                tape.abandon()
            self._onlooker.failed(error)
            return None

    def _owner(self, frame: FrameType) -> Activation | None:
        return self.top if self.top and self.top.levels[-1].frame is frame else None

    def _call(self, frame: FrameType) -> bool:
        role = self._catalog.role(frame)
        if role is None:
            return False
        graph = graphs.graph_being_built()
        if isinstance(role.part, Script):
            self.top = self._activate(frame, role, role.part, graph)
        elif self.top and self.top.converted is role.converted:
            self.top.enter_block(frame, role.part, graph)
        else:
            return False
        return True

    def _activate(self, frame: FrameType, role: Role, script: Script, graph: Any) -> Activation:
        caller = self.top
        outer = caller.levels[-1].frame if caller else None
        between = surroundings.frames_between(frame.f_back, outer)
        direct = outer is not None and all(surroundings.is_plumbing(inner, outer) for inner in between)
        call = Call(script.routine, frame.f_globals, direct, replica=replicas.current())
        activation = Activation(call, script, role.converted, Level(frame, graph))
        activation.obstacle = (caller and caller.obstacle) or surroundings.obstacle(frame, outer)
        if caller and outer:
            activation.caller, activation.python_only_in = caller, caller.python_only_in
            activation.call_site = outer.f_code, outer.f_lasti
            if not direct and caller.last_callee and caller.last_callee[0] == activation.call_site:
                caller.last_callee[1].resumes_caller = False
        if graph is not None and self._starts_python_only(activation):
            activation.python_only_in = graph
        if not self._is_python_only(activation, graph):
            call.layer = surroundings.layer_name(frame, outer) or (caller.call.layer if caller else None)
            rebound = self._catalog.is_users(frame.f_code) and script.rebound_free_variables
            if rebound and not self._was_defined_in_this_trace(activation):
                call.cells = surroundings.closure_cells(frame, self._functions_of(frame.f_code), rebound)
        return activation

    def _starts_python_only(self, activation: Activation) -> bool:
        name = activation.call.routine.code.co_name
        if name == "build":
            return surroundings.is_layer(activation.values().get("self"))
        if name == "__init__":  # one that is handed tensors computes with them, like any function
            arguments = self._camera.take(activation.values(), frozenset())
            return not any(map(has_tensors, arguments.values()))
        return name == "<module>"

    @staticmethod
    def _was_defined_in_this_trace(activation: Activation) -> bool:
        code, caller = activation.call.routine.code, activation.caller
        while caller and code not in caller.call.routine.code.co_consts:
            caller = caller.caller
        return caller is not None

    @staticmethod
    def _is_python_only(activation: Activation, graph: Any) -> bool:
        return graph is None or graph is activation.python_only_in or not graph.building_function

    def _line(self, activation: Activation, frame: FrameType) -> list[tuple[Statement, bool]]:
        graph = graphs.graph_being_built()
        script, kind, line = activation.script, Kind.LINE, frame.f_lineno
        if script.lambda_body:
            if activation.started:
                return []
            statement = script.lambda_body
        elif activation.converted:
            if line == activation.levels[-1].line:
                return []  # another pass of a comprehension, which Python 3.12 inlines
            activation.begin_generated_line(line)
            if line not in activation.converted.marks:
                return []
            kind, statement = activation.converted.marks[line]
            if statement == activation.statement and script.source.holds(statement.line, ast.FunctionDef):
                return []  # Python is back from the decorator that AutoGraph adds
        elif self._is_python_only(activation, graph):
            statement = Statement.at(line)
        else:
            statement = script.source.statement(line)
            if activation.started and statement == activation.statement and not script.source.is_one_line_loop(line):
                return []
        return self._reach(kind, activation, statement, graph)

    def _loop_again(self, activation: Activation, block: Block) -> list[tuple[Statement, bool]]:
        """Eager code is back on the loop's header after each pass; generated code has no line for that."""
        held = {name: value for level in activation.levels for name, value in level.frame.f_locals.items()}
        flags = self._camera.take({name: held.get(name) for name in block.exit_flags}, frozenset()).values()
        if any(bool(flag) for flag in flags if isinstance(flag, bool | graphs.EagerTensor)):
            return []
        unless = tuple(flag for flag in flags if type(flag) is Ref)
        return self._reach(Kind.LINE, activation, block.header, graphs.graph_being_built(), unless)

    def _reach(
        self,
        kind: Kind,
        activation: Activation,
        statement: Statement,
        graph: Any,
        unless: tuple[Ref, ...] = (),
    ) -> list[tuple[Statement, bool]]:
        activation.is_first = not activation.started
        activation.statement, activation.started, activation.last_callee = statement, True, None
        routine = activation.call.routine
        python_only = activation.is_python_only = self._is_python_only(activation, graph)
        if python_only:
            routine.ran_as_python.update(statement.binds)
        elif activation.obstacle:
            routine.obstacles[statement] = activation.obstacle
        else:
            routine.traced.add(statement)
            self._write(kind, activation, graph, unless)
        return [(statement, python_only)] if kind is Kind.LINE else []

    def _return(self, activation: Activation) -> None:
        graph = activation.levels[0].graph
        if graph is not None and tape_of(graph) in activation.latest:
            event = self._write(Kind.RETURN, activation, graph)
            if event and activation.caller:
                activation.caller.last_callee = activation.call_site, event

    def _write(self, kind: Kind, activation: Activation, graph: Any, unless: tuple[Ref, ...] = ()) -> Event | None:
        tape = tape_of(graph)
        if notice := tape.abandon_if_full():
            self._onlooker.warn(notice)
        if tape.abandoned:
            activation.call.routine.obstacles[activation.statement] = tape.abandoned
            return None
        self._tapes.add(tape)
        names: Mapping[str, Snapshot] = {}
        used_globals: Mapping[str, Snapshot] = {}
        if kind is not Kind.RETURN:
            mentioned, module = activation.script.mentioned, activation.call.globals
            names = self._camera.take(activation.values(), mentioned)
            used_globals = self._camera.take({n: module[n] for n in mentioned if n in module}, mentioned)
        caller = activation.caller.latest.get(tape) if activation.caller else None
        event = Event(
            kind,
            activation.call,
            activation.statement,
            graphs.op_count(graph),
            caller,
            names,
            used_globals,
            unless,
            is_first=activation.is_first and kind is Kind.LINE,
        )
        tape.events.append(event)
        activation.latest[tape] = event
        return event
