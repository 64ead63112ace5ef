"""The checks that every kind of program must pass."""

import ast
import math

from support.session import Program


def close(got, want):
    if isinstance(got, dict) and isinstance(want, dict):
        return got.keys() == want.keys() and all(close(got[key], want[key]) for key in want)
    if isinstance(got, list | tuple) and isinstance(want, list | tuple):
        return len(got) == len(want) and all(map(close, got, want))
    if isinstance(got, int | float) and isinstance(want, int | float):
        return math.isclose(got, want, rel_tol=2e-4, abs_tol=2e-5) or (math.isnan(got) and math.isnan(want))
    return got == want


def assert_close(got, want):
    if not close(got, want):
        assert got == want


def function_lines(program: Program):
    """The first line of each statement inside a function, but for those marked `# python only`."""
    functions = [node for node in ast.walk(ast.parse("\n".join(program.lines))) if isinstance(node, ast.FunctionDef)]
    lines = {n.lineno for f in functions for top in f.body for n in ast.walk(top) if isinstance(n, ast.stmt)}
    return sorted(line for line in lines if "# python only" not in program.lines[line - 1])


def visits(session, program, lines, eagerly=False):
    """Run with a false condition on each line that notes the locals there."""
    session.begin(program, eagerly)
    session.arm_lines([{"line": line, "condition": f"visit({line}, locals())"} for line in lines])
    assert session.go() is None
    return session.finish()


def assert_debugs_like_eager_code(session, stock, program, lines=None):
    """The lines and locals are an eager run's, and the results a plain graph run's. Returns the unknown names."""
    lines = lines or function_lines(program)
    seen, plain = visits(session, program, lines), stock.run(program)
    eager = [v for v in visits(stock, program, lines, eagerly=True)["visits"] if "symbolic" not in str(v)]
    assert "tf-dap: Internal" not in session.output()
    assert_close(seen["result"], plain["result"])
    assert eager
    assert [line for line, _ in seen["visits"]] == [line for line, _ in eager]
    unknown = set()
    for (line, names), (_, expected) in zip(seen["visits"], eager, strict=True):
        missing = {name for name, value in names.items() if "unknown" in str(value)}
        unknown |= missing
        known = [{name: value for name, value in side.items() if name not in missing} for side in (names, expected)]
        assert_close([line, known[0]], [line, known[1]])
    return unknown
