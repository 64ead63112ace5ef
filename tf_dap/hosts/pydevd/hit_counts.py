"""pydevd's hit conditions, such as `@HIT@ % 10 == 0`, asked ahead of time."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field

from tf_dap.hosts.pydevd.objects import Breakpoint

COUNT = "@HIT@"
_NAME = "__count__"
_LOOKAHEAD = 100_000  # passes; a longer run is called due, which is always safe
_ARITHMETIC = (ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Tuple, ast.List, ast.Set)


def count(point: Breakpoint, passes: int = 1) -> int:
    """Add to a breakpoint's hit count, and return the total."""
    with point._hit_condition_lock:
        point._hit_count += passes
        return point._hit_count


@dataclass(frozen=True)
class HitCount:
    """The `HitCounter` of a breakpoint whose hit condition depends on nothing but the count."""

    point: Breakpoint
    stops_at: Callable[[int], object] = field(compare=False)

    @classmethod
    def of(cls, point: Breakpoint) -> HitCount | None:
        """None if the hit condition needs a frame, or is not valid Python."""
        source = (point.hit_condition or "").replace(COUNT, _NAME).strip()
        try:
            if all(map(_is_arithmetic, ast.walk(ast.parse(source, mode="eval")))):
                return cls(point, eval(f"lambda {_NAME}: ({source}\n)", {}))
        except (SyntaxError, ValueError):
            pass  # its first hit reports that
        return None

    def is_due(self, passes: int) -> bool:
        first = self.point._hit_count + 1
        try:
            return passes > _LOOKAHEAD or any(map(self.stops_at, range(first, first + passes)))
        except Exception:  # the hit reports it
            return True

    def skip(self, passes: int) -> None:
        count(self.point, passes)


def _is_arithmetic(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return node.id == _NAME
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int | float)
    return not isinstance(node, ast.expr) or isinstance(node, _ARITHMETIC)
