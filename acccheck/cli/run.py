"""Run a Python program with checking on.

It takes the ACCCHECK_* variables, and works where torch's autoloading is turned off.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import runpy
import sys
import tempfile
import traceback
from pathlib import Path

from .. import activation, autoload
from ..errors import AccuracyError, InputError
from ..session import FAILURE_FLAG
from ..settings import Settings, interpreting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "acccheck run [-h] (script.py | -m module) [args ...]"
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script and its arguments")


def run(args: argparse.Namespace) -> int:
    words = args.program if args.module is None else [*args.module, *args.program]
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise InputError("give a script, or -m and a module")
    if Settings.from_environment(os.environ).mode == "off":
        os.environ["ACCCHECK"] = "1"
    Settings.from_environment(os.environ)
    interpreting(os.environ)
    is_module = args.module is not None
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0])))
    _require(words[0], is_module)
    autoload.install()
    with tempfile.TemporaryDirectory(prefix="acccheck_run_") as folder:
        flag = Path(folder, "failed")
        os.environ[FAILURE_FLAG] = str(flag)
        completed = _execute(words, is_module)
        activation.finish()
        return 1 if flag.exists() else 0 if completed else 2


def _require(name: str, is_module: bool) -> None:
    if not is_module and not os.path.exists(name):
        raise InputError(f"{name} does not exist")
    # Only the top package is looked up: finding what is below would import it unchecked.
    if is_module and not (name[:1].isidentifier() and importlib.util.find_spec(name.split(".")[0])):
        raise InputError(f"there is no module named {name}")


def _execute(words: list[str], is_module: bool) -> bool:
    """Whether the program ran to a good end."""
    sys.argv = list(words)
    try:
        if is_module:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        if end.code not in (None, 0):
            print(f"acccheck run: the program ended with: {end.code}", file=sys.stderr)
            return False
    except AccuracyError:
        return False
    except Exception:
        traceback.print_exc()
        return False
    return True
