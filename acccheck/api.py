"""Checking from Python."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from . import autoload
from .base.errors import SettingError
from .report.results import Report
from .session import activation
from .settings import Settings


@contextlib.contextmanager
def checking(**settings: Any) -> Iterator[Report]:
    """Checks whatever torch.compile runs inside the block, and fills in the report it yields.

    Keywords are the ACCCHECK_* variables in lower case without the prefix (`on_fail="raise"`,
    `kernels="*softmax*"`, `mode="dump"`), and override them. `comparator(actual, expected)`
    returns whether an output is right, in place of the automatic verdict. With `strict=True`,
    `report.raise_on_failure()` and `on_fail` accept only a run whose conclusion is `verified`.

    Dynamo is reset on entry, because what it compiled earlier carries no checks.
    """
    chosen = block_settings(**settings)
    autoload.install_now()

    import torch

    from .hooks import compile_fx

    compile_fx.ready()
    torch.compiler.reset()
    with activation.block(chosen) as session:
        yield session.report
        session.raise_pending()
        is_left_out = activation.rank_is_excluded()
    if chosen.strict and chosen.on_fail == "raise" and not is_left_out:
        session.report.raise_on_failure()


def current_report() -> Report:
    """What checking has found so far, in this process or in the `checking()` block that is open.

    A run under ACCCHECK=1 prints its summary as the process ends, which a notebook's never does.
    The result is a copy, which displays as that summary. Raises SettingError if checking is off.
    """
    if (session := activation.read_environment()) is None:
        raise SettingError("checking is off: set ACCCHECK=1, or use acccheck.checking()")
    return session.report_so_far()


def block_settings(**keywords: Any) -> Settings:
    """Checking on, then the environment's settings, then the keywords."""
    return Settings.from_environment({**os.environ, "ACCCHECK": "1"}).with_keywords(**keywords)
