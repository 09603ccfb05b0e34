"""`acccheck.check` for an AOTInductor package."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...base.errors import InputError
from ...inductor import aoti
from ...report.results import Report
from ...session import activation
from ...settings import Settings
from ...shipped.package import PackageCheck, flat_inputs
from .keywords import Options
from .restoring import same_random_numbers


def is_package(model: Any) -> bool:
    return isinstance(model, (str, os.PathLike)) or aoti.is_loaded_package(model)


def program_of(keywords: dict[str, Any]) -> Any:
    """Takes `program=` out of the keywords."""
    if not isinstance(program := keywords.pop("program", None), torch.export.ExportedProgram):
        raise InputError(
            "an AOTInductor package is checked against the ExportedProgram that it was compiled "
            "from: acccheck.check(package, *args, program=exported)"
        )
    return program


def check_package(
    package: Any,
    program: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    settings: Settings,
) -> Report:
    if not aoti.is_loaded_package(package):
        package = Path(package).expanduser()
        if not zipfile.is_zipfile(package):
            raise InputError(f"{package} is {'no package' if package.exists() else 'missing'}")
    if not (args or kwargs) and program.example_inputs:
        args, kwargs = program.example_inputs
    try:
        inputs = flat_inputs(program, args, kwargs)
    except ValueError as error:
        raise InputError(f"these are not the arguments of the program: {error}") from None
    given = options.compile.get("options") or {}
    with same_random_numbers(), activation.block(settings, quiet=True) as session:
        PackageCheck(session, package, program, inputs, given, custom_ops=True).run()
    return session.report
