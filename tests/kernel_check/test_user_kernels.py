import contextlib
from unittest import mock

import pytest
import torch

import acccheck
from acccheck.reference import registry
from tests.backends import on_triton
from tests.harness import python


@contextlib.contextmanager
def doubling(device):
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target, count, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(target + places, tl.load(source + places, places < count) * 2, places < count)

    def fn(x):
        y = torch.empty_like(x)
        double[(4,)](x.sin(), y, x.numel(), BLOCK=16)
        return y.cos()

    def run():
        with acccheck.checking() as report:
            torch.compile(fn)(torch.randn(50, device=device))
        (record,) = (kernel for kernel in report.kernels if kernel.name.startswith("double"))
        assert sum(kernel.passed for kernel in report.kernels if kernel is not record) == 2
        return report, record

    with mock.patch.dict(registry._references):
        yield double, run


@on_triton
def test_without_a_reference_it_is_skipped_with_advice(backend):
    with doubling(backend.device) as (_, run):
        _, record = run()
    (reason,) = record.skip_reasons
    assert "acccheck.register_reference" in reason


@on_triton
def test_with_a_reference_it_is_checked(backend):
    with doubling(backend.device) as (kernel, run):
        acccheck.register_reference(kernel, lambda source, target: target.copy_(source + source))
        _, record = run()
    assert (record.passed, record.launches) == (1, 1)


@on_triton
def test_a_disagreement_fails_and_replays(backend):
    with doubling(backend.device) as (kernel, run):

        @acccheck.register_reference(kernel)
        def triple(source, target, count):
            target[:count] = source * 3

        report, record = run()
    assert record.failed == 1
    replay = python(report.folder / report.failures[0].script)
    assert replay.returncode == 1, replay.stderr


def test_what_is_no_kernel_is_refused():
    with pytest.raises(TypeError, match="expected a Triton kernel or its name"):
        acccheck.register_reference(3, print)
