import pytest
import torch

from acccheck.workflows.sweep import Cell, catalogue
from acccheck.workflows.sweep.catalogue import FAMILIES, OPS


def eager(op, dtype, layout, **options):
    torch.manual_seed(0)
    return catalogue.fused(
        OPS[op], catalogue.arguments(Cell(op, dtype, layout), "cpu", 0, **options)
    )


def test_there_are_enough_ops_and_no_name_is_used_twice():
    assert len(OPS) == sum(map(len, FAMILIES.values())) >= 150
    assert not OPS.keys() & FAMILIES.keys()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_op_runs_in_eager_at_both_sizes_and_shows_finite_numbers(family):
    """A mistake in the catalogue would otherwise read as "unsupported"."""
    for op in FAMILIES[family]:
        dtype = "int64" if op.startswith("bitwise") or op == "gcd" else "float32"
        for outputs in (eager(op, dtype, "strided"), eager(op, dtype, "dynamic", second_call=True)):
            assert outputs[0].isfinite().float().mean() > 0.4, op


@pytest.mark.parametrize("op", ["addcmul", "prelu", "mul_0d", "index_put"])
def test_strided_operands_differ_in_layout_alone(op):
    plain, strided = (
        catalogue.arguments(Cell(op, "float32", layout), "cpu", 0)
        for layout in ("contiguous", "strided")
    )
    torch.testing.assert_close(plain, strided, rtol=0, atol=0)
    assert all(x.storage_offset() or not x.is_contiguous() for x in strided)
