"""`acccheck run`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import autoload
from ..base.errors import InputError
from ..base.log import logger, printable
from ..base.parsing import interpreting
from ..program import VARIABLE, RunKind, RunRequest, sandbox
from ..report.conclusion import FAILED, Conclusion
from ..session import activation, exit_status
from ..settings import Settings

# The program's process imports this very acccheck, wherever it is installed.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import acccheck; del sys.path[0]; "
    "from acccheck.cli.program import main; main()"
)
_OURS, _NEEDED = ("ACCCHECK", "INDUCTOR_ASCEND"), "ACCCHECK_INTERPRET"
_KEPT_APART = (
    "--against-eager runs the program four times or more. The real run comes last. The others "
    "print nothing, have no network, and leave your files as they are."
)
_NOT_KEPT_APART = (
    "--against-eager runs the program four times or more, and the real run comes last. Under "
    "--allow-writes, whatever it writes or sends, it does so each time."
)
_REFUSAL = (
    "this system cannot keep the extra runs of --against-eager away from your files and the "
    "network ({}), so nothing was run. That needs Linux 5.12, with root or user namespaces. If the "
    "program may safely run several times over, add --allow-writes"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options = "[-h] [--against-eager [--allow-writes]] [--calls N]"
    parser.usage = f"acccheck run {options} (script.py | -m module) ..."
    add = parser.add_argument
    about = "also compare the program with its own eager run; it then runs four times or more"
    add("--against-eager", action="store_true", help=about)
    about = "let the extra runs of --against-eager reach the real files and the network"
    add("--allow-writes", action="store_true", help=about)
    add("--calls", type=int, metavar="N", help="stop after N calls of compiled functions")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    add("program", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    """Run a Python program with checking on.

    It takes the ACCCHECK_* variables, and works where torch's autoloading is turned off. The exit
    status is that of the job's conclusion, over every process that the program starts.
    """
    words = args.program if args.module is None else [*args.module, *args.program]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise InputError("give a script, or -m and a module")
    if args.calls is not None and args.calls < 1:
        raise InputError("--calls takes a number above 0")
    if args.allow_writes and not args.against_eager:
        raise InputError("--allow-writes goes with --against-eager")
    if Settings.from_environment(os.environ).mode == "off":
        os.environ["ACCCHECK"] = "1"
    strict = Settings.from_environment(os.environ).strict
    interpreting(os.environ)
    command = _command(words, is_module=args.module is not None)
    with contextlib.closing(exit_status.join()) as relatives:
        if args.against_eager:
            sys.argv = words  # this process's report names the program, as the others do
            program = _against_eager(command, args.calls, is_apart=not args.allow_writes)
        else:
            request = RunRequest(RunKind.REAL, calls=args.calls) if args.calls else None
            program = _Process(command, os.environ, request).finish()
        standings = [*relatives.descendants(), *relatives.own()]
    whole = Conclusion.together([standing.conclusion for standing in standings])
    status = whole.status(strict=strict)
    # One session that ended in the program's own process has printed its summary, and that is all.
    if [(s.pid, s.finished) for s in standings] not in ([], [(program.pid, True)]):
        for line in exit_status.closing_lines(standings):
            logger.warning(printable(line))
    if status != whole.status():
        logger.warning(whole.refusal()[0])
    if program.returncode not in (0, status):
        ending = program.returncode if program.returncode > 0 else f"signal {-program.returncode}"
        print(f"acccheck run: the program ended with: {ending}", file=sys.stderr)
    return status or (2 if program.returncode else 0)


def _against_eager(command: list[str], calls: int | None, *, is_apart: bool) -> _Process:
    """Gives the real run. What the runs show goes into a report of this process's own."""
    if is_apart and sys.platform != "linux":
        raise InputError(_REFUSAL.format(f"it is {sys.platform}"))
    for path in (word.rpartition("=")[2] for word in command):
        is_inherited = path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")
        if os.path.exists(path) and Path(path).is_fifo() and not is_inherited:
            raise InputError(
                f"only one run could use the named pipe {path}; redirect it with < or >"
            )
    from ..program.inputs import InheritedInputs

    inputs = InheritedInputs()
    settings = dataclasses.replace(Settings.from_environment(os.environ), on_fail="log", ranks=None)
    real = {"PYTHONHASHSEED": str(secrets.randbits(32)), **os.environ}
    extra = {k: v for k, v in real.items() if k == _NEEDED or not any(w in k for w in _OURS)}

    def execute(request: RunRequest, log: Path, seconds: float | None) -> int:
        with log.open("wb") as file, inputs.rewound(is_last=False):
            run = _Process([*apart, *command], extra, request, file)
        if run.finish(seconds).was_signalled:
            raise KeyboardInterrupt
        if is_apart and (reason := (folder / sandbox.REFUSAL).read_text()):
            raise InputError(_REFUSAL.format(reason))
        return run.returncode

    with (
        tempfile.TemporaryDirectory(prefix="acccheck_runs_", ignore_cleanup_errors=True) as name,
        autoload.unannounced(),
    ):
        folder = Path(name).resolve()
        apart = [sys.executable, "-I", "-S", sandbox.__file__, str(folder)] if is_apart else []
        logger.warning(_KEPT_APART if is_apart else _NOT_KEPT_APART)
        from ..program.runs import ProgramRuns

        runs = ProgramRuns(folder, execute, calls)
        request = runs.prepare()
        with inputs.rewound(is_last=True):
            program = _Process(command, real, request)
        program.finish()
        results = exit_status.join().descendants()
        with activation.block(settings, quiet=True) as session:
            has_failed = any(result.conclusion.name == FAILED for result in results)
            runs.report(session, real_run_failed=has_failed)
    return program


def _command(words: list[str], *, is_module: bool) -> list[str]:
    """The command line of the program's process. A program that does not exist is refused."""
    name = words[0]
    if not is_module and not os.path.exists(name):
        raise InputError(f"{name} does not exist")
    # Only the top package is looked up: finding what is below would import it unchecked.
    sys.path.insert(0, os.getcwd())
    if is_module and not (name[:1].isidentifier() and importlib.util.find_spec(name.split(".")[0])):
        raise InputError(f"there is no module named {name}")
    del sys.path[0]
    home, kind = Path(__file__).parents[2], "module" if is_module else "script"
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    return [sys.executable, *flags, "-c", _BOOTSTRAP, str(home), kind, *words]


class _Process(subprocess.Popen[bytes]):
    """A run has a process of its own, so that this one has the last word however it ends."""

    was_signalled = False  # whether someone has asked this process to stop meanwhile

    def __init__(
        self, command: list[str], env: Mapping[str, str], asked: RunRequest | None, log: Any = None
    ) -> None:
        env = {**env, VARIABLE: asked.as_text()} if asked else env
        super().__init__(command, close_fds=False, env=env, stdout=log, stderr=log)

    def finish(self, seconds: float | None = None) -> _Process:
        """Waits for it and passes signals on. After `seconds` it is told to end."""

        def pass_on(number: int, _: object) -> None:
            self.was_signalled = True
            # The terminal sends Ctrl-C to the program itself.
            if number != signal.SIGINT or not _is_in_foreground():
                self.send_signal(number)

        numbers = [getattr(signal, name) for name in sandbox.STOP_SIGNALS if hasattr(signal, name)]
        handlers = {number: signal.signal(number, pass_on) for number in numbers}
        try:
            self.wait(seconds)
        except subprocess.TimeoutExpired:
            self.terminate()
            self.wait()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return self


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError, AttributeError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
