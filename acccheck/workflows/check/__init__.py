"""`acccheck.check`: one call of a model, run eagerly and then compiled with every check on.

`subject` runs the model, `nodes` makes the table, and `outputs` compares the results with those of
the user's own code. `explaining` builds `acccheck.explain` on the same parts.
"""

from __future__ import annotations

import dataclasses
import os
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import autoload
from ...api import block_settings
from ...base.errors import InputError
from ...base.log import printable
from ...graph_check.package import PackageCheck, flat_inputs
from ...graphs.stage import Stage
from ...hooks import compile_fx
from ...inductor import aoti, frontend
from ...report.findings import Finding, Place
from ...report.records import FailureKind
from ...report.results import Report
from ...session import activation
from ...settings import EVERY_CALL, Settings
from ...trials.call import same_random_numbers
from .nodes import NodeTable
from .outputs import EagerComparison
from .subject import Options, UserModel, callable_of, split


def check(model: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Compiles a function, a module or an ExportedProgram, and checks `model(*args, **kwargs)`.

    Every launch is compared with its slice of the graph, every graph with its eager run, and the
    results and gradients with those of your own code. `report.nodes` has a row for each node.
    The model, its arguments and the random generators are left as they were. Dynamo is reset.

    These keywords are not passed on to the model; it is an error if the model has one of them:

    - `comparator(actual, expected) -> bool` replaces the automatic verdict;
    - `compile`: a dict of keywords for `torch.compile`. They can also be given directly, as in
      `dynamic=True`, if the model cannot take them;
    - `settings`: a dict of the keywords of `checking`;
    - `backward=False` leaves out gradients;
    - `earlier`: a tuple of arguments for each call to make first, to the same compiled model.

    `model` may also be an AOTInductor package, as a path or loaded, with its ExportedProgram as
    `program`. It is then called several times, and at other sizes that the program allows.
    """
    is_package = isinstance(model, (str, os.PathLike)) or aoti.is_loaded_package(model)
    program: Any = kwargs.pop("program", None) if is_package else model
    if is_package and not isinstance(program, torch.export.ExportedProgram):
        raise InputError(
            "an AOTInductor package is checked against the ExportedProgram that it was compiled "
            "from: acccheck.check(package, *args, program=exported)"
        )
    options, kwargs = split(callable_of(program), kwargs)
    settings = prepare(options)
    if raises := settings.on_fail == "raise":  # That waits until the report is whole.
        settings = dataclasses.replace(settings, on_fail="log")
    if is_package:
        report = _check_package(model, program, args, kwargs, options, settings)
    else:
        report = _check_model(UserModel(model, args, kwargs, options), settings)
    if raises:
        report.raise_on_failure()
    return report


def prepare(options: Options) -> Settings:
    """Hooks into the compiler, and gives settings that check all, whatever the environment says."""
    fixed = {"mode": "check", "stages": EVERY_CALL}
    for name in options.settings.keys() & {*fixed, "budget"}:
        raise InputError(f"check sets {name} itself; acccheck.checking takes it")
    given = {"library": True, "comparator": options.comparator, **options.settings, **fixed}
    settings = dataclasses.replace(block_settings(**given), budget=None)
    autoload.install_now()
    compile_fx.ready()
    return settings


def require_compiled(report: Report) -> None:
    if not (any(r.launches for r in (*report.kernels, *report.graphs)) or report.failures):
        notes = [note for graph in report.graphs for note in graph.notes]
        raise InputError(
            "NOTHING WAS CHECKED: Inductor compiled no part of the model. It has no tensor op, "
            "Dynamo is disabled or skips it, or the backend is another"
            + "".join(f"; {printable(note)}" for note in notes)
        )


def _check_model(model: UserModel, settings: Settings) -> Report:
    eager = model.eager()
    torch.compiler.reset()
    with activation.block(settings, quiet=True) as session:
        with tempfile.TemporaryDirectory(prefix="acccheck_") as folder:
            table = NodeTable(session, Path(folder))
            try:
                with frontend.watching_fallbacks() as reasons:
                    actual = model.compiled(ready=lambda: setattr(session, "observer", table))
            finally:
                session.observer = None
            session.report.nodes += table.rows()
        for reason in reasons:
            session.note(model.name, f"has code that ran eagerly, not compiled: {reason}")
        if why := model.no_gradients:
            session.note(model.name, f"has no gradients to compare; in eager: {why}")
        EagerComparison(session, model, eager, actual).publish()
        for row in () if session.report.failures else table.rejected[:1]:
            finding = Finding(
                kind=FailureKind.GRAPH,
                name=Stage.CODE.value,
                graph=row.graph,
                what=f"Node: {row.name}: {row.reason}, with the errors of the nodes before it",
                place=Place(row.source, module=row.module, backward=row.backward),
                notes=[f"PSNR: {row.psnr_db:.1f} dB"],
            )
            session.publish(finding.as_failure())
    require_compiled(session.report)
    return session.report


def _check_package(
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
