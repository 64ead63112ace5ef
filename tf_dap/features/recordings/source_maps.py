"""The source maps of a recording: lines, the names on them, and what backward passes made."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from tf_dap.features.recordings.archive import JsonValue
from tf_dap.features.recordings.disclosure import Disclosure
from tf_dap.features.recordings.tensors import TensorReader, TensorWriter
from tf_dap.features.recordings.values import ValueReader, ValueWriter
from tf_dap.graph.functions import Trace
from tf_dap.source_map.backward import BackwardPass, Derivative, Key, PassKind, Slices, Tape, Term
from tf_dap.source_map.events import (
    Call,
    Event,
    Gradient,
    KerasPart,
    Kind,
    LayerCall,
    PartRole,
    SourceMap,
    Statement,
    UserFunction,
)
from tf_dap.source_map.snapshots import Ref, Unknown
from tf_dap.tf_internals import backprop, variables
from tf_dap.tracing.source import source_of
from tf_dap.tracing.variable_log import SourceLine

T = TypeVar("T", bound=Hashable)


class _Table(Generic[T]):
    """Numbers things as they are met, and holds the stored form of each."""

    def __init__(self, store: Callable[[T], JsonValue]) -> None:
        self._store = store
        self._numbers: dict[T, int] = {}
        self.rows: list[JsonValue] = []

    def number(self, item: T) -> int:
        if item not in self._numbers:
            row = self._store(item)  # which may add others first
            self._numbers[item] = len(self.rows)
            self.rows.append(row)
        return self._numbers[item]


class SourceMapWriter:
    """Makes the tables of files, functions, events and source maps."""

    def __init__(self, tensors: TensorWriter, disclosure: Disclosure, budget: int, has_all_variables: bool) -> None:
        self._tensors = tensors
        self._disclosure = disclosure
        # A row stays this empty if a tensor is of a graph that the recording lacks.
        self._maps_by_serial = _Table[int](lambda _: {"name": ""})
        self._written: set[SourceMap] = set()
        self._awaiting_passes: list[tuple[JsonValue, SourceMap]] = []
        self.values = ValueWriter(tensors, disclosure, self._maps_by_serial.number, budget, has_all_variables)
        self.files = _Table[str](self._file)
        self._texts: dict[str, str] = {}
        self._functions = _Table[UserFunction](self._function)
        self._calls = _Table[Call](self._call)
        self._call_details: list[JsonValue] = []  # a row for each of `_calls`
        self.events = _Table[Event](self._event)

    def index(self) -> JsonValue:
        """Finish the tables. Backward passes come last, when it is known which variables and constants are stored."""
        index = self.values.index()
        for row, source_map in self._awaiting_passes:
            row["backwardPasses"] = [self._pass(each) for each in source_map.backward_passes]
        tapes = [self._tape(tape) for tape in self.values.tapes]
        return index | {
            "files": self.files.rows,
            "userFunctions": self._functions.rows,
            "userCalls": self._calls.rows,
            "userCallDetails": self._call_details,
            "events": self.events.rows,
            "sourceMaps": self._maps_by_serial.rows,
            "tapes": tapes,
        }

    def trace(self, trace: Trace) -> JsonValue:
        return {
            "sourceMap": self._source_map(trace.source_map),
            "arguments": list(trace.arguments),
            "nodes": list(trace.nodes),
            "captures": [[self.values.value(ref), name] for ref, name in trace.captures.items()],
            "constants": sorted(trace.constants),
            "shapes": dict(trace.shapes),
        }

    def _source_map(self, source_map: SourceMap) -> int:
        number = self._maps_by_serial.number(source_map.serial)
        if source_map not in self._written:
            self._written.add(source_map)
            row = {
                "name": source_map.name,
                "events": [self.events.number(event) for event in source_map.events],
                "gradients": [self._gradient(gradient) for gradient in source_map.gradients],
                "layerCalls": [self._layer_call(call) for call in source_map.layer_calls],
            }
            self._maps_by_serial.rows[number] = row
            self._awaiting_passes.append((row, source_map))
        return number

    def _gradient(self, gradient: Gradient) -> JsonValue:
        forward_map = self._source_map(gradient.source_map)
        return [_span(gradient.op_numbers), forward_map, gradient.op_number, gradient.name, gradient.op]

    def _layer_call(self, call: LayerCall) -> JsonValue:
        return [call.name, _span(call.op_numbers), self.values.value(call.output)]

    def _tape(self, tape: Tape) -> JsonValue:
        return {
            "watched": self._keys(list(tape.watched)),
            "spans": [[self._maps_by_serial.number(serial), _span(span)] for serial, span in tape.spans],
        }

    def _file(self, path: str) -> JsonValue:
        text = self._texts.get(path) or source_of(path).text
        return {"path": path, "text": self._disclosure.environment.scrubbed_source(text)}

    def _function(self, function: UserFunction) -> JsonValue:
        self._texts.setdefault(function.code.co_filename, function.text)
        return [self.files.number(function.code.co_filename), function.code.co_firstlineno, function.code.co_name]

    def _call(self, call: Call) -> JsonValue:
        part = [call.part.role.name.lower(), call.part.name] if call.part else None
        self._call_details.append([call.depth, call.is_model_line, part])
        return [self._functions.number(call.function), call.direct, call.layer]

    def _event(self, event: Event) -> JsonValue:
        self._disclosure.add_events([event])
        if event.moment:
            self.values.add_object_log(event.moment.log)
        return {
            "kind": event.kind.name.lower(),
            "call": self._calls.number(event.call),
            "line": event.statement.line,
            "binds": sorted(event.statement.binds),
            "opsBefore": event.ops_before,
            "caller": self.events.number(event.caller) if event.caller else None,
            "locals": self.values.named(event.locals),
            "globals": self.values.named(event.globals),
            "unless": list(map(self.values.value, event.unless)),
            "resumesCaller": event.resumes_caller,
            "isFirst": event.is_first,
        }

    def _pass(self, found: BackwardPass) -> JsonValue:
        value = self.values.value
        return {
            "origin": found.origin.name.lower(),
            "forward": self._maps_by_serial.number(found.forward),
            "targets": list(map(value, found.targets)),
            "positions": _span(found.op_numbers),
            "tape": value(found.tape),
            "hasOutputGradients": found.has_output_gradients,
            "wantsZeros": found.wants_zeros,
            "lossScale": value(found.loss_scale),
            "unscaledLoss": value(found.unscaled_loss),
            "sources": self._keys(found.sources),
            "gradients": self._gradients_by_key(found),
            "derivatives": {name: self._derivative(each) for name, each in found.derivatives.items()},
        }

    def _gradients_by_key(self, found: BackwardPass) -> JsonValue:
        rows = []
        for key, terms in found.gradients.items():
            for stored_key in self._keys([key]):
                rows.append([stored_key, self._terms(terms)])
        return rows

    def _derivative(self, derivative: Derivative) -> JsonValue:
        upstream = self._terms(derivative.upstream)
        results = self._terms(derivative.results)
        return [_span(derivative.op_numbers), _span(derivative.events), upstream, results]

    def _terms(self, terms: Sequence[Term | None]) -> JsonValue:
        return [self._term(term) for term in terms]

    def _term(self, term: Term | None) -> JsonValue:
        if isinstance(term, Slices):
            return {"slices": [self.values.value(part) for part in term]}
        return self.values.value(term)

    def _keys(self, keys: Sequence[Key]) -> JsonValue:
        """The stored form of what gradients are taken for. Variables and constants that are not stored are left out."""
        stored = []
        for key in keys:
            if isinstance(key, Ref):
                stored.append(self.values.value(key))
                continue
            variable = self._tensors.number_of_variable(key)
            constant = self._tensors.number_of(key)
            if variable is not None:
                stored.append({"variable": variable})
            elif constant is not None:
                stored.append({"constant": constant})
        return stored


class SourceMapReader:
    """Makes source maps from the tables of `SourceMapWriter`, with fresh serial numbers and this machine's paths."""

    def __init__(self, index: JsonValue, tensors: TensorReader, locate: Callable[[str, str], str]) -> None:
        """`locate` gives this machine's path for a recorded path and text."""
        self._tensors = tensors
        self._maps = [SourceMap(str(each["name"])) for each in index["sourceMaps"]]
        tapes = [Tape() for _ in index["tapes"]]
        self.values = ValueReader(index, tensors, [each.serial for each in self._maps], tapes)
        for tape, stored in zip(tapes, index["tapes"], strict=True):
            tape.watched = set(map(self._key, stored["watched"]))
            tape.spans = [(self._maps[number].serial, range(*span)) for number, span in stored["spans"]]
        self.paths = [locate(each["path"], each["text"]) for each in index["files"]]
        self._calls = self._user_calls(index)
        self.events: list[Event] = []
        for stored in index["events"]:
            self.events.append(self._event(stored))
        for source_map, stored in zip(self._maps, index["sourceMaps"], strict=True):
            self._fill(source_map, stored)

    def trace(self, stored: JsonValue) -> Trace:
        return Trace(
            self._maps[stored["sourceMap"]],
            list(map(str, stored["arguments"])),
            [(int(op_number), str(name)) for op_number, name in stored["nodes"]],
            {self.values.value(ref): str(name) for ref, name in stored["captures"]},
            frozenset(stored["constants"]),
            {name: tuple(shape) for name, shape in stored["shapes"].items()},
        )

    def _user_calls(self, index: JsonValue) -> list[Call]:
        functions = []
        for file, line, name in index["userFunctions"]:
            start = SourceLine(self.paths[file], line, name)
            functions.append(user_function(start, index["files"][file]["text"]))
        module: dict[str, object] = {"__name__": "__recording__"}
        calls = [Call(functions[number], module, bool(direct), layer) for number, direct, layer in index["userCalls"]]
        for call, (depth, is_model_line, part) in zip(calls, index.get("userCallDetails", ()), strict=False):
            call.depth = int(depth)
            call.is_model_line = bool(is_model_line)
            if part:
                role, name = part
                call.part = KerasPart(PartRole[role.upper()], str(name))
        return calls

    def _fill(self, source_map: SourceMap, stored: JsonValue) -> None:
        source_map.events = [self.events[number] for number in stored.get("events", ())]
        for span, number, op_number, name, op in stored.get("gradients", ()):
            source_map.gradients.append(Gradient(range(*span), self._maps[number], op_number, name, op))
        for name, span, output in stored.get("layerCalls", ()):
            source_map.layer_calls.append(LayerCall(name, range(*span), self.values.value(output)))
        source_map.backward_passes = list(map(self._pass, stored.get("backwardPasses", ())))

    def _event(self, stored: JsonValue) -> Event:
        return Event(
            Kind[stored["kind"].upper()],
            self._calls[stored["call"]],
            Statement(int(stored["line"]), frozenset(stored["binds"])),
            int(stored["opsBefore"]),
            None if stored["caller"] is None else self.events[stored["caller"]],
            self.values.named(stored["locals"]),
            self.values.named(stored["globals"]),
            tuple(map(self.values.value, stored["unless"])),
            stored["resumesCaller"],
            stored["isFirst"],
        )

    def _pass(self, stored: JsonValue) -> BackwardPass:
        value = self.values.value
        derivatives = {
            name: Derivative(range(*op_numbers), range(*events), self._terms(upstream), self._terms(results))
            for name, (op_numbers, events, upstream, results) in stored["derivatives"].items()
        }
        return BackwardPass(
            PassKind[stored["origin"].upper()],
            self._maps[stored["forward"]].serial,
            list(map(value, stored["targets"])),
            range(*stored["positions"]),
            value(stored["tape"]),
            stored["hasOutputGradients"],
            stored["wantsZeros"],
            value(stored["lossScale"]),
            value(stored["unscaledLoss"]),
            list(map(self._key, stored["sources"])),
            {self._key(key): self._terms(terms) for key, terms in stored["gradients"]},
            derivatives,
        )

    def _terms(self, stored: JsonValue) -> list[Term]:
        terms: list[Term] = []
        for term in stored:
            if isinstance(term, dict):
                terms.append(Slices(*map(self.values.value, term["slices"])))
            else:
                terms.append(self.values.value(term))
        return terms

    def _key(self, stored: JsonValue) -> Key:
        match stored:
            case {"variable": number}:
                variable = self._tensors.variables[number]
                return variable if isinstance(variable, Unknown) else variables.description_of(variable)
            case {"constant": number}:
                return backprop.id_of(self._tensors.tensors[number])
        return self.values.value(stored)  # type: ignore[no-any-return]


def user_function(start: SourceLine, text: str = "") -> UserFunction:
    """A user's function that has a name and a place, but no code."""
    return UserFunction(start.code.replace(co_firstlineno=start.line), start.path, text=text)


def _span(span: range) -> JsonValue:
    return [span.start, span.stop]
