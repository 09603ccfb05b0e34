"""Two gloo ranks on one machine, which meet through a file and talk over the loopback."""

import contextlib
import datetime
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives
from torch import nn
from torch._inductor import config

import acccheck
from acccheck import cli
from acccheck.report.records import REPORT_FILE
from acccheck.report.results import Report
from tests.forks import needs_fork, program
from tests.harness import cold_cache, python, relu_bug, reports_below

pytestmark = [needs_fork, pytest.mark.skipif(not dist.is_available(), reason="needs gloo")]

STEPS = 3
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return torch.relu(self.linear(x)).sin()


@contextlib.contextmanager
def joined(rank):
    # A hang ends as an error.
    patience = datetime.timedelta(minutes=3)
    meeting = Path("store").absolute().as_uri()
    dist.init_process_group("gloo", meeting, patience, world_size=2, rank=rank)
    torch.manual_seed(rank)
    yield
    dist.destroy_process_group()


def _as_rank(rank, name):
    with joined(rank):
        globals()[name](rank)


def launch(name):
    """With no RANK in the environment, as under `torch.multiprocessing`."""
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_as_rank, args=(rank, name)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    print([process.exitcode for process in ranks])


def job(function, folder, **environment):
    (folder / "store").unlink(missing_ok=True)
    return program(launch, function.__name__, cwd=folder, **LOOPBACK, **environment)


def by_rank(folder):
    reports = [Report.load(path / REPORT_FILE) for path, _ in reports_below(folder / "out")]
    assert all(report.folder.name.endswith(f"_rank{report.rank}") for report in reports)
    assert all(report.environment["world_size"] == 2 for report in reports)
    assert len({report.rank for report in reports}) == len(reports)
    return {report.rank: report for report in reports}


def generated(report):
    return [kernel for kernel in report.kernels if kernel.backend != "extern"]


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


def train(model, rank):
    torch.manual_seed(rank)
    for _ in range(STEPS):
        model(torch.randn(4, 8)).sum().backward()


def data_parallel(rank):
    """With a bucket for each layer, so that Dynamo splits the graph."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 100
    model = nn.parallel.DistributedDataParallel(Network(), bucket_cap_mb=1e-4)
    train(torch.compile(model), rank)


def sharded(rank):
    from torch.distributed.fsdp import fully_shard

    model, mesh = Network(), dist.init_device_mesh("cpu", (2,))
    for layer in model.layers:
        layer.compile()
        fully_shard(layer, mesh=mesh)
    train(fully_shard(model, mesh=mesh), rank)


@pytest.mark.parametrize("function", [data_parallel, sharded])
def test_every_launch_of_a_training_job_is_checked_on_each_rank(tmp_path, function):
    run = job(function, tmp_path)
    assert run.stdout == "[0, 0]\n", run.stderr
    reports = by_rank(tmp_path)
    assert reports.keys() == {0, 1}
    for rank, report in reports.items():
        assert not report.failures, run.stderr
        # A graph for each layer, of which only the second has a gradient for its input.
        assert len({k.graph for k in report.kernels if k.graph.startswith("backward")}) == 2
        assert all(k.passed == k.launches >= STEPS for k in generated(report)), run.stderr
        assert sum(graph.passed for graph in report.graphs) >= 2, run.stderr
        assert run.stderr.count(f"[ACC-DEBUG] [rank {rank}] Summary") == 1
    assert "please report this bug" not in run.stderr


def exchange(x):
    """In place, on a copy of an input, into a new buffer, and several at once."""
    ops, group = torch.ops._c10d_functional, dist.group.WORLD.group_name
    total = ops.wait_tensor(ops.all_reduce(x.sin(), "sum", group))
    total = total + ops.wait_tensor(ops.all_reduce(x, "sum", group))
    gathered = ops.wait_tensor(ops.all_gather_into_tensor(total.cos() + x, 2, group))
    part = ops.wait_tensor(ops.reduce_scatter_tensor(gathered.exp(), "sum", 2, group))
    first = ops.wait_tensor(ops.broadcast(part.t() * 2, 0, group))
    pair = ops.all_reduce_coalesced([first.tanh(), first.sum(0)], "sum", group)
    return ops.wait_tensor(pair[0]) * ops.wait_tensor(pair[1])


def exchanging(rank):
    if rank == 1:
        os.environ["ACCCHECK_BUDGET"] = "0%"
    compiled = torch.compile(exchange, fullgraph=True)
    for _ in range(8):
        x, start = torch.randn(4, 4), collectives_so_far()
        expected = exchange(x)
        needed = collectives_so_far() - start
        torch.testing.assert_close(compiled(x), expected)
        assert collectives_so_far() - start == 2 * needed >= 12


def test_no_collective_is_replayed_though_the_ranks_sample_differently(tmp_path):
    run = job(exchanging, tmp_path, ACCCHECK_LIBRARY="1")
    assert run.stdout == "[0, 0]\n", run.stderr
    every, sampled = (generated(by_rank(tmp_path)[rank]) for rank in range(2))
    assert {kernel.passed for kernel in every} == {8}, run.stderr
    assert all(0 < kernel.passed < kernel.launches == 8 for kernel in sampled)
    assert "FAILED" not in run.stderr
    assert "please report this bug" not in run.stderr


def counting_cache_hits(rank):
    """Rank 0 goes first. It must miss the unchecked entry, and leave one that rank 1 hits."""
    for turn in range(2):
        if turn == rank:
            tanh_alone()
        dist.barrier()
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == rank


def test_a_rank_that_is_not_chosen_is_silent_and_compiles_in_step_with_the_others(tmp_path):
    """Some of Inductor's options make ranks talk while they compile, so all need one cache key."""
    cache = cold_cache()
    assert program(tanh_alone, cwd=tmp_path, ACCCHECK="0", **cache).returncode == 0
    run = job(counting_cache_hits, tmp_path, ACCCHECK_RANKS="1", **cache)
    assert run.stdout == "[0, 0]\n", run.stderr
    assert by_rank(tmp_path).keys() == {1}
    assert "[rank 0]" not in run.stderr
    assert "NOTHING WAS CHECKED" not in run.stderr


