"""The accuracy checker for torch.compile.

Exit status: 0 nothing is wrong, 1 a mismatch, 2 undecided, or could not do the job.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
import traceback
from collections.abc import Sequence

from .. import autoload
from ..base import __version__
from ..base.errors import InputError
from ..base.guard import swallowed
from ..base.log import say


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with contextlib.nullcontext() if args.command == "run" else autoload.unannounced():
            return int(args.run(args))
    except InputError as error:
        say(f"acccheck {args.command}: {error}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        print(f"acccheck {args.command}: interrupted", file=sys.stderr)
    except Exception as error:
        swallowed(f"running acccheck {args.command}", error)
        # Python's own status for a crash is 1, which would read as a mismatch.
        traceback.print_exc()
        print(f"acccheck {args.command} itself failed; please report this bug", file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    # These import torch only to run a command. They are not imported above, since the process of
    # `acccheck run`'s program loads this package too.
    from . import compare, demo, dumps, report, run, sweep

    parser = argparse.ArgumentParser(prog="acccheck", description=__doc__)
    parser.add_argument("--version", action="version", version=f"acccheck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, function, add_arguments in (
        ("demo", demo.run, demo.add_arguments),
        ("run", run.run, run.add_arguments),
        ("report", report.run, report.add_arguments),
        ("replay", dumps.replay, dumps.add_path),
        ("minimize", dumps.minimize, dumps.add_minimize_arguments),
        ("stress", dumps.stress, dumps.add_stress_arguments),
        ("compare", compare.run, compare.add_arguments),
        ("sweep", sweep.run, sweep.add_arguments),
    ):
        about = function.__doc__ or ""
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        add_arguments(command)
        command.set_defaults(run=function)
    return parser
