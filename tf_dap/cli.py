"""The `tf-dap` command."""

from __future__ import annotations

import argparse
import os
import sys
import tokenize
from collections.abc import Sequence

from tf_dap import __version__


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    if options.command == "run":
        from tf_dap.runtime import start, terminal

        settings = start.Options(options.stop_while_tracing)
        return terminal.run(options.program, options.args, options.breakpoints, settings)
    if options.command == "lsp":
        from tf_dap.lsp import server

        return server.serve()
    from tf_dap.adapter.proxy import Proxy

    return Proxy(sys.stdout.buffer).serve(sys.stdin.buffer)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tf-dap",
        description="A debugger for TensorFlow graphs. With no command, it serves DAP on standard input and output.",
    )
    parser.add_argument("--version", action="version", version=f"tf-dap {__version__}")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("lsp", help="serve the Language Server Protocol on standard input and output")
    run = commands.add_parser("run", help="debug a program in the terminal, with pdb")
    run.add_argument(
        "-b",
        "--break",
        dest="breakpoints",
        metavar="FILE:LINE",
        type=_breakpoint,
        action="append",
        default=[],
        help="stop at this line; may be repeated",
    )
    run.add_argument("--stop-while-tracing", action="store_true", help="also stop while TensorFlow traces the line")
    run.add_argument("program", type=_program)
    run.add_argument("args", nargs=argparse.REMAINDER, help="passed to the program")
    return parser


def _program(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"the program does not exist: {path}")
    return path


def _breakpoint(text: str) -> tuple[str, int]:
    path, _, number = text.rpartition(":")
    if not (path and number.isdecimal()):
        raise argparse.ArgumentTypeError(f"expected FILE:LINE, not {text!r}")
    try:
        with tokenize.open(path) as file:
            lines = file.readlines()
    except (OSError, SyntaxError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    line = int(number)
    if not 1 <= line <= len(lines):
        raise argparse.ArgumentTypeError(f"{path} has no line {line}")
    if lines[line - 1].strip()[:1] in ("", "#"):
        raise argparse.ArgumentTypeError(f"line {line} of {path} holds no code")
    return path, line
