import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from acccheck.reference import rng

# The known answers of Random123 (kat_vectors) for philox4x32 with 10 rounds.
VECTORS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]
SEED = torch.tensor(-987654321987654321)
GROUPED = """
    x0 = xindex
    x1 = xindex % 7
    tmp1 = {index}
    tmp2 = triton_helpers.rand4x(tmp0, (tmp1).to(tl.uint32), XBLOCK)
"""
ALIGNED = (
    "triton_helpers.rand_eager_kernel(tmp0, tmp1+(((tmp2).to(tl.uint32))//(((4)*(270336)))*(4//4)),"
    " (((tmp2).to(tl.uint32))%(((4)*(270336)))), VEC=4)"
)


@pytest.mark.parametrize(("counter", "key", "answer"), VECTORS)
def test_philox_gives_the_known_answers(counter, key, answer):
    words = rng.philox(torch.tensor(key).unbind(), torch.tensor(counter).unbind())
    assert [word.item() for word in words] == answer


@pytest.mark.parametrize(
    ("backend", "source", "generator"),
    [
        ("cpp", "auto tmp2 = randn_cpu(tmp0, tmp1);", "cpp"),
        ("cpp", "auto tmp2 = new_generator(tmp0, tmp1);", None),
        ("triton", "tl.rand(tmp0, (tmp1).to(tl.uint32))", "triton"),
        ("triton", "triton_helpers.randint64(tmp0, tmp1, tmp2, tmp3)", "triton"),
        ("triton", GROUPED.format(index="x0"), "triton-4x"),
        ("triton", GROUPED.format(index="(x0).to(tl.int32)"), "triton-4x"),
        ("triton", GROUPED.format(index="x1"), None),
        ("triton", ALIGNED, "triton-aligned:270336"),
        ("triton", "triton_helpers.rand8x(tmp0, tmp1)", None),
        ("extern", "tl.rand(tmp0, tmp1)", None),
    ],
)
def test_the_source_names_the_generator(backend, source, generator):
    assert rng.generator_for(backend, source) == generator


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-7, 12), (0, 2**63 - 1), (-(2**63), 2**63 - 1)])
def test_integers_take_the_remainder_of_an_unsigned_number(low, high):
    zero = torch.tensor(0)
    words = rng.philox((SEED & 0xFFFFFFFF, zero), (torch.arange(50), zero, zero, zero))
    pairs = zip(words[0].tolist(), words[1].tolist(), strict=True)
    expected = [(a | b << 32) % (high - low) + low for a, b in pairs]
    assert rng.integers(low, high, [50], SEED, "cpp").tolist() == expected


def test_a_long_draw_goes_on_where_a_short_one_would_start():
    long = rng.uniform([3, 25_000], SEED, "triton", None)
    assert torch.equal(long[2], rng.uniform([25_000], SEED, "triton", None, 50_000))
    assert rng.uniform([0, 3], SEED, "triton", None).shape == (0, 3)


def test_uniform_numbers_ignore_noise_and_leave_the_global_generator_alone():
    class Noisy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 1.001 if func is torch.ops.aten.mul.Tensor else result

    state, plain = torch.get_rng_state(), rng.uniform([9], SEED, "cpp", None)
    with Noisy():
        noisy = rng.uniform([9], SEED, "cpp", None)
    assert torch.equal(noisy, plain)
    assert torch.equal(state, torch.get_rng_state())


def test_an_unknown_generator_is_named():
    with pytest.raises(ValueError, match="unknown random generator 'xorshift'"):
        rng.uniform([1], SEED, "xorshift", None)