def tanh_alone():
    torch.compile(torch.tanh)(torch.randn(4))


def in_a_block():
    with acccheck.checking(ranks="0") as report:
        tanh_alone()
    print(len(report.kernels))


@pytest.mark.parametrize(("rank", "kernels"), [("0", 1), ("1", 0)])
def test_a_block_takes_a_choice_of_ranks_too(tmp_path, rank, kernels):
    run = program(in_a_block, cwd=tmp_path, RANK=rank, WORLD_SIZE="2")
    assert run.stdout == f"{kernels}\n", run.stderr
    assert len(reports_below(tmp_path)) == run.stderr.count("Summary") == kernels


def test_a_choice_of_ranks_that_the_job_lacks_does_not_look_clean(tmp_path):
    run = program(tanh_alone, cwd=tmp_path, ACCCHECK_RANKS="2-3", RANK="0", WORLD_SIZE="2")
    assert run.stderr.count("NOTHING WAS CHECKED: ACCCHECK_RANKS names no rank") == 1, run.stderr


def wrong_on_rank_one(rank):
    """The failing rank compiles again, alone, to find the guilty op."""
    if hasattr(config.aten_distributed_optimizations, "spmd_check"):
        config.aten_distributed_optimizations.spmd_check = True
        config.reorder_for_compute_comm_overlap = True
    model = nn.parallel.DistributedDataParallel(Network())
    with relu_bug() if rank == 1 else contextlib.nullcontext():
        train(torch.compile(model), rank)
    dist.barrier()


def test_a_rank_that_raises_ends_the_job_and_every_rank_has_a_report(tmp_path, capsys):
    run = job(wrong_on_rank_one, tmp_path, ACCCHECK_ON_FAIL="raise", **cold_cache())
    assert run.stdout == "[1, 1]\n", run.stderr
    assert "AccuracyError" in run.stderr
    assert "imed out" not in run.stderr
    reports = by_rank(tmp_path)
    assert not reports[0].failures
    assert reports[1].failures[0].culprit == "aten.relu.default"
    assert cli.main(["report", str(tmp_path / "out")]) == 1
    shown = capsys.readouterr().out
    assert "Reports from 2 of 2 ranks" in shown
    assert "failed on rank 1" in shown


TORCHRUN = """\
import os
from tests import test_distributed as job

rank = int(os.environ["RANK"])
with job.joined(rank):
    job.wrong_on_rank_one(rank)
    print("finished", flush=True)
    job.dist.barrier()
"""


def test_under_torchrun_a_failure_on_one_rank_lets_all_finish_and_fails_the_job(tmp_path):
    (tmp_path / "train.py").write_text(TORCHRUN)
    run = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file,is_host=1"),
        *(f"--rdzv-endpoint={tmp_path / 'meeting'}", "train.py"),
        cwd=tmp_path,
        PYTHONPATH=str(Path(__file__).parent.parent),
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        ACCCHECK="1",
        ACCCHECK_DIR="out",
        ACCCHECK_INTERPRET="1",
        ACCCHECK_ON_FAIL="exit",
        **LOOPBACK,
        **cold_cache(),
    )
    assert (run.returncode, run.stdout.count("finished")) == (1, 2), run.stderr
    reports = by_rank(tmp_path)
    assert (bool(reports[0].failures), bool(reports[1].failures)) == (False, True)
    assert "For what others did: acccheck report out" in run.stderr
    assert "NOTHING WAS CHECKED" not in run.stderr
