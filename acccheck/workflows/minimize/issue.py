"""What goes to PyTorch: `issue.md`, under the headings of its torch.compile form, and a test."""

from __future__ import annotations

import ast
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch.utils import collect_env

from ...base import __version__
from ...base.log import printable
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
    Aspect.ALIASING: "gives a {} that aliases differently from eager's",
    Aspect.ZERO_SIGN: "gives a {} whose zeros have the wrong sign",
    Aspect.FINITE: "gives a {} with NaN or inf where eager is finite",
    Aspect.HISTORY: "gives a {} whose `requires_grad` is not eager's",
    Aspect.RAISES: "returns a {} where eager raises",
    Aspect.STRAY: "makes a kernel stray outside its tensors, or race",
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
    ablation: Sequence[Sequence[str]] = ()  # as `CandidateRunner.ablation` gives it
    workaround: str = ""  # a statement with which the script has passed


def draft(
    case: FailureCase, evidence: Evidence, script: str, error: str, notes: Sequence[str]
) -> str:
    """The report for a bug that `script` shows, by ending with `error`."""
    names = list(dict.fromkeys(map(op_name, evidence.ops)))
    subject = " + ".join(f"`{name}`" for name in names) if len(names) <= _OPS_IN_TITLE else ""
    symptom = _SYMPTOMS[evidence.aspect].format("gradient" if evidence.is_gradient else "result")
    title = f"{symptom} for {subject}" if subject else f"{symptom}, from {case.place}"
    summary = evidence.summary and f" ({printable(evidence.summary)})"
    options = [f"{key} = {value!r}" for key, value in case.options.items()] + list(_variables())
    how = "Found and minimized" if evidence.is_minimized else "Found"
    sections = [
        f"# [inductor] torch.compile {printable(title)} on {printable(case.device)}",
        f"<!-- A draft for the form pt2-bug-report. {REMINDER} -->",
        "### 🐛 Describe the bug",
        f"`torch.compile` {symptom}{summary}. The script fails on the bug.",
        _fenced(script, "python"),
        *notes,
        "\n".join(_table(evidence.ablation)) if evidence.ablation else "",
        evidence.workaround and f"The script passes with `{printable(evidence.workaround)}`.",
        f"In the program where it was found, acccheck traced it to {printable(case.place)}.",
        "Settings that were not at their defaults there:" + ("" if options else " none."),
        _fenced("\n".join(map(printable, options))) if options else "",
        f"{how} with acccheck {__version__}.",
        "### Error logs",
        _fenced(error),
        "### Versions",
        _fenced(collect_env.get_pretty_env_info()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def op_name(target: str) -> str:
    """`relu` for `aten.relu.default`."""
    return target.removeprefix("aten.").removeprefix("prims.").partition(".")[0]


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


_TEST = """\
# Owner(s): ["module: inductor"]
{imports}
from torch._inductor.test_case import run_tests, TestCase


class ReproTests(TestCase):
    def test_{name}_matches_eager(self):
{body}


if __name__ == "__main__":
    run_tests()
"""


def as_test(repro: str, subject: str) -> str:
    """The script as a test in the style of `test/inductor`. `subject` is what it is named after."""
    lines = repro.splitlines()
    first = next(node for node in ast.parse(repro).body if isinstance(node, ast.FunctionDef))
    start = first.lineno - 1 - len(first.decorator_list)
    imports, body = "\n".join(lines[1:start]), "\n".join(lines[start:])
    body = body.replace("torch.testing.assert_close(", "self.assertEqual(").replace(
        "\n\n\n", "\n\n"
    )
    name = "_".join(re.findall("[a-z0-9]+", subject.lower())) or "compiled"
    return _TEST.format(imports=imports.rstrip(), name=name, body=textwrap.indent(body, " " * 8))
