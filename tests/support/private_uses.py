"""Finds in tf-dap's source each private name of TensorFlow, Keras or pydevd that it uses."""

import ast
import pkgutil
import re
import sys
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

TENSORFLOW = re.compile(r"(tensorflow\.(python|core)|(tf_)?keras\.src)\b")
PYDEVD = re.compile(r"_?pydevd?(_|\b)")
_NOT_PRIVATE = re.compile(r"__\w+__|_tf_dap_\w+|_(fields|replace|asdict|make|getframe|current_frames|exit)")


class Use(NamedTuple):
    name: str  # in full if it was reached from an import, and otherwise a dot and the attribute
    file: str
    line: int


def uses_in(root: Path, private_modules: re.Pattern) -> list[Use]:
    """Names reached from these modules, and underscore attributes of any object that is not the package's own."""
    paths = sorted(root.rglob("*.py"))
    readers = {path: _Reader(ast.parse(path.read_text(encoding="utf-8")), private_modules) for path in paths}
    inherited = {name for reader in readers.values() for name in reader.defined}
    return [
        Use(name, path.relative_to(root).as_posix(), node.lineno)
        for path, reader in readers.items()
        # In `tf_internals` an object is TensorFlow's, even if a class there has an attribute of the same name.
        for name, node in reader.uses(
            *((reader.defined, ()) if "tf_internals" in path.parts else (inherited, reader.defined))
        )
    ]


class _Reader:
    """Reads one file. A name is followed through imports and through plain assignments such as `base = a.B`."""

    def __init__(self, tree: ast.Module, private_modules: re.Pattern) -> None:
        self._nodes = list(ast.walk(tree))
        self._private_modules = private_modules
        self._aliases: dict[str, str] = {}
        self._imports: list[tuple[str, ast.AST]] = []
        self.defined: set[str] = set()
        for node in self._nodes:
            self._note_import(node)
            self._note_definition(node)
        for node in self._nodes:
            match node:
                case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target=target, value=value):
                    if (name := self._resolve(value)) and isinstance(target, ast.Name | ast.Attribute):
                        self._aliases.setdefault(ast.unparse(target), name)

    def _note_import(self, node: ast.AST) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if self._private_modules.match(name):
                    self._aliases[alias.asname or alias.name] = name
                    self._imports.append((name, node))

    def _note_definition(self, node: ast.AST) -> None:
        match node:
            case ast.FunctionDef(name=name) | ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()):
                self.defined.add(name)
            case ast.ClassDef(body=body):
                fields = (line for line in body if isinstance(line, ast.Assign | ast.AnnAssign))
                self.defined.update(n.id for line in fields for n in ast.walk(line) if isinstance(n, ast.Name))

    def _resolve(self, node: ast.AST | None) -> str | None:
        match node:
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self._aliases and not self._is_target(node):
                return self._aliases[ast.unparse(node)]
            case ast.Attribute(value=owner, attr=attribute):
                return f"{name}.{attribute}" if (name := self._resolve(owner)) else None
            case (
                ast.Subscript(value=ast.Attribute(attr="modules"), slice=ast.Constant(str(name)))
                | ast.Call(
                    func=ast.Attribute(attr="import_module") | ast.Attribute(ast.Attribute(attr="modules"), "get"),
                    args=[ast.Constant(str(name))],
                )
            ):
                return name if self._private_modules.match(name) else None
        return None

    @staticmethod
    def _is_target(node: ast.Name | ast.Attribute) -> bool:
        return isinstance(node.ctx, ast.Store)

    def uses(self, on_self: Container[str], on_others: Container[str]) -> Iterator[tuple[str, ast.AST]]:
        """The arguments are the underscore attributes that are the package's own."""
        yield from self._imports
        for node in self._nodes:
            for owner, attribute in _attributes(node):
                if name := self._resolve(owner):
                    is_anyones = attribute.startswith("__") or attribute in ("get", "eval")  # of a dict, a builtin
                    yield name if is_anyones else f"{name}.{attribute}", node
                elif attribute.startswith("_") and not _NOT_PRIVATE.fullmatch(attribute):
                    is_on_self = ast.unparse(owner) in ("self", "cls", "super()")
                    if attribute not in (on_self if is_on_self else on_others):
                        yield f".{attribute}", node


def _attributes(node: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """Each owner and attribute that a node names, be it with a dot or with a string."""
    match node:
        case ast.Attribute(value=owner, attr=attribute):
            yield owner, attribute
        case ast.Call(func=ast.Attribute(value=owner, attr="get"), args=[ast.Constant(str(attribute)), *_]):
            if attribute.startswith("_") and attribute.isidentifier() and "modules" not in ast.unparse(owner):
                yield ast.Constant(None), attribute  # from a `__dict__`
        case ast.Call(func=function, args=[owner, ast.Constant(str(attribute)), *_]) if attribute.isidentifier():
            if ast.unparse(function) not in ("print", "os.path.join"):
                yield owner, attribute  # getattr, patches.replace and their like


def listed(required) -> set[str]:
    """The full name of all that a `required` module lists."""
    package = getattr(required, "PACKAGE", "")
    at_start = {f"{package}{module}.{name}" for module, names in required.NAMES.items() for name in names}
    return at_start | {f"{owner}.{name}" for owner, names in required.IN_TESTS.items() for name in names.split()}


def unlisted(uses: list[Use], required) -> list[str]:
    """What to add to a `required` module, one line for each name."""
    names = listed(required)
    known = {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}
    known |= {f".{part}" for name in names for part in name.split(".")}
    known |= {f".{name}" for attributes in required.ON_INSTANCES.values() for name in attributes.split()}
    missing = {use.name: use for use in reversed(uses) if use.name not in known}
    advice = []
    for name, use in sorted(missing.items()):
        owner, _, attribute = name.rpartition(".")
        if not any(other.startswith(f"{name}.") for other in missing):
            where = f'IN_TESTS["{owner}"]' if owner else "ON_INSTANCES, under the kind of object that has it"
            advice.append(f'{use.file}:{use.line}: add "{attribute}" to {where}')
    return advice


def absent(required, instances: dict[str, object]) -> list[str]:
    """The listed names that do not exist. It runs in the debugged program, with an object of each listed kind."""
    found = []
    for name in sorted(listed(required)):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            if hasattr(sys, "monitoring") or "sys_monitoring" not in name:
                found.append(name)
    for kind, attributes in required.ON_INSTANCES.items():
        if kind not in instances:
            found.append(f"a {kind}, which this test must make")
        else:
            found += [f"{kind}.{name}" for name in attributes.split() if not hasattr(instances[kind], name)]
    return found
