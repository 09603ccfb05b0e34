import pytest
import torch

from acccheck.trials.layouts import LAYOUTS, laid_out
from acccheck.trials.values import DISTRIBUTIONS, Domain, draw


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


def ones(values):
    return torch.allclose(values, torch.ones_like(values))


@pytest.mark.parametrize(
    ("example", "holds"),
    [
        (noise(4, 16).softmax(1).bfloat16(), lambda x: ones(x.sum(1)) and (x > 0).all()),
        (noise(4, 16).log_softmax(1), lambda x: ones(x.exp().sum(1))),
        (torch.nn.functional.normalize(noise(4, 16)), lambda x: ones(x.norm(dim=1))),
        (noise(4, 16).sigmoid(), lambda x: ((x > 0) & (x < 1)).all()),
        (-noise(4, 16).abs().cumsum(1), lambda x: (x.diff() <= 0).all()),
        (noise(4, 8).cos().repeat(1, 2), lambda x: x[:, :12].equal(x[:, 12:])),
        (torch.ones(4, 16), lambda x: len(x.unique()) > 100 and (x > 0).all()),
        (noise(4, 16).argsort(), lambda x: x.sort().values.diff().all()),
    ],
)
def test_new_values_keep_what_a_kernel_may_rely_on(example, holds):
    values = Domain(example).draw((7, 24), "fresh", generator())
    assert values.shape == (7, 24) and holds(values)


def test_integers_stay_within_the_sizes_that_limit_them():
    def drawn(example, size, **facts):
        domain = Domain(torch.tensor(example), [24], **facts)
        return domain.draw((4,), "fresh", generator(), [(24, size)]).tolist()

    assert max(drawn([3, 20, 7, 9], 5, bound=24)) == 4
    assert drawn([0, 6, 12, 24], 48) == [0, 12, 24, 48]
    assert set(drawn([24, 5, 9, 2], 3)) <= {1, 2, 3}
    with pytest.raises(ValueError, match="too few distinct"):
        drawn([3, 20, 7, 9], 3, bound=24, is_distinct=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_keeps_the_values(layout):
    tensor = noise(3, 4, 5, 6)
    copy = laid_out(tensor, layout)
    assert copy.equal(tensor) and not copy.is_contiguous()
