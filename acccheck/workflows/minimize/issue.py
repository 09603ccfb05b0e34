"""What goes to PyTorch: `issue.md`, under the headings of its torch.compile form, and a test."""

from __future__ import annotations

import ast
import os
import re
import textwrap
from collections.abc import Iterator, Sequence

from torch.utils import collect_env

from ...base import __version__
from ...base.log import printable
from .script import INPUTS, Aspect, FailingCandidate, TritonSetup
from .starts import FailureCase

# Variables with these prefixes steer the compiler; those that hold paths stay private.
_STEERING = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "ATEN_CPU_CAPABILITY")
_INCIDENTAL = ("CACHE", "THREADS", "DIR", "PATH")
REMINDER = (
    "PyTorch wants a person to read, check and file each report. Run the script yourself, try the "
    "latest nightly, and search the tracker first."
)
# For a failure that was recorded in the interpreter.
_SETUP_NOTES = {
    TritonSetup.NATIVE: ". The script shows the same with C++.",
    TritonSetup.STOCK: ". The script runs that on a CPU, in Triton's interpreter; for a GPU, drop "
    "those lines and `cpu_backend`, and move the inputs.",
    TritonSetup.CORRECTED: ", on a CPU, in Triton's interpreter as corrected by acccheck. The "
    "script's first lines say how to run it.",
}
_OPS_IN_TITLE = 4


def notes(failing: FailingCandidate) -> Iterator[str]:
    """What whoever runs the script, or passes it on, should know."""
    if failing.spec.interpreted:
        yield f"It was found with Inductor's Triton code{_SETUP_NOTES[failing.setup]}"
    if failing.seen.aspect is Aspect.STRAY:
        yield "The script needs acccheck, which watches where the kernels read and write."
    if failing.spec.imports:
        yield "The script imports a module that is not torch's, so pass that on with it."
    if not failing.wrong.clean:
        yield "Some elements differ by rounding alone, so the script may fail even after a fix."
    if not all(block.text for block in failing.blocks):
        yield f"Random inputs do not show it: attach `{INPUTS}`, with values from the real run."
    elif not all(block.seeded for block in failing.blocks):
        yield "The script has some numbers from the real run in its text."


def draft(
    case: FailureCase,
    failing: FailingCandidate,
    ablation: Sequence[Sequence[str]],
    workaround: str,
    is_minimized: bool,
) -> str:
    """The report for a bug whose script has failed in a fresh process.

    `ablation` is from `CandidateRunner`, and the script has passed with the statement `workaround`.
    """
    names = list(dict.fromkeys(_op_name(op.target) for op in failing.spec.ops))
    subject = " + ".join(f"`{name}`" for name in names) if len(names) <= _OPS_IN_TITLE else ""
    symptom = failing.seen.aspect.value.format("gradient" if failing.seen.is_gradient else "result")
    title = f"{symptom} for {subject}" if subject else f"{symptom}, from {case.place}"
    summary = failing.wrong.summary and f" ({printable(failing.wrong.summary)})"
    options = [f"{key} = {value!r}" for key, value in case.options.items()] + list(_variables())
    how = "Found and minimized" if is_minimized else "Found"
    sections = [
        f"# [inductor] torch.compile {printable(title)} on {printable(failing.spec.device)}",
        f"<!-- A draft for the form pt2-bug-report. {REMINDER} -->",
        "### 🐛 Describe the bug",
        f"`torch.compile` {symptom}{summary}. The script fails on the bug.",
        _fenced(failing.repro(), "python"),
        *notes(failing),
        "\n".join(_table(ablation)) if ablation else "",
        workaround and f"The script passes with `{printable(workaround)}`.",
        f"In the program where it was found, acccheck traced it to {printable(case.place)}.",
        "Settings that were not at their defaults there:" + ("" if options else " none."),
        _fenced("\n".join(map(printable, options))) if options else "",
        f"{how} with acccheck {__version__}.",
        "### Error logs",
        _fenced(failing.wrong.message),
        "### Versions",
        _fenced(collect_env.get_pretty_env_info()),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _op_name(target: str) -> str:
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


def as_test(failing: FailingCandidate) -> str:
    """The script as a test in the style of `test/inductor`, named after its last op."""
    repro = failing.repro()
    lines = repro.splitlines()
    first = next(node for node in ast.parse(repro).body if isinstance(node, ast.FunctionDef))
    start = first.lineno - 1 - len(first.decorator_list)
    imports, body = "\n".join(lines[1:start]), "\n".join(lines[start:])
    body = body.replace("torch.testing.assert_close(", "self.assertEqual(")
    body = textwrap.indent(body.replace("\n\n\n", "\n\n"), " " * 8)
    name = "_".join(re.findall("[a-z0-9]+", _op_name(failing.spec.ops[-1].target).lower()))
    return _TEST.format(imports=imports.rstrip(), name=name or "compiled", body=body)
