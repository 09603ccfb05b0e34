"""The process in which `acccheck run` runs the user's program, as `python` itself would."""

from __future__ import annotations

import contextlib
import os
import runpy
import sys

from .. import autoload
from ..program import VARIABLE
from ..program.sandbox import die_with_parent
from ..session import activation
from ..session.exit_status import is_error


def main() -> None:
    kind, *words = sys.argv[1:]
    if sys.platform == "linux":
        die_with_parent()
    autoload.install()
    if VARIABLE in os.environ and os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        import torch  # noqa: F401

        autoload.install()  # `torch.compile` can be wrapped only now
    activation.supervised()
    sys.argv = words
    with contextlib.suppress(ValueError):
        sys.path.remove("")  # which `python -c` adds
    beside_script = os.path.dirname(os.path.realpath(words[0]))
    sys.path.insert(0, os.getcwd() if kind == "module" else beside_script)
    try:
        if kind == "module":
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        if is_error(end):
            activation.cut_short()
        raise
