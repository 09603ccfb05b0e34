import pytest
import torch

from acccheck.trials import DISTRIBUTIONS, LAYOUTS, draw, laid_out


def generator():
    return torch.Generator().manual_seed(0)


def noise(*shape):
    return torch.randn(shape, generator=generator())


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float8_e5m2, torch.complex64, torch.uint8, torch.bool]
)
def test_every_distribution_suits_every_dtype(dtype):
    for name in DISTRIBUTIONS:
        drawn = draw(name, 50, dtype, generator())
        assert (drawn.shape, drawn.dtype) == ((50,), dtype)
        assert name in ("inf", "nan") or drawn.to(torch.complex128).isfinite().all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_keeps_the_values(layout):
    tensor = noise(3, 4, 5, 6)
    copy = laid_out(tensor, layout)
    assert copy.equal(tensor) and not copy.is_contiguous()
