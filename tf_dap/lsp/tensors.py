"""Judges whether an expression in graph code is a graph tensor. In doubt, it is not."""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Mapping

from tf_dap.lsp.names import Names

_ON_DATA = re.compile(
    r"""tensorflow\.(
        (math|nn|linalg|image|signal|strings|bitwise)\.[a-z]\w* | reduce_\w+ | arg(max|min|sort) | boolean_mask
        | abs | add | add_n | cast | clip_by_\w+ | concat | cos | cumsum | divide | equal | exp | expand_dims | floor
        | gather(_nd)? | greater | identity | less | matmul | maximum | minimum | multiply | norm | one_hot | pad | pow
        | reshape | reverse | round | shape | sigmoid | sign | sin | size | slice | sort | split | sqrt | square
        | squeeze | stack | stop_gradient | subtract | tanh | tensordot | tile | transpose | (ones|zeros)_like | where
        | tensor_scatter_nd_\w+
    )$ | keras\.(
        (activations|losses)\.(?!get|serialize|deserialize)[a-z]\w*
        | ops\.(abs|add|concatenate|exp|log|matmul|max|mean|min|relu|reshape|sigmoid|softmax|sqrt|square|sum|tanh)
    )$""",
    re.VERBOSE,
)
_MAKES_TENSOR = re.compile(
    r"tensorflow\.(constant|einsum|eye|fill|linspace|ones|range|zeros|random\.(normal|uniform|truncated_normal))$"
)
_PYTHON_RESULTS = re.compile(r"builtins\.|numpy\.|tensorflow\.(get_static_value|is_\w+|executing_eagerly)$")


class Likelihood(enum.IntEnum):
    NO = 0
    MAYBE = 1  # it comes from the inputs or from graph tensors, so if it is a tensor at all, it is the graph's
    SURE = 2


def is_op_on_data(name: str) -> bool:
    return bool(_ON_DATA.match(name))


class Tensors:
    """Follows the assignments of one function, in order."""

    def __init__(self, names: Names, known: Mapping[str, Likelihood]) -> None:
        self._names = names
        self.known = dict(known)

    def is_sure(self, node: ast.expr) -> bool:
        return self.judge(node) is Likelihood.SURE

    def judge(self, node: ast.expr) -> Likelihood:
        match node:
            case ast.Name(id=name):
                return self.known.get(name, Likelihood.NO)
            case ast.BinOp(left=ast.Constant(value=str()) | ast.JoinedStr()):
                return Likelihood.NO
            case ast.BinOp(left=left, right=right):
                return max(self.judge(left), self.judge(right))
            case ast.Compare(left=left, ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()], comparators=[right]):
                return max(self.judge(left), self.judge(right))
            case ast.UnaryOp(op=ast.USub() | ast.Invert(), operand=inner) | ast.Subscript(value=inner):
                return self.judge(inner)
            case ast.IfExp(body=first, orelse=second):
                return min(self.judge(first), self.judge(second))
            case ast.Call():
                return self._result(node)
        return Likelihood.NO

    def assign(self, target: ast.expr, value: ast.expr | Likelihood) -> None:
        likelihood = value if isinstance(value, Likelihood) else self.judge(value)
        if isinstance(target, ast.Name):
            self.known[target.id] = likelihood
        elif isinstance(target, ast.Tuple | ast.List):
            parts = [likelihood] * len(target.elts)
            if isinstance(value, ast.Tuple) and len(value.elts) == len(parts):
                parts = list(map(self.judge, value.elts))
            for inner, part in zip(target.elts, parts, strict=True):
                self.assign(inner.value if isinstance(inner, ast.Starred) else inner, part)

    def _result(self, call: ast.Call) -> Likelihood:
        name = self._names.qualified(call.func)
        if _ON_DATA.match(name) or _MAKES_TENSOR.match(name):
            return Likelihood.SURE
        given = max(map(self.judge, [*call.args, *(word.value for word in call.keywords)]), default=Likelihood.NO)
        if given and self._names.gives_tensors(call.func):
            return Likelihood.SURE
        return Likelihood.MAYBE if given is Likelihood.SURE and not _PYTHON_RESULTS.match(name) else Likelihood.NO
