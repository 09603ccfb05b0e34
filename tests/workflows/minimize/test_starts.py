"""A large failure is looked for on windows first, and at its full size if it needs that."""

import contextlib
import io
import math
import re
from pathlib import Path

import pytest
import torch

from acccheck.base import formats
from acccheck.dumps import graph_dump, kernel_dump
from acccheck.plan import Op, Slice, Unit, Variable
from acccheck.snapshot import Snapshot
from acccheck.workflows.minimize import _reproduce, starts, worker
from acccheck.workflows.minimize.script import Aspect
from acccheck.workflows.minimize.search import Shrinker
from tests.workflows.minimize.subjects import LocalRunner, miscompiling, subject

ABS, WORST = torch.ops.aten.abs.default, (151, 30)
PART = Slice(
    ("x",),
    ops=(
        Op("y", "aten.mul.Tensor(x, 2)", "aten.mul.Tensor", ("x",)),
        Op("z", "aten.abs.default(y)", "aten.abs.default", ("y",)),
    ),
    outputs=("z",),
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The dump of a failure that was too large to keep eager's results."""
    monkeypatch.setattr(starts, "_MAX_WHOLE", 1000)
    monkeypatch.setattr(starts, "_WINDOWS", (128, 2048, 2**20))
    monkeypatch.setattr(worker, "_MAX_WHOLE", 4096)
    x = torch.randn(200, 64)
    x[WORST] = 500.0
    unit = Unit((0,), slice=PART, variables=(Variable("x", 0, 0),), inputs=("x",))
    kernel_dump.describe(tmp_path, kernel_dump.KernelDump("k", "k", "g", unit, ()))
    Snapshot("k", 1, {"x": x}, worst={0: WORST}).save(tmp_path / "data_fail_1.pth")
    return tmp_path


def reproduced(folder: Path):
    """The sizes that were tried until one failed, and that one."""
    case, said = starts.FailureCase(folder, None), io.StringIO()
    with LocalRunner() as local, contextlib.redirect_stdout(said):
        _reproduce(case, shrinker := Shrinker(local, case.aspects, "", math.inf))
    return re.findall(r"(?m)^trying .* (\d+) numbers", said.getvalue()), shrinker.best


def test_a_fault_of_one_value_shows_on_the_smallest_window(folder):
    with miscompiling(ABS, lambda y: y.masked_fill(y == 1000, 0).abs()):
        assert reproduced(folder)[0] == ["128"]


def test_a_fault_that_needs_the_full_size_gets_it(folder):
    with miscompiling(ABS, lambda y: y.abs() + (torch.arange(len(y)) > 150)[:, None]):
        sizes, failing = reproduced(folder)
    assert sizes == ["128", "2048", "12800"]
    assert failing.wrong.clean and failing.wrong.rtol == 0.01


def test_the_users_own_ops_are_cut_around_the_same_element(folder):
    x = Snapshot.load(folder / "data_fail_1.pth").arguments["x"]
    spec = subject(lambda x: torch.abs(x * 2), x).spec
    stored = graph_dump._Stored(spec, "data_fail_1.pth", ("x",))
    (folder / "surroundings.json").write_text(formats.to_json(stored))
    with miscompiling(torch.abs, lambda y: y.masked_fill(y == 1000, 0).abs()):
        sizes, failing = reproduced(folder)
    assert sizes == ["128"] and failing.spec.ops[-1].call == "torch.abs(mul)"


@pytest.mark.parametrize(
    ("stored", "others"),
    [
        ({"kinds": ["ALIASING", "IDENTITY", "HISTORY"]}, [Aspect.ALIASING, Aspect.HISTORY]),
        ({"kinds": ["VALUES"]}, []),
        ({}, [Aspect.ALIASING, Aspect.ZERO_SIGN]),  # as dumps were before they stored the kinds
    ],
)
def test_a_graphs_failure_says_what_to_look_for(tmp_path, monkeypatch, stored, others):
    facts = {"stage": "post_grad", "culprit": None, "source": None, **stored}
    monkeypatch.setattr(starts, "read_index", lambda _: {"facts": facts, "snapshot": "data.pth"})
    (tmp_path / "graphs.json").touch()
    assert starts.FailureCase(tmp_path, None).aspects == (Aspect.VALUES, *others)
