"""Run a Python program with checking on.

It takes the ACCCHECK_* variables, and works where torch's autoloading is turned off. The exit
status is that of the job's conclusion, over every process that the program starts.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import autoload
from ..base.errors import InputError
from ..base.log import logger, printable
from ..base.switches import interpreting
from ..program.runs import CHECKED, VARIABLE, Request
from ..report.conclusion import Conclusion
from ..session import activation, process_tree
from ..settings import Settings
from .program import first_on_path

# The program's process imports this very acccheck, wherever it is installed.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import acccheck; del sys.path[0]; "
    "from acccheck.cli.program import main; main()"
)
# Schedulers send these to stop a job, or to make it save a checkpoint.
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
# How a program ends that someone wants to stop. No further run follows.
_STOPPED = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGTERM)
_OURS = ("ACCCHECK", "INDUCTOR_ASCEND")
_WARNING = (
    "--against-eager runs the program four times: checked, and then three times without Inductor. "
    "Whatever it writes or sends, it does so each time. The later runs are seeded, get no input, "
    "and print nothing."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acccheck run [-h] [--against-eager] [--calls N] (script.py | -m module) ..."
    parser.add_argument(
        "--against-eager",
        action="store_true",
        help="also compare the program with its own eager run; it then runs four times",
    )
    parser.add_argument(
        "--calls", type=int, metavar="N", help="stop after N calls of compiled functions"
    )
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    words = args.program if args.module is None else [*args.module, *args.program]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise InputError("give a script, or -m and a module")
    if args.calls is not None and args.calls < 1:
        raise InputError("--calls takes a number above 0")
    if Settings.from_environment(os.environ).mode == "off":
        os.environ["ACCCHECK"] = "1"
    strict = Settings.from_environment(os.environ).strict
    interpreting(os.environ)
    is_module = args.module is not None
    sys.path.insert(0, first_on_path(words[0], is_module=is_module))
    _require(words[0], is_module)
    del sys.path[0]
    relatives = process_tree.join()
    try:
        if args.against_eager:
            logger.warning(_WARNING)
        request = {VARIABLE: Request(CHECKED, calls=args.calls).as_text()} if args.calls else {}
        program = _execute(words, is_module, {**os.environ, **request})
        if args.against_eager and program.returncode not in _STOPPED:
            _against_eager(words, is_module, args.calls)
        standings = [*relatives.descendants(), *relatives.own()]
    finally:
        relatives.close()
    whole = Conclusion.together([standing.conclusion for standing in standings])
    status = whole.status(strict=strict)
    # One session that ended in the program's own process has printed its summary, and that is all.
    if [(s.pid, s.finished) for s in standings] not in ([], [(program.pid, True)]):
        for line in process_tree.closing_lines(standings):
            logger.warning(printable(line))
    if status != whole.status():
        logger.warning(whole.refusal()[0])
    if program.returncode not in (0, status):
        ending = program.returncode if program.returncode > 0 else f"signal {-program.returncode}"
        print(f"acccheck run: the program ended with: {ending}", file=sys.stderr)
    return status or (2 if program.returncode else 0)


def _require(name: str, is_module: bool) -> None:
    if not is_module and not os.path.exists(name):
        raise InputError(f"{name} does not exist")
    # Only the top package is looked up: finding what is below would import it unchecked.
    if is_module and not (name[:1].isidentifier() and importlib.util.find_spec(name.split(".")[0])):
        raise InputError(f"there is no module named {name}")


def _against_eager(words: list[str], is_module: bool, calls: int | None) -> None:
    """What it finds goes into a report of this process's own, beside those of the program."""
    settings = dataclasses.replace(Settings.from_environment(os.environ), on_fail="log", ranks=None)
    environment = {k: v for k, v in os.environ.items() if not any(w in k for w in _OURS)}
    environment.setdefault("PYTHONHASHSEED", "0")

    def execute(request: Request, log: Path) -> int:
        with log.open("wb") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            own = {**environment, VARIABLE: request.as_text()}
            status = _execute(words, is_module, own, **streams).returncode
        if status in _STOPPED:
            raise KeyboardInterrupt
        return status

    with autoload.unannounced(), activation.block(settings, quiet=True) as session:
        from ..program.inquiry import Inquiry

        Inquiry(session, execute, calls).run()
    compared = sum(graph.passed for graph in session.report.graphs)
    if session.report.ok:
        logger.warning(f"Against eager: {compared} calls of compiled functions agree.")


def _execute(
    words: list[str], is_module: bool, environment: Mapping[str, str], **streams: Any
) -> subprocess.Popen[bytes]:
    """In a process of its own, so that this one has the last word however the program ends."""
    home, kind = Path(__file__).parents[2], "module" if is_module else "script"
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    command = [sys.executable, *flags, "-c", _BOOTSTRAP, str(home), kind, *words]
    program = subprocess.Popen(command, close_fds=False, env=environment, **streams)

    def pass_on(number: int, _: object) -> None:
        # The terminal sends Ctrl-C to the program itself.
        if number != signal.SIGINT or not _is_in_foreground():
            program.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    program.wait()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return program


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError, AttributeError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
