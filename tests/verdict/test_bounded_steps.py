"""A step whose result is known only to within a radius, in every kind of replay."""

import pytest
import torch

from acccheck.trace.ops import OpKind
from acccheck.trace.record import record
from acccheck.verdict.estimate import Estimate
from acccheck.verdict.fast_path import BandProgram
from acccheck.verdict.jitter import Jitter, Signs


def within(center, radius):
    return center


def bounded_tape(inputs, factor):
    """The tape of `within(center, radius) * factor`."""

    def reference(center, radius):
        total = center + radius
        return (total if factor == 1 else total * factor,)

    tape = record(reference, inputs)[1]
    step = tape.steps[0]
    step.op, step.name, step.kind = within, "within", OpKind.BOUNDED
    return tape


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("factor", [1, 2])
def test_the_radius_is_the_error(dtype, factor):
    center, radius = inputs = [torch.randn(64, dtype=dtype), torch.rand(64, dtype=dtype) + 0.1]
    tape = bounded_tape(inputs, factor)

    def bands(*given):
        return Estimate(tape, given, ()).bands(), []

    (band,), _ = bands(*inputs)
    torch.testing.assert_close(band.absolute, radius * factor)
    for pair in range(3):
        (moved,) = Jitter(tape, inputs, torch.float64, Signs(tape), pair, 1).run()
        torch.testing.assert_close((moved / factor - center).abs().to(dtype), radius)
    program = BandProgram.generated(tape, inputs, bands)
    assert program.fit([center, radius * 2], [(center + 1.9 * radius) * factor])
    assert not program.fit([center, radius * 2], [(center + 2.1 * radius) * factor])
