"""`pytest --acccheck`. Every pytest run loads this file, so it holds the options and no more."""

from __future__ import annotations

import argparse
import contextlib

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("acccheck", "accuracy checking of torch.compile")
    group.addoption(
        "--acccheck",
        action="store_true",
        help="check compiled code against eager, and fail the test in which it is wrong",
    )
    group.addoption(
        "--acccheck-min-coverage",
        metavar="PERCENT",
        type=_percent,
        help="fail the run unless this share of launches, and of graphs, was checked, as in 95%%",
    )
    group.addoption(
        "--acccheck-known-failures",
        metavar="FILE",
        action="append",
        default=[],
        help="ids of failures that fail no test, one id or glob to a line",
    )
    parser.addini(
        "acccheck_known_failures", "ids or globs of failures that fail no test", type="linelist"
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("acccheck"):
        from .plugin import CheckingPlugin

        config.pluginmanager.register(CheckingPlugin(config), "acccheck-checker")
    elif config.getoption("acccheck_min_coverage") is not None:
        raise pytest.UsageError("--acccheck-min-coverage needs --acccheck")


def _percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        value = float(text.strip().removesuffix("%"))
        # A bare 0.9 could mean 90% or 0.9%, and the second would let nearly anything pass.
        if 0 <= value <= 100 and ("%" in text or not 0 < value <= 1):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage such as 95%")
