"""Shrinks a failure to a few lines of plain PyTorch, and drafts the report if it is PyTorch's.

`starts` lists the parts of a dump that may show its failure, and `search` shrinks the first that
does. Each try is printed by `script`, and compiled in the child process of `runner`. Nothing is
written until the finished script has failed in a fresh process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ...base.formats import write_text
from ...base.log import counted, listing
from . import issue
from .evaluation import InvalidCandidate, misdeclared_ops
from .runner import Candidate, CandidateRunner, FailingCandidate
from .script import INPUTS, REPRO, Aspect, TritonSetup
from .search import LARGE_SECONDS, Shrinker, rejected_candidates
from .starts import FailureCase

ISSUE, TEST = "issue.md", "test_repro.py"
_LISTED = 4
# For a failure that was recorded in the interpreter.
_SETUP_NOTES = {
    TritonSetup.NATIVE: "It was found with Inductor's Triton code. "
    "The script shows the same with C++.",
    TritonSetup.STOCK: "It was found with Inductor's Triton code. The script runs that on a CPU, "
    "in Triton's interpreter; for a GPU, drop those lines and `cpu_backend`, and move the inputs.",
    TritonSetup.CORRECTED: "It was found with Inductor's Triton code, on a CPU, in Triton's "
    "interpreter as corrected by acccheck. The script's first lines say how to run it.",
}

Say = Callable[[str], None]


class NoRepro(Exception):
    """No script that was tried shows the failure. The message says what was tried last."""


@dataclass(frozen=True)
class Repro:
    """A script that has failed in a fresh process, with notes for whoever reads it."""

    text: str
    notes: tuple[str, ...]
    ops: tuple[str, ...]
    # Why this is no report for PyTorch. If there is no such reason, `issue.md` was written.
    objections: tuple[str, ...]


def minimize(case: FailureCase, runner: CandidateRunner, seconds: float, say: Say) -> Repro:
    """Shrinks a failure, and writes `repro.py` beside its snapshot, or raises `NoRepro`.

    Shrinking stops after `seconds`, and progress goes to `say`.
    """
    shrinker = Shrinker(runner, case.aspects, case.anchor, seconds)
    found = rejected_candidates(case.rejected) if case.rejected else _shrunk(case, shrinker, say)
    outcome = "eager runs the saved graph here, without the error that it had in the run"
    try:
        for failing in found:
            say(f"confirming {_size(failing)} in a fresh process")
            try:
                setup, message = _confirmed(failing, runner)
            except InvalidCandidate as error:
                say(outcome := f"in a fresh process, the script of {_size(failing)} {error}")
            else:
                return _written(case, failing, setup, message, shrinker, runner)
    except InvalidCandidate as error:
        outcome = f"the graph {error}"
    raise NoRepro(outcome)


def _shrunk(case: FailureCase, shrinker: Shrinker, say: Say) -> Iterator[FailingCandidate]:
    """Yields the smallest candidate and then, should that fail only by luck, the one before it."""
    first = _reproduced(case, shrinker, say)
    say(f"reproduced: {_size(first)}")
    if shrinker.is_large:
        say(f"each try takes long at this size, so shrinking stops after {LARGE_SECONDS} s at most")
    for name, step in (
        ("ops", shrinker.shrink_ops),
        ("settings", shrinker.shrink_settings),
        ("shapes", shrinker.shrink_shapes),
        *([("imports", shrinker.shrink_imports)] if case.modules else []),
        ("values", shrinker.shrink_values),
    ):
        step()
        say(f"shrank the {name}: {_size(shrinker.best)}, after try {shrinker.tries}")
    yield shrinker.best
    if shrinker.best is not first:
        shrinker.restart_from(first)
        yield shrinker.best


def _reproduced(case: FailureCase, shrinker: Shrinker, say: Say) -> FailingCandidate:
    """Tries the starts until one shows the failure."""
    outcome = "the dump holds nothing that can be tried here"
    for start in case.starts:
        what = "the saved graph"
        try:
            if (subject := start()) is None or not subject.spec.ops:
                continue
            if not shrinker.is_new(candidate := Candidate.of(subject)):
                continue
            numbers = sum(v.numel() for v in subject.values.values() if torch.is_tensor(v))
            what = f"a function of {counted(len(subject.spec.ops), 'op')}"
            say(f"trying {what} on {counted(numbers, 'number')}")
            if shrinker.start(candidate):
                return shrinker.best
            outcome = f"compiled afresh, {what} does not show the failure"
        except InvalidCandidate as error:
            if outcome == f"{what} {error}":
                continue
            outcome = f"{what} {error}"
        say(outcome)
    raise NoRepro(outcome)


def _size(failing: FailingCandidate) -> str:
    candidate = failing.candidate
    numbers = sum(block.data.numel() for block in candidate.blocks)
    return f"{counted(len(candidate.subject.spec.ops), 'op')} on {counted(numbers, 'number')}"


def _confirmed(failing: FailingCandidate, runner: CandidateRunner) -> tuple[TritonSetup, str]:
    """Runs the script as a user would. Returns the plainest setup that fails, and its error."""
    candidate, known = failing.candidate, failing.wrong.message.strip().splitlines()[:3]
    if candidate.subject.spec.interpreted and not failing.needs_our_interpreter:
        for setup in (TritonSetup.STOCK, TritonSetup.NATIVE):
            with contextlib.suppress(InvalidCandidate):
                message = runner.run_script(failing, setup)
                # Triton's own interpreter and the C++ backend have faults of their own, so a bug
                # that was found elsewhere must show there in the very same elements.
                if message and message.splitlines()[: len(known)] == known:
                    return setup, message
    if message := runner.run_script(failing, candidate.own_setup):
        return candidate.own_setup, message
    raise InvalidCandidate("does not show the failure")


def _written(
    case: FailureCase,
    failing: FailingCandidate,
    setup: TritonSetup,
    message: str,
    shrinker: Shrinker,
    runner: CandidateRunner,
) -> Repro:
    folder, seen = case.snapshot.parent, failing.seen
    ops = tuple(op.target for op in failing.candidate.subject.spec.ops)
    notes, objections = _notes(failing, setup), _objections(case, failing, shrinker)
    repro = Repro(failing.text(setup), tuple(notes), ops, tuple(objections))
    failing.candidate.save_inputs(folder)
    write_text(folder / REPRO, repro.text)
    if repro.objections:
        (folder / ISSUE).unlink(missing_ok=True)  # it was about an earlier script
        return repro
    workaround = ""
    with contextlib.suppress(InvalidCandidate):
        if case.setting and not runner.run_script(failing, setup, case.setting):
            workaround = case.setting
    evidence = issue.Evidence(
        seen.aspect,
        failing.wrong.summary,
        ops,
        is_gradient=seen.is_gradient,
        is_minimized=len(ops) == 1 or shrinker.has_shrunk_ops,
        ablation=runner.ablation(failing) if seen.aspect.is_of_values else (),
        workaround=workaround,
    )
    write_text(folder / ISSUE, issue.draft(case, evidence, repro.text, message, repro.notes))
    return repro


def _notes(failing: FailingCandidate, setup: TritonSetup) -> Iterator[str]:
    spec, blocks = failing.candidate.subject.spec, failing.candidate.blocks
    if spec.interpreted:
        yield _SETUP_NOTES[setup]
    if failing.seen.aspect is Aspect.STRAY:
        yield "The script needs acccheck, which watches where the kernels read and write."
    if spec.imports:
        yield "The script imports a module that is not torch's, so pass that on with it."
    if not failing.wrong.clean:
        yield "Some elements differ by rounding alone, so the script may fail even after a fix."
    if not all(block.text for block in blocks):
        yield f"Random inputs do not show it: attach `{INPUTS}`, with values from the real run."
    elif not all(block.seeded for block in blocks):
        yield "The script has some numbers from the real run in its text."


def _objections(case: FailureCase, failing: FailingCandidate, shrinker: Shrinker) -> Iterator[str]:
    """Each reason to think that the fault is not PyTorch's."""
    subject = failing.candidate.subject
    needed = [module for module in case.modules if module.statement in subject.spec.imports]
    options = dict(subject.spec.passes)
    passes = [extension for extension in case.extensions or () if extension.option in options]
    for module in needed:
        own = [extension for extension in passes if extension.owner.import_name == module.name]
        if added := [str(extension) for extension in dict.fromkeys([*own, *module.extensions])]:
            yield (
                f"The script needs {module.name}, which puts code that is not torch's into the "
                f"compiler: {listing(added[:_LISTED], len(added))}."
            )
        elif module.statement in shrinker.imports_that_cause_it:
            yield (
                f"The script runs without {module.name} too, and then does not show the failure. "
                "So that module changes something in torch."
            )
    yield from misdeclared_ops(subject) if needed else ()
    if case.is_legal:
        yield "The run found that a legal rounding causes this, and no miscompile."
