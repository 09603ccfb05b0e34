"""Shrinks a failure to a few lines of plain PyTorch, and drafts the report if it is PyTorch's.

`starts` lists the parts of a dump that may show its failure, and `search` shrinks the first that
does. Each try is printed by `script`, and `runner` has it compiled in the `worker` process.
Nothing is written until the finished script has failed in a fresh process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ...base.formats import write_text
from ...base.log import counted, listing, say
from . import issue
from .evaluation import InvalidCandidate, misdeclared_ops
from .runner import CandidateRunner, write_script
from .script import Aspect, Candidate, FailingCandidate, TritonSetup
from .search import Shrinker, rejected_candidates
from .starts import FailureCase

ISSUE, TEST = "issue.md", "test_repro.py"
_LISTED = 4


class NoRepro(Exception):
    """No script that was tried shows the failure. The message says what was tried last."""


def minimize(case: FailureCase, runner: CandidateRunner, seconds: float, emit_test: bool) -> None:
    """Shrinks a failure for up to `seconds`, and writes the files beside its snapshot.

    It prints its progress and its results. Without a script that fails, it raises `NoRepro`.
    """
    shrinker = Shrinker(runner, case.aspects, case.anchor, seconds)
    failing, folder = _repro(case, shrinker, runner), case.snapshot.parent
    script = write_script(failing, folder)
    (folder / ISSUE).unlink(missing_ok=True)  # it was about an earlier script
    print(f"\n{failing.repro()}")
    say(*issue.notes(failing), f"Confirmed in a fresh process: {script}")
    if emit_test:
        write_text(folder / TEST, issue.as_test(failing))
        say(f"As a test for test/inductor: {folder / TEST}")
    if objections := list(_objections(case, failing, shrinker)):
        say(*objections)
        say(f"So this is no report for PyTorch as it stands, and no {ISSUE} is written.")
        return
    workaround = ""
    with contextlib.suppress(InvalidCandidate):
        if case.setting and not runner.run_script(failing, case.setting):
            workaround = case.setting
    ablation = runner.ablation(failing) if failing.seen.aspect.is_of_values else ()
    is_minimized = len(failing.spec.ops) == 1 or shrinker.has_shrunk_ops
    write_text(folder / ISSUE, issue.draft(case, failing, ablation, workaround, is_minimized))
    say(f"For PyTorch's tracker: {folder / ISSUE}", issue.REMINDER)


def _repro(case: FailureCase, shrinker: Shrinker, runner: CandidateRunner) -> FailingCandidate:
    """The smallest candidate whose script fails in a fresh process."""
    if not case.rejected:
        _reproduce(case, shrinker)
    outcome = "eager runs the saved graph here, without the error that it had in the run"
    try:
        for failing in rejected_candidates(case.rejected) if case.rejected else shrinker.shrink():
            say(f"confirming {failing.size()} in a fresh process")
            try:
                return _confirmed(failing, runner)
            except InvalidCandidate as error:
                say(outcome := f"in a fresh process, the script of {failing.size()} {error}")
    except InvalidCandidate as error:
        outcome = f"the graph {error}"
    raise NoRepro(outcome)


def _reproduce(case: FailureCase, shrinker: Shrinker) -> None:
    """Tries the starts until one shows the failure."""
    outcome = "the dump holds nothing that can be tried here"
    for start in case.starts:
        what = "the saved graph"
        try:
            if (subject := start()) is None or not subject.spec.ops:
                continue
            if not shrinker.is_new(candidate := Candidate.of(subject)):
                continue
            what = f"a function of {counted(len(subject.spec.ops), 'op')}"
            say(f"trying a function of {candidate.size()}")
            if shrinker.start(candidate):
                return
            outcome = f"compiled afresh, {what} does not show the failure"
        except InvalidCandidate as error:
            if outcome == f"{what} {error}":
                continue
            outcome = f"{what} {error}"
        say(outcome)
    raise NoRepro(outcome)


def _confirmed(failing: FailingCandidate, runner: CandidateRunner) -> FailingCandidate:
    """Runs the script as a user would. Returns it with the plainest setup that fails, and why."""
    known = failing.wrong.message.strip().splitlines()[:3]
    needs_ours = failing.seen.aspect is Aspect.STRAY or failing.spec.launches_triton
    if failing.spec.interpreted and not needs_ours:
        for setup in (TritonSetup.STOCK, TritonSetup.NATIVE):
            with contextlib.suppress(InvalidCandidate):
                message = runner.run_script(plainer := replace(failing, setup=setup))
                # Triton's own interpreter and the C++ backend have faults of their own, so a bug
                # that was found elsewhere must show there in the very same elements.
                if message and message.splitlines()[: len(known)] == known:
                    return replace(plainer, wrong=replace(failing.wrong, message=message))
    if message := runner.run_script(failing):
        return replace(failing, wrong=replace(failing.wrong, message=message))
    raise InvalidCandidate("does not show the failure")


def _objections(case: FailureCase, failing: FailingCandidate, shrinker: Shrinker) -> Iterator[str]:
    """Each reason to think that the fault is not PyTorch's."""
    needed = [module for module in case.modules if module.statement in failing.spec.imports]
    passes = [own for own in case.extensions if own.option in dict(failing.spec.passes)]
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
    yield from misdeclared_ops(failing.subject) if needed else ()
    if case.is_legal:
        yield "The run found that a legal rounding causes this, and no miscompile."
