"""The command says only what it tried, and sends to PyTorch only what is PyTorch's."""

import sys
from unittest import mock

import pytest
import torch
from torch._inductor import lowering

from acccheck.base.sources import Extension, Owner
from acccheck.cli import main
from acccheck.dumps import graph_dump, kernel_dump
from acccheck.plan import Op, Slice, Unit, Variable
from acccheck.snapshot import Snapshot
from acccheck.workflows import minimize as workflow
from acccheck.workflows.minimize import starts
from acccheck.workflows.minimize.evaluation import misdeclared_ops
from tests.workflows.minimize.subjects import LocalRunner, miscompiling, subject

EXP = torch.ops.aten.exp.default
LOWERING = """
import torch, torch._inductor.lowering
torch._inductor.lowering.lowerings[torch.ops.aten.exp.default] = lambda x: x
"""


class InProcess(LocalRunner):
    """A script runs here too. The compiler is wrong for a text that has the word `trigger`."""

    trigger = "torch.compile"

    def _compiler(self, text):
        is_wrong = self.trigger in text and "config.cure = " not in text
        return miscompiling(torch.exp if is_wrong else None, torch.cos)

    def _ask(self, request, spec):
        with self._compiler(request["text"][1]):
            return super()._ask(request, spec)

    def run_script(self, failing, setting=""):
        with self._compiler(failing.repro(setting)):
            try:
                exec(failing.repro(), {})
            except AssertionError as error:
                return str(error)
        return ""


@pytest.fixture
def minimize(tmp_path, monkeypatch, capsys):
    """Dumps a failure of `exp`, runs the command, and gives its status and what it said."""
    monkeypatch.setattr(workflow, "CandidateRunner", InProcess)
    monkeypatch.setattr("torch.utils.collect_env.get_pretty_env_info", str)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(lowering.lowerings, EXP, lowering.lowerings[EXP])

    def run(*flags, call="torch.exp(x)", reference="aten.exp.default(x)", **spec):
        x, op = torch.randn(4), Op("y", reference, "aten.exp.default", ("x",))
        part = Slice(("x",), ops=(op,), outputs=("y",))
        unit = Unit((0,), slice=part, variables=(Variable("x", 0, 0),), inputs=("x",))
        kernel_dump.write_dump(tmp_path, kernel_dump.KernelDump("k", "k", "g", unit, ()))
        Snapshot("k", 1, {"x": x}, worst={0: (0,)}).save(path := tmp_path / "data_fail_1.pth")
        whole = graph_dump.GraphSpec((Op("y", call, "exp", ("x",)),), ("y",), **spec)
        graph_dump.save(whole, path, ("x",))
        status = main(["minimize", str(path), *map(str, flags)])
        return status, "".join(capsys.readouterr())

    yield run
    sys.modules.pop("my_module", None)


def test_a_bug_of_torchs_gets_an_issue_without_the_import(minimize, tmp_path):
    (tmp_path / "my_module.py").write_text(LOWERING)
    status, said = minimize("--import", tmp_path / "my_module.py")
    assert status == 1 and "For PyTorch's tracker" in said
    assert "my_module" not in (tmp_path / "issue.md").read_text()


@pytest.mark.parametrize(
    ("source", "words"),
    [(LOWERING, "the lowering of aten.exp, from your code"), ("", "changes something in torch")],
)
def test_a_bug_that_needs_the_users_module_is_not_sent(minimize, tmp_path, source, words):
    (tmp_path / "my_module.py").write_text(source)
    (tmp_path / "issue.md").write_text("about an earlier script")
    with mock.patch.object(InProcess, "trigger", "import my_module"):
        status, said = minimize("--import", tmp_path / "my_module.py")
    assert status == 1 and words in said and "tracker" not in said
    assert "import my_module" in (tmp_path / "repro.py").read_text()
    assert not (tmp_path / "issue.md").exists()


def test_without_a_repro_it_names_what_is_missing(minimize, tmp_path):
    mine = Extension("the lowering of aten.exp", Owner("my_module", "my_module.py:3"))
    status, said = minimize(call="x.exp()", extensions=(mine,))
    assert status == 2 and "does not show the failure" in said
    assert "from your code (my_module.py:3)" in said and "--import my_module" in said
    assert not (tmp_path / "issue.md").exists() and not (tmp_path / "repro.py").exists()


def test_ops_that_cannot_run_are_not_called_right(minimize, tmp_path):
    unknown = "torch.ops.absent.op(x)"
    status, said = minimize(call=unknown, reference=unknown)
    assert status == 2 and "cannot run in eager" in said and "does not show" not in said
    assert not (tmp_path / "issue.md").exists()


@pytest.mark.parametrize("name", ["no_such_module", "my-file.py"])
def test_a_bad_import_is_named(minimize, name):
    status, said = minimize("--import", name)
    assert status == 2 and f"--import {name}" in said and "Traceback" not in said


@pytest.mark.parametrize(
    ("setting", "is_named"), [("config.cure = 1", True), ("config.a = 1", False)]
)
def test_a_workaround_is_named_only_if_the_script_passes_with_it(
    minimize, tmp_path, setting, is_named
):
    with mock.patch.object(starts.FailureCase, "setting", setting):
        assert minimize()[0] == 1
    assert (setting in (tmp_path / "issue.md").read_text()) == is_named


@pytest.mark.parametrize("writes", [False, True])
def test_a_custom_op_that_belies_its_schema_is_at_fault_itself(writes):
    with torch.library._scoped_library("planted", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x.mul_(2).clone() if writes else x * 2, "CPU")
        library.impl("twice", torch.empty_like, "Meta")
        found = misdeclared_ops(subject(lambda x: torch.ops.planted.twice(x), torch.ones(3)))
    assert ["test_schema" in sentence for sentence in found] == [True] * writes
