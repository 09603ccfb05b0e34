"""Which sizes change together, as the reference shows, and which values an argument may take."""

import pytest
import torch
import torch.nn.functional as F

from acccheck.trials.call import PairedCall
from acccheck.trials.example import Domain, Example


def dimensions(reference, *shapes, numbers=()):
    args = [*(torch.randn(shape) for shape in shapes), *numbers]
    call = PairedCall((reference, reference), args, {})
    return {
        (tuple((list(call.tensors).index(axis.tensor), axis.dim) for axis in own.axes), own.step)
        for own in Example(call).dimensions.values()
    }


def axes(text, step=1):
    """Such as "01 10", for dimension 1 of tensor 0 and dimension 0 of tensor 1."""
    return tuple((int(at), int(dim)) for at, dim in text.split()), step


def rotary(x, cos):
    return x[:, : cos.size(1)] * cos + x[:, cos.size(1) :]


@pytest.mark.parametrize(
    ("reference", "shapes", "expected"),
    [
        (torch.mm, [(8, 8), (8, 8)], [axes("00"), axes("11"), axes("01 10")]),
        (F.scaled_dot_product_attention, [(8, 8)] * 3, [axes("00 10 20"), axes("01 11 21")]),
        (rotary, [(3, 8), (3, 4)], [axes("00 10"), axes("01 11", 2)]),
        (lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), [(3, 8)], [axes("00"), axes("01", 2)]),
        (lambda box: box[:, 2] - box[:, 0], [(3, 4)], [axes("00")]),
        (torch.mul, [(3, 4), (3, 1)], [axes("00 10"), axes("01")]),
    ],
)
def test_dimensions(reference, shapes, expected):
    assert dimensions(reference, *shapes) == set(expected)


def test_a_number_that_equals_a_size_by_chance_does_not_fix_it():
    assert axes("00") in dimensions(torch.softmax, (2, 3, 5), numbers=[2])


def generator():
    return torch.Generator().manual_seed(0)


def noise(*shape):
    return torch.randn(shape, generator=generator())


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
    values = Domain(example, (), None, False).draw((7, 24), "fresh", generator(), ())
    assert values.shape == (7, 24) and holds(values)


def test_integers_stay_within_the_sizes_that_limit_them():
    def drawn(example, size, bound=None, is_distinct=False):
        domain = Domain(torch.tensor(example), [24], bound, is_distinct)
        return domain.draw((4,), "fresh", generator(), [(24, size)]).tolist()

    assert max(drawn([3, 20, 7, 9], 5, bound=24)) == 4
    assert drawn([0, 6, 12, 24], 48) == [0, 12, 24, 48]
    assert set(drawn([24, 5, 9, 2], 3)) <= {1, 2, 3}
    with pytest.raises(ValueError, match="too few distinct"):
        drawn([3, 20, 7, 9], 3, bound=24, is_distinct=True)
