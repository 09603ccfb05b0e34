"""The course of a check: eager, then compiled, then what their difference means.

`acccheck.check` for an AOTInductor package.
"""

from __future__ import annotations

import dataclasses
import inspect
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import autoload
from ...api import block_settings
from ...base.devices import main_device
from ...base.errors import InputError
from ...base.log import printable
from ...base.skips import SkipReason
from ...base.sources import shorten
from ...graph_check.failure import listed
from ...graph_check.packages.package import PackageCheck, flat_inputs
from ...graphs.stage import Stage
from ...hooks import compile_fx
from ...inductor import aoti, frontend
from ...report.records import Failure
from ...report.results import Report
from ...session import activation
from ...session.state import Session
from ...settings import EVERY_CALL, Settings
from ...verdict.decide import Criteria
from .nodes import REJECTED, NodeTable
from .outputs import TRACING, EagerComparison, OutputFindings
from .subject import Options, RunResult, UserModel, callable_of, same_random_numbers, split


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
    program = program_of(kwargs) if is_package(model) else None
    options, kwargs = split(callable_of(program or model), kwargs)
    wanted = settings_for(options)
    autoload.install_now()
    compile_fx.ready()
    # Raising waits until the report is whole.
    on_fail = "log" if wanted.on_fail == "raise" else wanted.on_fail
    settings = dataclasses.replace(wanted, on_fail=on_fail)
    if program:
        report = check_package(model, program, args, kwargs, options, settings)
    else:
        report = _check_model(UserModel(model, args, kwargs, options), model, settings)
    if wanted.on_fail == "raise":
        report.raise_on_failure()
    return report


def _check_model(subject: UserModel, model: Any, settings: Settings) -> Report:
    eager = subject.eager()
    torch.compiler.reset()
    with activation.block(settings, quiet=True) as session:
        actual = _run_compiled(session, subject, _name(model))
        compare_with_eager(session, subject, eager, actual, model)
    require_compiled(session.report)
    return session.report


def require_compiled(report: Report) -> None:
    if not (any(r.launches for r in (*report.kernels, *report.graphs)) or report.failures):
        notes = [note for graph in report.graphs for note in graph.notes]
        raise InputError(
            "NOTHING WAS CHECKED: Inductor compiled no part of the model. It has no tensor op, "
            "Dynamo is disabled or skips it, or the backend is another"
            + "".join(f"; {printable(note)}" for note in notes)
        )


def settings_for(options: Options) -> Settings:
    """The table needs every launch and every graph, whatever the environment says."""
    fixed = {"mode": "check", "stages": EVERY_CALL}
    for name in fixed.keys() & options.settings.keys() | {"budget"} & options.settings.keys():
        raise InputError(f"check sets {name} itself; acccheck.checking takes it")
    given = {"library": True, "comparator": options.comparator, **options.settings, **fixed}
    return dataclasses.replace(block_settings(**given), budget=None)


def _run_compiled(session: Session, subject: UserModel, name: str) -> RunResult:
    with tempfile.TemporaryDirectory(prefix="acccheck_") as folder:
        table = NodeTable(session, Path(folder))
        try:
            with frontend.watching_fallbacks() as reasons:
                actual = subject.compiled(ready=lambda: setattr(session, "observer", table))
        finally:
            session.observer = None
        session.report.nodes += table.rows()
    for reason in reasons:
        session.note(name, f"has code that ran eagerly, not compiled: {reason}")
    if subject.no_gradients:
        session.note(name, f"has no gradients to compare; in eager: {subject.no_gradients}")
    return actual


def compare_with_eager(
    session: Session, subject: UserModel, eager: RunResult, actual: RunResult, model: Any
) -> EagerComparison:
    settings, report = session.settings, session.report
    cap = settings.memory_cap(main_device(eager.outcome.values.values()))
    criteria = Criteria(settings.tolerance, settings.comparator, cap)
    inquest = EagerComparison(subject, eager, actual, criteria)
    found = inquest.findings(report)
    rejected = next((row for row in report.nodes if row.reason == REJECTED), None)
    report.nodes += inquest.rows(found)
    name = _name(model)
    for reason in dict.fromkeys(found.skipped.values()):
        if reason.is_undecided:
            session.skip(session.graph(name), reason)
        else:
            session.note(name, f"has results that were not compared with your code: {reason}")
            gap = SkipReason(None, f"some results were not compared with your code: {reason}")
            session.expect(name, gap)
    if found.stage:
        session.publish(_failure(found, inquest, model))
    elif rejected and not report.failures:
        lines = (
            f"CHECK ACCURACY FAILED! Graph: {rejected.graph}, Node: {rejected.name}: {REJECTED}, "
            f"with the errors of the nodes before it. PSNR: {rejected.psnr_db:.1f} dB"
        )
        place: dict[str, Any] = {"graph": rejected.graph, "source": rejected.source}
        session.publish(Failure("graph", Stage.CODE.value, 1, printable(lines), **place))
    return inquest


def _failure(found: OutputFindings, inquest: EagerComparison, model: Any) -> Failure:
    mismatches = {label: m for label in found.wrong if (m := inquest.mismatch(found, label))}
    differences = [f"{label} {how}" for label, how in found.wrong.items()]
    first = "".join(f", {m.describe()}" for m in list(mismatches.values())[:1])
    lines = [f"CHECK ACCURACY FAILED! Graph: {_name(model)}, Stage: {found.stage}{first}"]
    lines += _explanation(found, differences)
    return Failure(
        level="graph",
        name=str(found.stage),
        invocation=1,
        message="\n".join(map(printable, lines)),
        graph=_name(model),
        source=_source(model),
        culprit="Dynamo tracing" if found.stage == TRACING else None,
        mismatches=[dataclasses.asdict(m) | {"label": label} for label, m in mismatches.items()],
        details={"differences": differences},
    )


def _explanation(found: OutputFindings, differences: list[str]) -> Iterator[str]:
    yield from listed(differences)
    if found.stage == TRACING:
        yield "  Dynamo's graphs differ from your code before any backend sees them"
        yield '  To see it without acccheck: torch.compile(model, backend="eager")'
    else:
        yield "  Dynamo's graphs are right, and no check of a graph or kernel shows the cause"


def _function(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    return inspect.unwrap(getattr(model, "forward", getattr(model, "func", model)))


def _name(model: Any) -> str:
    model = getattr(model, "_orig_mod", model)
    return str(getattr(model, "__name__", type(model).__name__))


def _source(model: Any) -> str | None:
    code = getattr(_function(model), "__code__", None)
    return code and shorten(f"{code.co_filename}:{code.co_firstlineno}")
