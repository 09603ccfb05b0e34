"""The fast path at sizes that it has never seen."""

from unittest import mock

import pytest
import torch

from acccheck.plan import Op, Slice
from acccheck.plan.slicing import sizes_to_pin
from acccheck.verdict import Judge, judge

aten = torch.ops.aten


def slice_of(call):
    return Slice(inputs=("x",), symbols=("s0", "s1"), ops=(Op("y", call),), outputs=("y",))


def reference(x, length):
    rows = aten.view(x, [4, length])
    return (aten.div(aten.mul(aten.sin(rows), rows), aten.sum(aten.exp(rows), [1], True)),)


def launch(length):
    """The kernel rounds only at the end, and so differs from eager in bfloat16."""
    x = torch.randn(4 * length, generator=torch.Generator().manual_seed(length)).bfloat16()
    return [x, length], [reference(x.float(), length)[0].bfloat16()]


@pytest.fixture
def warm():
    found = Judge(reference, pinned=())
    for length in range(40, 50):
        assert found(*launch(length)).passed
    return found


def test_a_new_size_passes_without_a_recording(warm):
    with mock.patch.object(judge, "record", side_effect=AssertionError):
        assert all(warm(*launch(length)).passed for length in range(50, 80))


def test_a_wrong_element_fails_at_a_new_size_and_far_sizes_are_still_judged(warm):
    for length in (61, 3, 1, 5000):
        inputs, actual = launch(length)
        assert warm(inputs, actual).passed
        actual[0][-1, -1] *= 1.05
        assert not warm(inputs, actual).passed


def test_a_kernel_that_misses_a_limit_on_a_size_fails_past_that_limit():
    def limited(x, length):
        return (aten.mul(aten.sin(aten.mul(x, x)), min(length, 55)),)

    def unlimited(length):
        x = torch.rand(length).bfloat16()
        return [x, length], [((x.float() * x.float()).sin() * length).bfloat16()]

    part = slice_of("aten.mul(x, min(s0, 55))")
    pinned = Judge(limited, pinned=sizes_to_pin(part))
    assert [n for n in range(40, 65) if not pinned(*unlimited(n)).passed] == list(range(56, 65))


@pytest.mark.parametrize(
    ("call", "pinned"),
    [
        ("aten.view.default(x, [2 * s0 + 1, s1])", set()),
        ("aten.split.Tensor(x, (1 + s1) // 2)", {2}),
        ("eager.rev(x, [0])", None),
    ],
)
def test_only_sizes_that_are_added_and_multiplied_may_vary(call, pinned):
    assert sizes_to_pin(slice_of(call)) == pinned
