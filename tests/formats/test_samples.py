"""What a release stored opens in every later one. Never regenerate a sample; add a new folder.

The samples are of `relu(x.t() * 2)` with Inductor's planted relu bug, on both backends and under
ACCCHECK=dump, and of an `index_put` that a pass gets wrong. A dump's scripts are left out: they
need only the support files beside them.
"""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from acccheck import cli
from acccheck.base import dump_files, formats
from acccheck.dumps import graph_dump, kernel_dump
from acccheck.dumps.kernel_dump import write_dump
from acccheck.graph_check.values import Catalogue
from acccheck.replay.graph_replay import GraphDump
from acccheck.report.records import REPORT_FILE
from acccheck.report.results import Report
from acccheck.snapshot import Snapshot
from acccheck.workflows.minimize import starts
from acccheck.workflows.sweep import Cell, CellResult, Status, SweepState
from tests.harness import python

SAMPLES = Path(__file__).with_name("format_1")
X = torch.arange(-3.0, 3.0).view(3, 2)
KERNELS = {"cpp": "cpp_fused_mul_relu_t_0", "triton": "triton_poi_fused_mul_relu_t_0"}
GRAPH = SAMPLES / "cpp" / "graph_graph_bug_1_0_post_grad"


def holds(loaded, stored):
    """Everything that was stored is there. A later release may add to it."""
    if isinstance(stored, dict):
        return all(key in loaded and holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


def content(path):
    return {key: value for key, value in json.loads(path.read_text()).items() if key != "format"}


@pytest.mark.parametrize(("run", "status"), [("cpp", 1), ("triton", 1), ("dump", 0)])
def test_a_report_opens_whole(run, status, tmp_path):
    path = SAMPLES / run / REPORT_FILE
    dataclasses.replace(Report.load(path), folder=None).save(tmp_path)
    assert holds(content(tmp_path / REPORT_FILE), content(path))
    assert cli.main(["report", str(SAMPLES / run)]) == status


@pytest.mark.parametrize("backend", KERNELS)
def test_a_kernels_folder_opens_whole(backend):
    folder = SAMPLES / backend / KERNELS[backend]
    snapshot = Snapshot.load(folder / "data_fail_1.pth")
    assert (snapshot.name, snapshot.invocation) == (KERNELS[backend], 1)
    assert (snapshot.arguments["s77"], snapshot.arguments["s27"]) == (3, 2)
    assert torch.equal(snapshot.arguments["arg2_1"], X)
    assert snapshot.arguments["buf0"].stride() == (1, 2)
    assert torch.equal(snapshot.actual[0], X.t() * 2 + 1)
    assert torch.equal(snapshot.expected[0], (X.t() * 2).relu())
    assert holds(
        json.loads(formats.to_json(kernel_dump.read(folder))),
        content(folder / dump_files.UNIT),
    )
    assert len(graph_dump.load(folder).spec.ops) == 3
    assert starts.FailureCase(folder, None).starts


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux")
def test_a_stored_kernel_still_shows_its_bug(tmp_path):
    folder = shutil.copytree(SAMPLES / "triton" / KERNELS["triton"], tmp_path / "kernel")
    write_dump(folder, kernel_dump.read(folder))
    replay = python(folder / dump_files.SCRIPT)
    assert (replay.returncode, "Mismatched: 6/6" in replay.stdout) == (1, True), replay.stderr


def test_a_graphs_folder_opens_whole():
    stored = GraphDump.load(GRAPH)
    assert stored.facts == content(GRAPH / "graphs.json")["facts"]
    assert stored.traces.keys() == content(GRAPH / "graphs.json")["traces"].keys()
    assert torch.ops.aten.index_put_.default in [step.op for step in stored.traces["after"].steps]
    assert torch.equal(stored.snapshot.arguments["l_x_"], X)
    assert torch.equal(stored.snapshot.expected[0], (X + 1)[[2, 0, 1]])
    assert starts.FailureCase(GRAPH, None).starts


def test_dumped_values_open_whole(tmp_path, capsys):
    values = SAMPLES / "dump" / "values_kernel_bug_0_0"
    assert holds(
        json.loads(formats.to_json(Catalogue.load(values))), content(values / "values.json")
    )
    first = Snapshot.load(SAMPLES / "dump" / KERNELS["triton"] / dump_files.FIRST_LAUNCH)
    assert torch.equal(first.arguments["arg2_1"], X)
    copy = str(shutil.copytree(SAMPLES / "dump", tmp_path / "dump"))
    assert cli.main(["compare", copy, "--stages", "eager", "post_grad"]) == 0
    assert cli.main(["compare", copy, "--stages", "eager", "code"]) == 1
    assert "model.py:9" in capsys.readouterr().out


def test_a_sweep_resumes(tmp_path):
    state = SweepState(Path(shutil.copy(SAMPLES / "sweep.jsonl", tmp_path)), {"torch": "2.13.0"})
    assert state.outcomes == {
        Cell("neg", "float32", "strided"): CellResult(Status.PASS),
        Cell("relu", "float32", "dynamic"): CellResult(
            Status.FAIL, "6 of 6 elements wrong", "evidence/relu"
        ),
    }
