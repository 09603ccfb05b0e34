"""What only the interpreter's watch shows, on CPU tensors and on a `cuda` device."""

import pytest
import torch

import acccheck
from acccheck.base import launch_watch
from tests.backends import CUDA, INTERPRETER, on, on_triton


def row_sums(fault=None, device="cpu"):
    import triton
    import triton.language as tl

    @triton.autotune([triton.Config({"BLOCK": n}) for n in (512, 256)], key=[])
    @triton.jit
    def kernel(x_ptr, sums_ptr, stride, width, FAULT: tl.constexpr, BLOCK: tl.constexpr):
        row = tl.program_id(0)
        start = row * stride if FAULT == "wraps" else row.to(tl.int64) * stride
        total = tl.zeros((BLOCK,), tl.float32)
        for first in range(0, width, 512 if FAULT == "config" else BLOCK):
            columns = first + tl.arange(0, BLOCK)
            inside = columns <= width if FAULT == "strays" else columns < width
            total += tl.load(x_ptr + start + columns, inside, 0.0)
        tl.store(sums_ptr + (row % 8 if FAULT == "races" else row), tl.sum(total))

    def launch(x):
        assert x.stride(1) == 1
        sums = x.new_empty(len(x))
        kernel[(len(x),)](x, sums, x.stride(0), x.size(1), fault)
        return sums

    torch.manual_seed(0)
    return launch, lambda x: x.sum(1), (torch.randn(3, 16, device=device),)


@on_triton
def test_a_right_kernel_passes_beyond_its_blocks_under_each_config(backend):
    report = acccheck.assert_matches(*row_sums(device=backend.device), fixed=["x.size(0)"])
    passed = [trial for trial, outcome, _ in report.trials if outcome == "passed"]
    assert any(trial.get("x.size(1)", 0) > 512 for trial in passed)
    assert "Refused by the kernel: x transposed in memory" in str(report)


@on_triton
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("strays", ["goes outside its tensors, on the example", "x_ptr", "tl.load("]),
        ("races", ["has a race, with x.size(0) = 9, not 3", "tl.store("]),
        ("config", ["autotune config 1", "x.size(1) = 257, not 16", "Last written by"]),
    ],
)
def test_a_fault_is_explained(backend, fault, words):
    if backend is CUDA and not launch_watch.is_served.is_set():
        pytest.skip("a GPU does not show accesses")
    fixed = ["x.size(0)"] if fault == "config" else []
    with pytest.raises(acccheck.AccuracyError) as raised:
        acccheck.assert_matches(*row_sums(fault, backend.device), fixed=fixed)
    assert all(phrase in str(raised.value) for phrase in words), raised.value


@on(INTERPRETER)
def test_an_offset_that_wraps_is_found_without_the_memory(backend):
    with pytest.raises(acccheck.AccuracyError, match="32-bit offset wrapped"):
        acccheck.assert_matches(*row_sums("wraps"), vary=["layouts"])
