"""One run of `acccheck minimize`: find a start, shrink it, confirm it, write it down."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ...base.formats import atomic, write_text
from . import issue, starts
from .evaluation import InvalidCandidate
from .script import INPUTS, Aspect, TritonSetup
from .search import LARGE_SECONDS, FailingCandidate, Shrinker
from .starts import FailureCase
from .trials import Trials, assertion_of

REPRO, ISSUE, TEST = "repro.py", "issue.md", "test_repro.py"
# For a failure that was recorded in the interpreter.
_SETUP_NOTES = {
    TritonSetup.NATIVE: "It was found with Inductor's Triton code. "
    "The script shows the same with C++.",
    TritonSetup.STOCK: "It was found with Inductor's Triton code. The script runs that on a CPU, "
    "in Triton's interpreter; for a GPU, drop those lines and `cpu_backend`, and move the inputs.",
    TritonSetup.CORRECTED: "It was found with Inductor's Triton code, on a CPU, in Triton's "
    "interpreter as corrected by acccheck. The script's first lines say how to run it.",
}


@dataclass(frozen=True)
class Repro:
    """A script that has failed in a fresh process, with notes for whoever reads it."""

    text: str
    message: str  # of the assertion, in a fresh process
    notes: tuple[str, ...]
    ops: tuple[str, ...] = ()


def minimize(
    case: FailureCase, trials: Trials, seconds: float, say: Callable[[str], None]
) -> Repro | None:
    """Shrinks a failure, and writes `repro.py` and `issue.md` beside its snapshot.

    Shrinking stops after `seconds`, and progress goes to `say`. Returns None, and writes nothing,
    if no function that was tried fails in a fresh process.
    """
    folder = case.snapshot.parent
    shrinker = Shrinker(trials, case.aspects, case.anchor, time.monotonic() + seconds)
    # Should the smallest one fail by luck alone, as a stray read may, an earlier one will do.
    steps = [] if case.rejected else list(_shrunk(case, shrinker, trials, say))
    for failing in starts.candidates(case.rejected) if case.rejected else _last_and_first(steps):
        if repro := _confirmed(failing, say):
            _save_inputs(failing, folder)
            write_text(folder / REPRO, repro.text)
            seen = failing.seen
            has_values = seen.aspect not in (Aspect.RAISES, Aspect.ALIASING)
            evidence = issue.Evidence(
                seen.aspect,
                failing.wrong.summary,
                repro.ops,
                is_gradient=seen.expression.endswith(".grad"),
                is_minimized=len(repro.ops) == 1
                or (any(failing is last for last in steps[-1:]) and shrinker.has_shrunk_ops),
                ablation=trials.ablation(failing.candidate, seen) if has_values else (),
            )
            page = issue.with_repro(case, evidence, repro.text, repro.message, repro.notes)
            write_text(folder / ISSUE, page)
            return repro
    return None


def _last_and_first(steps: list[FailingCandidate]) -> list[FailingCandidate]:
    return steps[-1:] if not steps or steps[0] is steps[-1] else [steps[-1], steps[0]]


def _shrunk(
    case: FailureCase, shrinker: Shrinker, trials: Trials, say: Callable[[str], None]
) -> Iterator[FailingCandidate]:
    """Yields the first start that shows the failure, and then what it shrinks to."""
    for start in case.starts:
        try:
            if (subject := start()) is None or not subject.spec.ops:
                continue
            numbers = sum(v.numel() for v in subject.values.values() if torch.is_tensor(v))
            say(f"trying {len(subject.spec.ops)} ops on {numbers:,} numbers")
            if shrinker.start(subject):
                break
            outcome = f"cannot be run ({trials.last_error})" if trials.last_error else "are right"
            say(f"compiled by themselves, {len(subject.spec.ops)} ops {outcome}")
        except InvalidCandidate as error:
            say(f"a part of the graph does not run by itself ({error})")
    else:
        return
    say(f"reproduced: {_size(shrinker.best)}")
    yield shrinker.best
    if shrinker.is_large:
        say(f"each try takes long at this size, so shrinking stops after {LARGE_SECONDS} s at most")
    for name, step in (
        ("ops", shrinker.shrink_ops),
        ("settings", shrinker.shrink_settings),
        ("shapes", shrinker.shrink_shapes),
        ("values", shrinker.shrink_values),
    ):
        step()
        say(f"shrank the {name}: {_size(shrinker.best)}, after {trials.count} tries")
    yield shrinker.best


def _size(failing: FailingCandidate) -> str:
    candidate = failing.candidate
    numbers = sum(block.data.numel() for block in candidate.blocks)
    return f"{len(candidate.subject.spec.ops)} ops on {numbers:,} numbers"


def _confirmed(failing: FailingCandidate, say: Callable[[str], None]) -> Repro | None:
    """Runs the candidate's script as a user would, and returns it if it fails there too."""
    candidate, wrong = failing.candidate, failing.wrong
    interpreted = candidate.subject.spec.interpreted
    say(f"confirming {_size(failing)} in a fresh process")
    for setup in (
        (TritonSetup.STOCK, TritonSetup.NATIVE, TritonSetup.CORRECTED)
        if interpreted
        else [TritonSetup.NATIVE]
    ):
        text = candidate.script.repro(failing.seen, wrong.rtol, wrong.atol, candidate.seed, setup)
        with tempfile.TemporaryDirectory(prefix="acccheck_repro_") as name:
            _save_inputs(failing, Path(name))
            write_text(Path(name, REPRO), text)
            message = assertion_of(Path(name, REPRO), interpreted=setup is TritonSetup.CORRECTED)
        # Triton's own interpreter and the C++ backend have faults of their own, so a bug that was
        # found elsewhere must show in the very same way.
        same_backend = not interpreted or setup is TritonSetup.CORRECTED
        if message and (same_backend or _agree(message, wrong.message)):
            ops = tuple(op.target for op in candidate.subject.spec.ops)
            return Repro(text, message, tuple(_notes(failing, setup)), ops)
    say(f"a fresh process does not show the bug in {_size(failing)}")
    return None


def _agree(message: str, known: str) -> bool:
    """The first lines say what differs, and in how many elements."""
    return not known or message.splitlines()[:3] == known.strip().splitlines()[:3]


def _notes(failing: FailingCandidate, setup: TritonSetup) -> Iterator[str]:
    blocks = failing.candidate.blocks
    if failing.candidate.subject.spec.interpreted:
        yield _SETUP_NOTES[setup]
    if not failing.wrong.clean:
        yield "Some elements differ by rounding alone, so the script may fail even after a fix."
    if not all(block.text for block in blocks):
        yield f"Random inputs do not show it: attach `{INPUTS}`, with values from the real run."
    elif not all(block.seeded for block in blocks):
        yield "Random inputs do not show it, so the script has some numbers from the real run."


def _save_inputs(failing: FailingCandidate, folder: Path) -> None:
    if saved := [block.data for block in failing.candidate.blocks if not block.text]:
        with atomic(folder / INPUTS) as file:
            torch.save(saved, file)
