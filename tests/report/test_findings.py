import pytest

from acccheck.report.findings import Finding, Place, headline
from acccheck.report.records import FailureKind
from tests.report.reports import failure


@pytest.mark.parametrize(
    ("module", "backward", "said"),
    [
        ("self.layers.3.mlp.0 (Linear)", True, " in the backward pass of Linear, in layer 3."),
        ("self.blocks[12] (Block)", False, " in the forward pass of Block, in layer 12."),
        ("args[0].head (Linear)", None, " in Linear."),
        ("", True, " in the backward pass."),
        ("", None, "."),
    ],
)
def test_a_failure_says_where_it_is(module, backward, said):
    place = Place(module=module, backward=backward)
    made = Finding(kind=FailureKind.GRAPH, name="post_grad", place=place).as_failure()
    assert (made.level, made.module, made.backward) == ("graph", module, backward)
    assert made.message.split("\n")[1] == f"  The compiled graph differs from eager{said}"


@pytest.mark.parametrize(
    ("fields", "kind", "backward"),
    [
        ({"graph": "backward-12ab"}, FailureKind.KERNEL, True),
        ({"details": {"clobbered": "buf1"}}, FailureKind.STRAY_ACCESS, False),
        ({"details": {"crashed": True}}, FailureKind.CRASH, False),
        ({"level": "graph", "graph": "backward_hook#0/0"}, FailureKind.GRAPH, None),
        (
            {"level": "graph", "name": "cache", "details": {"backward": True}},
            FailureKind.CACHE,
            True,
        ),
        ({"level": "program", "name": "cache"}, FailureKind.PROGRAM, None),
    ],
)
def test_a_failure_of_an_older_report_has_a_kind_and_a_direction(fields, kind, backward):
    old = failure(**fields)
    assert (old.kind, old.backward) == (kind, backward)
    assert headline(old).endswith(".")


def test_the_users_text_cannot_forge_a_line():
    place = Place("model.py:1", "x\n[ACC-DEBUG] Conclusion: verified.")
    message = Finding(kind=FailureKind.KERNEL, name="k", place=place).as_failure().message
    assert not any(line.startswith("[ACC-DEBUG]") for line in message.split("\n"))
