import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from acccheck.reference import eager
from tests.reference import programs


@pytest.fixture(scope="module")
def triton_results(tmp_path_factory):
    path = tmp_path_factory.mktemp("triton") / "results.pth"
    subprocess.run(
        [sys.executable, "-m", "tests.reference.programs", path],
        env={**os.environ, "ACCCHECK_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    return torch.load(path, weights_only=True)


def assert_agree(results):
    for name, (actual, expected) in results.items():
        slack = 2e-6 if name in programs.ROUNDED else 0
        torch.testing.assert_close(
            actual,
            expected,
            rtol=slack,
            atol=slack,
            equal_nan=True,
            msg=lambda m, n=name: f"{n}: {m}",
        )
    assert results["stride_order"][1].stride() == (1, 6)


def test_replacements_agree_with_the_cpp_kernels():
    assert_agree(programs.run_prims("cpp"))


def test_replacements_agree_with_the_triton_kernels(triton_results):
    assert_agree(triton_results["prims"])


def test_scan_agrees_with_its_kernel(triton_results):
    torch.testing.assert_close(*map(list, triton_results["scan"]))


@pytest.mark.parametrize("block", [2, 16])
def test_cuda_generators_agree_with_their_helpers(triton_results, block):
    if not triton_results["4x"]:
        pytest.skip("this torch has no rand4x")
    rand, randn, aligned = triton_results["4x"][block]
    state = torch.tensor(programs.SEEDS)
    grouped = {"generator": "triton-4x", "block": block}
    assert torch.equal(rand, eager.inductor_random([32], state[0], "rand", **grouped))
    torch.testing.assert_close(randn, eager.inductor_random([32], state[0], "randn", **grouped))
    options = {"generator": "triton-aligned:2", "align_dtype": torch.float16}
    assert torch.equal(aligned, eager.inductor_random([32], state, "rand", **options))


def test_every_prim_of_inductor_is_replaced_or_draws_a_seed():
    from torch._inductor import inductor_prims

    ops = {str(op) for op in vars(inductor_prims).values() if isinstance(op, torch._ops.OpOverload)}
    assert all("seed" in op or "rand_eager_offset" in op for op in ops - set(eager.REPLACEMENTS))
    assert all(callable(getattr(eager, name)) for name in eager.REPLACEMENTS.values())


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("size", [5, 6, 7])
def test_pooling_in_three_dimensions_equals_eager_without_ties(size, ceil_mode):
    x = torch.randn(2, size, 6, size, generator=torch.Generator().manual_seed(size))
    kernel, geometry = [2, 3, 2], ([2, 1, 3], [1, 1, 0], [1, 2, 1])
    values, offsets = eager.max_pool_with_offsets(x, kernel, *geometry, ceil_mode)
    indices = eager.max_pool_offsets_to_indices(offsets, kernel, x.shape[1:], *geometry)
    expected = F.max_pool3d(x, kernel, *geometry, ceil_mode, return_indices=True)
    torch.testing.assert_close((values, indices), expected, rtol=0, atol=0)


def test_a_masked_softmax_row_leaves_the_other_rows_defined():
    top, total = eager.prepare_softmax_online(torch.tensor([[-math.inf] * 2, [1.0, 1.0]]), 1)
    assert top.flatten().tolist() == [-math.inf, 1.0]
    assert total[1].item() == 2.0


def test_unsafe_index_put_writes_in_place():
    x = torch.zeros(3)
    eager.unsafe_index_put_(x, [torch.tensor([-1, 2])], torch.ones(2), True)
    assert x.tolist() == [0, 0, 2]


def test_masked_index_of_an_empty_tensor_is_all_fill():
    found = eager.masked_index(
        torch.empty(2, 0), torch.tensor([False]), [None, torch.tensor([4])], 7
    )
    assert found.tolist() == [[7], [7]]


def test_e8m0_rounds_exponents_up_in_any_precision():
    x = torch.tensor([0, 1e-40, 1, 1.0001, -2, 3e38, math.inf, math.nan])
    for dtype in (torch.float32, torch.float64):
        assert eager.e8m0_round_up(x.to(dtype)).tolist() == [0, 1, 127, 128, 128, 254, 254, 254]


def test_partial_products_add_up_to_the_product():
    a, b = torch.arange(10.0).view(2, 5), torch.arange(15.0).view(5, 3)
    parts = eager.partial_products(a, b, 2, 0, 4, 3).view(2, 4, 3)
    assert torch.equal(parts.sum(0), F.pad(a @ b, [0, 0, 0, 2]))


def test_quantizing_per_channel_equals_eager():
    x, scales, zeros = (
        torch.linspace(-3, 3, 12).view(3, 4),
        torch.tensor([0.1, 0.02, 1]),
        torch.arange(3),
    )
    options = (scales, zeros, 0, -128, 127, torch.int8)
    small = programs.quantized.quantize_per_channel(x, *options)
    assert torch.equal(eager.quantize_per_channel(x, *options), small)
    back = programs.quantized.dequantize_per_channel(small, *options)
    assert torch.equal(eager.dequantize_per_channel(small, *options), back)
