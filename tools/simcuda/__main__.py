"""Runs a Python program, and the processes that it starts, on the simulated `cuda` device.

python -m tools.simcuda [--memory BYTES] script.py ARGS
python -m tools.simcuda [--memory BYTES] -m module ARGS
"""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from . import Unavailable, environment


def _refuse(message: object) -> NoReturn:
    print(f"simcuda: {message}", file=sys.stderr)
    sys.exit(2)


def main(arguments: list[str]) -> None:
    capacity = None
    if arguments[:1] == ["--memory"]:
        if len(arguments) < 2 or not arguments[1].isdecimal():
            _refuse("--memory takes a whole number of bytes")
        capacity, arguments = int(arguments[1]), arguments[2:]
    if not arguments or arguments[0] in ("-h", "--help"):
        _refuse(__doc__)
    try:
        variables = environment(capacity)
    except Unavailable as reason:
        _refuse(reason)
    os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, **variables})


if __name__ == "__main__":
    main(sys.argv[1:])
