"""`issue.md`: a report for PyTorch's tracker, under the headings of its torch.compile form."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.utils import collect_env

from ...base.log import printable
from ...base.version import __version__
from .script import Aspect
from .starts import FailureCase

# Variables with these prefixes steer the compiler; those that hold paths stay private.
_STEERING = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "ATEN_CPU_CAPABILITY")
_INCIDENTAL = ("CACHE", "THREADS", "DIR", "PATH")
REMINDER = (
    "PyTorch wants a person to read, check and file each report. Run the script yourself, try the "
    "latest nightly, and search the tracker first."
)
_SYMPTOMS = {
    Aspect.VALUES: "gives a wrong {}",
    Aspect.ALIASING: "gives a {} that aliases otherwise than in eager",
    Aspect.ZERO_SIGN: "gives a {} whose zeros have the wrong sign",
    Aspect.FINITE: "gives a {} with NaN or inf where eager is finite",
    Aspect.RAISES: "returns a {} where eager raises",
}
_OPS_IN_TITLE = 4


@dataclass(frozen=True)
class Evidence:
    """What the script of a report shows."""

    aspect: Aspect
    summary: str
    ops: Sequence[str]
    is_gradient: bool = False
    is_minimized: bool = False
    ablation: Sequence[Sequence[str]] = ()  # as `Trials.ablation` gives it


def with_repro(
    case: FailureCase, evidence: Evidence, script: str, message: str, notes: Sequence[str]
) -> str:
    """The report for a bug that a small script shows."""
    names = list(dict.fromkeys(map(op_name, evidence.ops)))
    subject = " + ".join(f"`{name}`" for name in names) if len(names) <= _OPS_IN_TITLE else ""
    wrong = "gradient" if evidence.is_gradient else "result"
    symptom = _SYMPTOMS[evidence.aspect].format(wrong)
    description = [
        f"`torch.compile` {symptom}: {printable(evidence.summary)}. "
        + ("It is the backward pass that is wrong. " if evidence.is_gradient else "")
        + "The script exits 1 on the bug and 0 once it is fixed.",
        _fenced(script, "python"),
        *notes,
        *(["\n".join(_table(evidence.ablation))] if evidence.ablation else []),
    ]
    title = f"{symptom} for {subject}" if subject else f"{symptom}, from {case.title}"
    how = "Found and minimized" if evidence.is_minimized else "Found"
    return _page(case, title, description, message, how)


def with_replay(case: FailureCase) -> str:
    """The report for a bug that no small script shows, which refers to the dump's `replay.py`."""
    symptom = _SYMPTOMS[Aspect.VALUES].format("gradient" if case.is_backward else "result")
    said = (
        f"`torch.compile` {symptom}, but only with the program around it: compiled by themselves, "
        "the same ops are right. The attached folder replays it with nothing but torch. Its "
        "snapshots hold the real inputs, weights included."
    )
    command = _fenced(f"python replay.py {printable(case.snapshot.name)}", "sh")
    return _page(case, f"{symptom}, from {case.title}", [said, command], "", "Found")


def op_name(target: str) -> str:
    """`relu` for `aten.relu.default`."""
    return target.removeprefix("aten.").removeprefix("prims.").partition(".")[0]


def _page(case: FailureCase, title: str, description: Sequence[str], log: str, how: str) -> str:
    options = [f"{key} = {value!r}" for key, value in case.options.items()] + list(_variables())
    sections = [
        f"# [inductor] torch.compile {printable(title)} on {printable(case.device)}",
        f"<!-- A draft for the form pt2-bug-report. {REMINDER} -->",
        "### 🐛 Describe the bug",
        *description,
        " ".join(map(printable, case.findings)),
        "Settings that were not at their defaults:" + ("" if options else " none."),
        *([_fenced("\n".join(map(printable, options)))] if options else []),
        f"{how} with acccheck {__version__}.",
        *(["### Error logs", _fenced(f"AssertionError: {log}")] if log else []),
        "### Versions",
        _fenced(collect_env.get_pretty_env_info()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    yield "| run | greatest difference from eager | greatest error against float64 |"
    yield "|---|---|---|"
    for backend, from_eager, from_float64 in rows:
        name = f'`backend="{backend}"`' if backend else "not compiled"
        yield f"| {name} | {from_eager} | {from_float64 or 'cannot run in float64'} |"


def _variables() -> Iterator[str]:
    for name, value in sorted(os.environ.items()):
        if name.startswith(_STEERING) and not any(word in name for word in _INCIDENTAL):
            yield f"{name}={value}"


def _fenced(text: str, language: str = "") -> str:
    """With a fence longer than any run of backticks inside."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"
