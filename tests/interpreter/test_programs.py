import itertools
import traceback

import numpy as np
import pytest
import torch

from tests.interpreter.launching import assert_same, elementwise, launch, tl, triton


@triton.jit
def matmul(a, b, out):
    i = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + i, tl.dot(tl.load(a + i), tl.load(b + i).T))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_dot_accumulates_in_float32(dtype):
    a, b = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    out = torch.empty(16, 16)
    launch(matmul, a, b, out)
    torch.testing.assert_close(out, a.float() @ b.float().T)


@triton.jit
def count(bins, seen):
    i = tl.arange(0, 512)
    tl.store(seen + i, tl.atomic_add(bins + i % 2, 1, i < 511), i < 511)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float16], ids=str)
def test_atomic_add_serves_every_lane(dtype):
    bins, seen = torch.zeros(2, dtype=dtype), torch.zeros(512, dtype=dtype)
    launch(count, bins, seen)
    assert bins.tolist() == [256, 255]
    assert seen[::2].sort().values.tolist() == list(range(256))


def test_atomic_add_rounds_each_sum():
    bins, seen = torch.full((2,), 100, dtype=torch.bfloat16), torch.zeros(512).bfloat16()
    launch(count, bins, seen)
    assert bins.tolist() == [256, 256]  # 257 is no bfloat16.


@triton.jit
def logic(a, b):
    return ((not a > 0) and b > 0) or 1 < a < 3


def test_logical_operators_work_by_element():
    a, b = torch.cartesian_prod(torch.arange(-1, 4), torch.arange(-1, 2)).T.contiguous()
    expected = ((a <= 0) & (b > 0)) | (a == 2)
    assert_same(elementwise(logic, a, b, dtype=torch.bool), expected)


@triton.jit
def bit_sum(a, b):
    return (a > 0) + (b > 0)


def test_one_bit_sums_wrap():
    a, b = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]])
    assert elementwise(bit_sum, a, b).tolist() == [0, 1, 1, 0]


@triton.jit
def halved_counters(x):
    for i in range(-3, 0):
        x += i // 2
    return x


def test_a_loop_counter_divides_as_a_tensor():
    assert elementwise(halved_counters, torch.tensor([0])).item() == -2  # Python's would give -4.


@triton.jit
def must_be_small(x):
    tl.device_assert(x < 3, "index out of bounds")
    return x


def test_device_assert_points_at_its_line():
    from acccheck.interpreter import DeviceAssertError

    assert elementwise(must_be_small, torch.arange(3)).tolist() == [0, 1, 2]
    with pytest.raises(DeviceAssertError, match="index out of bounds") as caught:
        elementwise(must_be_small, torch.arange(4))
    frames = traceback.extract_tb(caught.tb)
    assert any(frame.line.startswith("tl.device_assert(x < 3") for frame in frames)


@triton.jit
def meet(arrived, seen, absent):
    tl.device_assert(tl.program_id(0) != absent, "a program is absent")
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < tl.num_programs(0):
        pass
    tl.store(seen + tl.program_id(0), tl.load(arrived))


def test_cooperative_programs_wait_for_each_other():
    arrived, seen = torch.zeros(1, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    launch(meet, arrived, seen, -1, grid=(4,), cooperative=True)
    assert seen.tolist() == [4] * 4


def test_a_failed_program_releases_the_others():
    arrived, seen = torch.zeros(1, dtype=torch.int32), torch.zeros(4, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="a program is absent"):
        launch(meet, arrived, seen, 2, grid=(4,), cooperative=True)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "lt", "ge", "eq", "ne"])
def test_quick_operators_agree_with_tritons_typing_rules(name):
    from acccheck import interpreter
    from acccheck.interpreter.builder import SEMANTIC, rounded, tensor

    interpreter.install()
    values = np.array([-3.5, 2**24 + 1, 2**31 - 1, 7])
    tensors = [
        tensor(rounded(values[: np.prod(shape, dtype=int)], dtype), shape)
        for dtype in (tl.int32, tl.int64, tl.float32, tl.bfloat16, tl.uint8)
        for shape in ((), (1,), (4, 1), (4,))
    ]
    for left, right in itertools.product(tensors, [*tensors, 3, 0.1, 1e-50, tl.constexpr(7)]):
        for method in filter(None, (getattr(tl.tensor, f"__{r}{name}__", 0) for r in ("", "r"))):
            with np.errstate(all="ignore"):
                try:
                    expected = method.__wrapped__(left, right, _semantic=SEMANTIC)
                except TypeError:  # a division of signed by unsigned
                    continue
                actual = method(left, right)
            assert actual.type == expected.type
            np.testing.assert_array_equal(actual.handle.data, expected.handle.data, strict=True)


@triton.jit
def methods(x):
    asm: tl.constexpr = "tanh.approx.f32 $0, $1;"
    return tl.inline_asm_elementwise(asm, "=f,f", [x.abs().sqrt()], tl.float32, True, 1).exp()


def test_math_functions_as_methods_and_as_inline_assembly():
    x = torch.linspace(-3, 3, 8)
    torch.testing.assert_close(elementwise(methods, x), x.abs().sqrt().tanh().exp())
