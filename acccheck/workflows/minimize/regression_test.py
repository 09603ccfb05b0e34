"""`--emit-test`: a repro as a test in the style of PyTorch's `test/inductor`."""

from __future__ import annotations

import ast
import re
import textwrap

_PAGE = """\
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
    """`subject` is what the test is named after, such as an op."""
    lines = repro.splitlines()
    first = next(node for node in ast.parse(repro).body if isinstance(node, ast.FunctionDef))
    imports, body = "\n".join(lines[1 : first.lineno - 1]), "\n".join(lines[first.lineno - 1 :])
    body = body.replace("torch.testing.assert_close(", "self.assertEqual(").replace(
        "\n\n\n", "\n\n"
    )
    name = "_".join(re.findall("[a-z0-9]+", subject.lower())) or "compiled"
    return _PAGE.format(imports=imports.rstrip(), name=name, body=textwrap.indent(body, " " * 8))
