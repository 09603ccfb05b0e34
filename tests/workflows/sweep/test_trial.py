"""Real compilations, kept few."""

import csv
import subprocess
import sys

import torch

from acccheck.report.results import Report
from acccheck.workflows.sweep import Cell, Status, worker


def test_a_sweep_in_the_interpreter_checks_a_dynamic_graph(tmp_path):
    filters = ["--ops", "softmax,bitwise_and,dropout", "--dtypes", "bf16", "--layouts", "dynamic"]
    command = [sys.executable, "-m", "acccheck", "sweep", "--interpret", "--out", tmp_path]
    subprocess.run([*command, *filters], check=True)
    with (tmp_path / "results.csv").open(newline="") as file:
        statuses = {row["op"]: row["status"] for row in csv.DictReader(file)}
    assert statuses == {"bitwise_and": "unsupported", "softmax": "pass", "dropout": "pass"}


def test_a_wrong_cpp_kernel_fails_with_evidence(tmp_path, monkeypatch):
    from torch._inductor.codegen.cpp import CppOverrides, CppVecOverrides

    monkeypatch.setenv("ACCCHECK_STAGES", "0")
    monkeypatch.setenv("ACCCHECK_KERNELS", "none_*")  # A sweep checks every kernel regardless.
    for overrides in (CppOverrides, CppVecOverrides):
        monkeypatch.setattr(overrides, "floor", vars(overrides)["ceil"])
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        (outcome,) = worker.run([Cell("floor", "float32", "contiguous")], "cpu", 0, tmp_path)
    assert outcome.status is Status.FAIL
    assert outcome.detail.startswith("kernel cpp_fused_floor")
    assert list(tmp_path.rglob("data_fail_1.pth"))
    (path,) = tmp_path.rglob("report.json")
    assert "torch.floor(s)" in Report.load(path).failures[0].message
