"""What follows a failed verdict stays within the caps on disk and memory."""

import dataclasses
from unittest import mock

import pytest
import torch

from acccheck.dumps import RunFolder, support_bytes
from acccheck.kernel_check.schedule import KernelCheck
from acccheck.snapshot import Snapshot
from acccheck.verdict import Judge
from tests.backends import on_triton
from tests.harness import checked, edited_wrappers, relu_bug


def failure_of(backend, **settings):
    with relu_bug():
        report, _ = checked(torch.relu, torch.randn(5000, device=backend.device), **settings)
    (failure,) = report.failures
    return failure, Snapshot.load(report.folder / failure.snapshot)


@on_triton
def test_results_are_left_out_of_a_dump_before_the_dump_is(backend):
    def has_room(_, size):
        """For the dump's code, and then for 50 KB of tensors."""
        return size >= support_bytes() or size < 50_000

    with mock.patch.object(RunFolder, "has_room", has_room):
        _, snapshot = failure_of(backend)
    assert snapshot.size == 40_000 and not snapshot.expected and snapshot.worst
    x, _ = snapshot.arguments.values()
    assert torch.equal(snapshot.actual[0], x + 1)


@on_triton
@pytest.mark.parametrize(("cap", "repeatable"), [("30KB", None), ("50KB", True)])
def test_a_verdict_without_tensors_is_told_in_full(backend, cap, repeatable):
    def bare(judge, *operands, call=Judge.__call__):
        verdict = call(Judge(judge.reference), *operands)
        return dataclasses.replace(verdict, expected=(), masks=(None,) * len(verdict.mismatches))

    with mock.patch.object(Judge, "__call__", bare):
        failure, snapshot = failure_of(backend, max_memory=cap)
    assert failure.culprit == "aten.relu.default" and not snapshot.expected
    assert failure.details["pattern"].startswith("every element")
    assert failure.details["repeatable"] is repeatable


@on_triton
@pytest.mark.parametrize("value", [0, 1])
def test_a_missing_integer_store_is_found_though_the_inputs_are_too_large_to_copy(backend, value):
    x = torch.zeros(12, 4096, device=backend.device)
    x[:, value] = 1
    with (
        edited_wrappers(lambda source: source.replace("xindex < xnumel", "xindex < xnumel - 1")),
        mock.patch.object(KernelCheck, "memory_cap", x.nbytes),
    ):
        report, _ = checked(lambda x: x.argmax(1), x)
    (failure,) = report.failures
    assert failure.mismatches[0]["mismatched"] == 1
