"""The accuracy checker for torch.compile.

Exit status: 0 nothing is wrong, 1 a mismatch, 2 undecided, or could not do the job.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from .. import autoload
from ..base import __version__
from ..base.errors import InputError
from ..base.guard import swallowed
from ..base.log import printable

# Each is a module here with `add_arguments(parser)` and `run(args)`, and imports torch only to run.
COMMANDS = (
    "demo",
    "run",
    "report",
    "replay",
    "minimize",
    "stress",
    "compare",
    "sweep",
)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        if args.command == "run":
            return int(args.module_of_command.run(args))
        with autoload.unannounced():
            return int(args.module_of_command.run(args))
    except InputError as error:
        print(f"acccheck {args.command}: {printable(str(error))}", file=sys.stderr)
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
    parser = argparse.ArgumentParser(prog="acccheck", description=__doc__)
    parser.add_argument("--version", action="version", version=f"acccheck {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f".{name}", __name__)
        about = module.__doc__ or ""
        command = commands.add_parser(name, help=about.splitlines()[0], description=about)
        module.add_arguments(command)
        command.set_defaults(module_of_command=module)
    return parser
