import json
import shutil

import pytest
import torch

from acccheck.base.errors import InputError
from acccheck.dumps import PREAMBLE
from acccheck.graph_check.blame import first_divergence
from acccheck.replay import graph_replay
from acccheck.replay.graph_replay import GraphDump
from acccheck.verdict.graph_comparison import Comparison
from tests.graph_check.programs import checking, replacing, without_codegen
from tests.harness import python

aten = torch.ops.aten
WITHOUT_ACCCHECK = """
import runpy, sys
sys.modules["acccheck"] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def model(x, count):
    count += 1
    return (x * torch.tensor([1.0, 2.0, 3.0])).clamp(max=float("inf")).sin()


def dumped(backend, root):
    with checking(dir=root) as report:
        x = torch.randn(4, 3, requires_grad=True)
        torch.compile(model, backend=backend)(x, torch.zeros(())).sum().backward()
    (failure,) = report.failures
    assert (report.folder / failure.snapshot).is_file()
    return (report.folder / failure.script).parent


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    wrong = replacing(aten.cos.default, aten.tan.default)
    return dumped(without_codegen(post_grad_custom_post_pass=wrong), tmp_path_factory.mktemp("out"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "moved here")


def test_the_script_reproduces_elsewhere_without_acccheck(folder, tmp_path):
    done = python(
        *("-c", WITHOUT_ACCCHECK, folder / "replay.py", "data_fail_1.pth"),
        cwd=tmp_path,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert done.returncode == 1, done.stderr
    assert "before.py: agrees" in done.stdout
    assert "after.py: MISMATCH: gradient of l_x_" in done.stdout


def test_a_corrected_graph_agrees_and_a_broken_one_cannot_run(folder):
    source = (folder / "after.py").read_text()
    (folder / "after.py").write_text(source.replace("aten.tan.default", "aten.cos.default"))
    assert graph_replay.main(folder, []) == 0
    (folder / "after.py").write_text(source.replace("aten.tan.default", "aten.no_such_op"))
    with pytest.raises(InputError, match=r"after\.py raises .*no_such_op"):
        graph_replay.main(folder, [])


def test_wrong_generated_code_is_replayed_from_its_saved_results(tmp_path, capsys):
    def tamper(outputs, _, is_backward):
        return [v if v is None else v + 1 for v in outputs] if is_backward else outputs

    assert graph_replay.main(dumped(without_codegen(tamper), tmp_path), []) == 1
    assert "generated code: MISMATCH" in capsys.readouterr().out


def test_a_dump_loads_with_every_stage(folder):
    dump = GraphDump.load(folder)
    arguments, (label,) = dump.snapshot.arguments, dump.facts["labels"]
    for stage, trace in dump.traces.items():
        saved = dump.snapshot.actual if stage in ("post_grad", "after") else dump.snapshot.expected
        torch.testing.assert_close(trace.run(arguments)[label], saved[0])
    assert len(dump.traces) == 8
    step = first_divergence(dump.traces["eager"], dump.traces["after"], arguments, label)
    assert step.origin.backward and "test_graph_dump.py" in step.origin.source


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:50], "damaged"),
        (lambda text: json.dumps({"format": 99}), "format"),
        (lambda text: text.replace("aten.tan.default", "aten.gone.default"), "aten.gone.default"),
        (lambda text: text.replace('"steps"', '"stops"'), "damaged"),
    ],
)
def test_a_bad_dump_is_refused_with_the_cause(folder, edit, message):
    index = folder / "graphs.json"
    index.write_text(edit(index.read_text()))
    with pytest.raises(InputError, match=message):
        GraphDump.load(folder)
    with pytest.raises(InputError, match=message):
        graph_replay.main(folder, [])


@pytest.mark.parametrize(
    ("error", "said"),
    [(InputError("no such file"), "no such file"), (KeyError("graph"), "KeyError: 'graph'")],
)
def test_whatever_a_script_raises_ends_it_with_the_cause_and_status_2(
    error, said, monkeypatch, capsys
):
    monkeypatch.setattr(InputError, "__module__", "replay_support.base.errors")
    script = {"__name__": "imported"}
    exec(PREAMBLE, script)
    with pytest.raises(SystemExit, match="2"):
        script["cannot_run"](type(error), error, None)
    assert capsys.readouterr().err == f"cannot run: {said}\n"


def test_a_difference_that_cannot_be_judged_is_not_agreement(folder, monkeypatch, capsys):
    undecided = Comparison(undecided="it differs from eager by 0.25")
    monkeypatch.setattr(graph_replay, "compare", lambda *_: undecided)
    assert graph_replay.main(folder, []) == 2
    said = capsys.readouterr().out
    assert "after.py: UNDECIDED: it differs from eager by 0.25" in said and "agrees" not in said
