"""Which calls go past a CUDA graph tree. `test_cuda.py` has the trees themselves."""

import sys
from unittest import mock

import pytest
import torch

import acccheck
from acccheck.kernel_check import sampling


def steps(count, monkeypatch, *, share, compared=()):
    """For each step of a forward and a backward, whether each of them ran as Python."""
    clock = [0.0]
    monkeypatch.setattr(sampling, "perf_counter", lambda: clock[0])

    def launch(cost):
        clock[0] += cost
        return [torch.ones(1)]

    sampler, found = sampling.ReplaySampler(share), []
    for step in range(count):
        found.append([])
        for function in ("forward", "backward"):
            is_forward = function == "forward"
            direct = sampler.chooses(function, step, is_forward, is_forward and step in compared)
            found[-1].append(direct)
            sampler.run(launch, 10.0) if direct else launch(1.0)
    return found


def test_steps_keep_being_sampled_at_the_budgets_cost(monkeypatch):
    calls = sum(map(sum, steps(4000, monkeypatch, share=0.05)))
    assert 0.04 < 10 * calls / (8000 - calls) < 0.06


def test_a_backward_runs_as_python_whenever_its_forward_did(monkeypatch):
    assert [True, False] not in steps(4000, monkeypatch, share=0.05)
    found = steps(9, monkeypatch, share=0.0, compared=[5])
    assert [step for step, calls in enumerate(found) if calls == [True, True]] == [0, 5]


@pytest.mark.cuda
def test_a_capture_by_the_program_leaves_the_run_partial_and_names_the_switch(capsys):
    x = torch.linspace(-1, 1, 8, device="cuda")
    with acccheck.checking(fallback="all") as report:
        compiled = torch.compile(torch.relu)
        compiled(x)
        with (
            torch.cuda.graph(torch.cuda.CUDAGraph()),
            mock.patch.dict(sys.modules, vllm=mock.Mock()),
        ):
            compiled(x)
    assert report.conclusion == "partial"
    assert "cudagraph_mode=NONE" in str(report)
    assert "ACCCHECK_FALLBACK DOES NOT APPLY" in capsys.readouterr().err
