"""Compiling as serving engines do: saved artifacts, and the modes of torch.compile."""

import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import CompiledArtifact, config, standalone_compile
from torch._inductor.utils import fresh_cache
from torch.fx.experimental.proxy_tensor import make_fx

import acccheck
from tests.forks import needs_fork, program
from tests.harness import (
    assert_all_checked,
    checked,
    edited_wrappers,
    generated,
    relu_bug,
    reports_below,
    uncached,
    wrappers,
)

FORMATS = ("binary", "unpacked", "aot", "caches")
OFF = {"ACCCHECK": "0"}


def wrong(x):
    return (torch.relu(x.sin()),)


def sample():
    return torch.linspace(-1, 1, 8)


def save():
    # On torch 2.11, tuning at compile time emits invalid Python for Triton kernels on a CPU.
    patches = {"triton.autotune_at_compile_time": torch.__version__ >= (2, 12)}
    for format in FORMATS:
        with fresh_cache(), relu_bug():
            if format == "caches":
                torch.compile(wrong)(sample())
                Path(format).write_bytes(torch.compiler.save_cache_artifacts()[0])
                continue
            artifact = standalone_compile(
                make_fx(wrong)(sample()),
                [sample()],
                dynamic_shapes="from_example_inputs",
                options={"config_patches": patches},
                aot=format == "aot",
            )
            artifact.save(path=format, format="unpacked" if format == "unpacked" else "binary")


def load(folder, formats, absent=False):
    """Prints, for each artifact, what came of its first call."""
    if absent:
        from acccheck.hooks import compile_fx

        compile_fx.uninstall()
        sys.modules["acccheck.runtime"] = None  # all that a wrapper imports; the interpreter stays
    for format in formats:
        path = Path(folder, format)
        with fresh_cache(), relu_bug():
            if format == "caches":
                torch.compiler.load_cache_artifacts(path.read_bytes())
                compiled = torch.compile(wrong)
            else:
                stored = "unpacked" if format == "unpacked" else "binary"
                compiled = CompiledArtifact.load(path=str(path), format=stored)
            try:
                torch.testing.assert_close(compiled(sample())[0], sample().sin() + 1)
                print(format, "ran")
            except acccheck.AccuracyError:
                print(format, "raised")
    print("compiled", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"] > 0)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {switch: tmp_path_factory.mktemp("artifacts") for switch in "01"}
    for switch, folder in folders.items():
        run = program(save, cwd=folder, ACCCHECK=switch, ACCCHECK_MAX_SNAPSHOTS="0")
        assert run.returncode == 0, run.stderr
        assert "please report this bug" not in run.stderr
    return {switch: str(folder) for switch, folder in folders.items()}


def said(outcome, formats=FORMATS):
    return "".join(f"{format} {outcome}\n" for format in formats) + "compiled False\n"


@needs_fork
def test_an_artifact_saved_with_checking_on_is_checked_where_it_is_loaded(saved, tmp_path):
    run = program(load, saved["1"], FORMATS, cwd=tmp_path, ACCCHECK_ON_FAIL="raise")
    assert run.stdout == said("raised"), run.stderr
    ((folder, report),) = reports_below(tmp_path / "out")
    assert sum(kernel["failed"] for kernel in report["kernels"]) == len(FORMATS)
    assert all((folder / failure["snapshot"]).exists() for failure in report["failures"])


@needs_fork
@pytest.mark.parametrize("absent", [False, True], ids=["off", "absent"])
def test_an_artifact_saved_with_checking_on_runs_in_silence_without_it(saved, tmp_path, absent):
    formats = FORMATS[:-1]
    run = program(load, saved["1"], formats, absent, cwd=tmp_path, **OFF)
    assert run.stdout == said("ran", formats), run.stderr
    assert "ACC-DEBUG" not in run.stderr
    assert not list(tmp_path.iterdir())


@needs_fork
def test_an_artifact_saved_with_checking_off_says_that_it_is_not_checked(saved, tmp_path):
    formats = FORMATS[:-1]
    run = program(load, saved["0"], formats, cwd=tmp_path, ACCCHECK_ON_FAIL="raise")
    assert run.stdout == said("ran", formats), run.stderr
    assert "NONE OF ITS KERNELS IS CHECKED: compiled while checking was off" in run.stderr
    assert "NOTHING WAS CHECKED: this run says nothing about accuracy" in run.stderr


@needs_fork
@pytest.mark.parametrize(("then", "now", "outcome"), [("0", "1", "raised"), ("1", "0", "ran")])
def test_caches_saved_under_the_other_setting_are_a_miss(saved, tmp_path, then, now, outcome):
    run = program(
        load, saved[then], ["caches"], cwd=tmp_path, ACCCHECK=now, ACCCHECK_ON_FAIL="raise"
    )
    assert run.stdout == f"caches {outcome}\ncompiled True\n", run.stderr


def test_reduce_overhead_on_the_cpu_checks_every_launch():
    with acccheck.checking() as report:
        compiled = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead")
        for _ in range(4):
            compiled(sample())
    assert_all_checked(report)
    assert [kernel.launches for kernel in report.kernels] == [4]


def autotuned():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU()).eval()
    settings = config.patch(freezing=True, max_autotune_gemm_backends="CPP")
    with settings, torch.no_grad(), uncached(), wrappers() as sources:
        x = torch.randn(8, 32)
        report, _ = checked(
            lambda x: model(x).sin() + x, x, compile={"mode": "max-autotune"}, stages=True
        )
    assert "micro_gemm" in sources[0]
    return report


def test_a_frozen_gemm_template_with_an_epilogue_is_checked_under_max_autotune():
    report = autotuned()
    assert_all_checked(report)
    assert len(generated(report)) == len(report.kernels) == 1
    assert sum(graph.passed for graph in report.graphs) == 1
    with edited_wrappers(lambda source: source.replace(".sin()", ".cos()")):
        assert [failure.level for failure in autotuned().failures] == ["kernel"]
