"""The `tf-dap` command."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import tempfile
import tokenize
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from tf_dap import __version__
from tf_dap.runtime.features import APP
from tf_dap.runtime.options import Choices
from tf_dap.source_map.filters import Filter

_PORT_LIMIT = 1 << 16


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.command == "run":
        return _run(arguments)
    if arguments.command == "check":
        return _check(arguments)
    if arguments.command == "open":
        return _open(arguments.recording)
    if arguments.command == "doctor":
        return _doctor(arguments)
    if arguments.command == "lsp":
        from tf_dap.features.lsp import server

        return server.serve()
    if arguments.command == "init":
        return _init()
    from tf_dap.adapter import stdio

    return stdio.serve(APP)


def _doctor(arguments: argparse.Namespace) -> int:
    from tf_dap import doctor
    from tf_dap.self_test import table

    status = doctor.check(arguments.python)
    if status or not arguments.self_test:
        return status
    return table.run_and_print(arguments.python)


def _init() -> int:
    from tf_dap.hosts.pycharm import run_configuration

    try:
        print(f"Wrote {run_configuration.write(Path.cwd())}")
    except OSError as error:
        _parser().exit(1, f"tf-dap: cannot write {error.filename}: {error.strerror}. Nothing was changed.\n")
    return 0


def _open(path: str) -> int:
    from tf_dap.features.recordings import archive
    from tf_dap.hosts.terminal.host import TerminalHost
    from tf_dap.runtime import open_recording, start

    try:
        archive.check(path)
    except archive.BadRecording as reason:
        _parser().exit(1, f"tf-dap: {reason}\n")
    if not sys.flags.safe_path:  # `python -m` would import a module beside the recording in the place of a library's
        del sys.path[0]
    host = TerminalHost()
    start.under(host, Choices())
    return host.run(lambda: open_recording.show(path))


def _run(arguments: argparse.Namespace) -> int:
    from tf_dap.runtime import program, start

    choices = Choices.among(APP, vars(arguments), ignored=arguments.ignore)
    if problem := _conflict(arguments, choices):
        _parser().error(problem)
    if arguments.listen:
        _listen(arguments, choices)
    started = None if arguments.report else start.under_any_debugger(choices, or_terminal=False)
    if not started:
        return _run_in_terminal(arguments, choices)
    if arguments.breakpoints or arguments.nodes:
        started.host.say("--break and --break-node are ignored under a debugger. Set breakpoints there.")
    program.run(arguments.program, arguments.args)
    return 0


def _check(arguments: argparse.Namespace) -> int:
    """Exit with 3 if there are findings, and else as the program does."""
    from tf_dap.hosts.terminal import check, report
    from tf_dap.processes import leader
    from tf_dap.runtime import program, start

    switches = {declared.name: True for declared in APP.filters if not declared.value}
    choices = Choices.among(APP, switches, ignored=arguments.ignore)
    descriptor, name = tempfile.mkstemp(prefix="tf-dap-findings-")
    os.close(descriptor)
    output = _own_output(arguments.json)
    host = check.CheckingHost(Path(name))
    start.under(host, choices)
    pid = os.getpid()
    folder = Path.cwd()
    status = program.run_to_its_end(host, arguments.program, arguments.args)
    if os.getpid() != pid:  # a forked child has run on to the end of the program
        return status
    findings = host.take_findings()
    leader.flush_output()
    with output:
        print(check.as_json(findings) if arguments.json else check.as_text(findings, folder), file=output)
    return report.EXIT_STATUS if findings else status


def _own_output(is_exclusive: bool) -> TextIO:
    """Standard output. If it `is_exclusive`, what the program prints goes to standard error from now on."""
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w", errors="backslashreplace")
    if is_exclusive:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return output


def _listen(arguments: argparse.Namespace, choices: Choices) -> None:
    from tf_dap import api

    try:
        api.listen(arguments.listen, arguments.wait_for_client, arguments.allow_remote, choices)
    except (OSError, RuntimeError, ValueError) as error:
        _parser().error(str(error).replace("allow_remote=True", "--allow-remote"))


def _run_in_terminal(arguments: argparse.Namespace, choices: Choices) -> int:
    from tf_dap.hosts.terminal.host import TerminalHost
    from tf_dap.hosts.terminal.report import ReportingHost
    from tf_dap.runtime import program, start

    host = ReportingHost(arguments.report) if arguments.report else TerminalHost()
    host.names = frozenset(arguments.nodes)
    for path, line in arguments.breakpoints:
        host.add_breakpoint(path, line)
    start.under(host, choices)
    return program.run_in_terminal(host, arguments.program, arguments.args)


def _conflict(arguments: argparse.Namespace, choices: Choices) -> str | None:
    """Say why the arguments of `run` do not go together, if they do not."""
    if arguments.report and not choices.filters.names:
        *others, last = [_flag(declared.name) for declared in APP.filters]
        return f"--report needs {', '.join(others)} or {last}"
    if arguments.listen and (arguments.report or arguments.breakpoints or arguments.nodes):
        return "with --listen, the client sets the breakpoints and sees the faults: leave out --break and --report"
    if not arguments.listen and (arguments.wait_for_client or arguments.allow_remote):
        return "--wait-for-client and --allow-remote need --listen"
    return None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tf-dap",
        description="A debugger for TensorFlow graphs. With no command, it serves DAP on standard input and output.",
    )
    parser.add_argument("--version", action="version", version=f"tf-dap {__version__}")
    commands = parser.add_subparsers(dest="command")
    doctor = commands.add_parser("doctor", help="check an interpreter and the versions that it has")
    doctor.add_argument("--python", default=sys.executable, help="the interpreter to check; by default this one")
    doctor.add_argument("--self-test", action="store_true", help="also debug a small model on each kind of device")
    commands.add_parser("lsp", help="serve the Language Server Protocol on standard input and output")
    init = commands.add_parser("init", help="write an editor's run configuration into this folder")
    init.add_argument("editor", choices=["pycharm"])
    opening = commands.add_parser("open", help="go through a recording or a Debugger V2 dump, with pdb")
    opening.add_argument("recording", metavar="PATH")
    _add_run_arguments(commands.add_parser("run", help="debug a program in the terminal, with pdb"))
    _add_check_arguments(commands.add_parser("check", help="run a program with all filters, and list the findings"))
    return parser


def _add_check_arguments(check: argparse.ArgumentParser) -> None:
    check.add_argument("--json", action="store_true", help="list them as JSON; the program's output goes to stderr")
    _add_program_arguments(check)


def _add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ignore", metavar="LIST", default="", help="faults to pass over, such as 'a.py:12, op:Log'")
    parser.add_argument("program", type=_program)
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed to the program")


def _add_run_arguments(run: argparse.ArgumentParser) -> None:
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
    run.add_argument(
        "--break-node",
        dest="nodes",
        metavar="NAME",
        action="append",
        default=[],
        help="stop after these graph nodes: a name, a glob, or op:TYPE; may be repeated",
    )
    _add_declared_flags(run)
    run.add_argument("--report", metavar="DIR", type=_folder, help="at a fault, save a report here and exit with 3")
    run.add_argument("--listen", metavar="[HOST:]PORT", type=_address, help="serve DAP here, in place of pdb")
    run.add_argument("--wait-for-client", action="store_true", help="start only once a client has attached")
    run.add_argument("--allow-remote", action="store_true", help="allow a HOST other than loopback, and other users")
    _add_program_arguments(run)


def _add_declared_flags(run: argparse.ArgumentParser) -> None:
    """Add a flag for each option and filter that has been registered."""
    for option in APP.options:
        if option.help:
            run.add_argument(_flag(option.name), action="store_true", help=option.help)
    for declared in APP.filters:
        flag = _flag(declared.name)
        if declared.value:
            checked = functools.partial(_filter_value, declared)
            run.add_argument(flag, metavar=declared.value.metavar, type=checked, help=declared.help)
        else:
            run.add_argument(flag, action="store_true", help=declared.help)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _filter_value(declared: Filter, text: str) -> str:
    try:
        declared.check_setting(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _program(path: str) -> str:
    if not os.path.isfile(path):
        raise argparse.ArgumentTypeError(f"the program does not exist: {path}")
    return path


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and int(port) < _PORT_LIMIT):
        raise argparse.ArgumentTypeError(f"expected [HOST:]PORT with a port up to 65535, not {text!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


def _folder(path: str) -> Path:
    """Make the report's folder and try writing to it now, not after hours of training."""
    try:
        os.makedirs(path, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write to {path}: {error.strerror}") from None
    return Path(path).resolve()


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
    code = lines[line - 1].strip()
    if not code or code.startswith("#"):
        raise argparse.ArgumentTypeError(f"line {line} of {path} holds no code")
    return path, line
