"""Programs of Inductor's own ops, for both backends. As a script, runs them as Triton kernels."""

import math
import sys

import torch
import torch._inductor.inductor_prims
import torch._prims.rng_prims
import torch.ao.quantization.fx._decomposed
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from tests.reference.against_kernels import compile_both

aten, prims, quantized = torch.ops.aten, torch.ops.prims, torch.ops.quantized_decomposed

SEEDS = [-(2**63) + 12345, 0x1234_5678_9ABC_DEF0]
ROUNDED = {"randn", "fma", "softmax_sum", "masked_put", "sum", "dequantize", "dequantize_channel"}


def prims_program(seeds, x, image, index):
    first, second = (prims.inductor_lookup_seed(seeds, i) for i in range(2))
    inside = ((index >= 0) & (index < 37)).expand(6, -1)
    out = {
        "rand": prims.inductor_random([3, 37], first, "rand"),
        "rand_scalar": prims.inductor_random([], second, "rand"),
        "randn": prims.inductor_random([111], second, "randn"),
        "randint": prims.inductor_randint(-5, 1000, [111], first),
        "randint_wide": prims.inductor_randint(0, 2**62 + 3, [111], second),
        "fma": prims.fma(x, x.flip(0), x),
        "stride_order": prims.inductor_force_stride_order(x + 1, [1, 6]),
        "masked_index": aten._unsafe_masked_index(x, inside, [None, index], 7),
        "masked_put": aten._unsafe_masked_index_put_accumulate(
            x, inside, [None, index], x[:, : len(index)]
        ),
        "iota": prims.iota(
            9, start=3, step=-2, dtype=torch.int32, device=x.device, requires_grad=False
        ),
        "xor": prims.xor_sum((x * 99).int(), [1]),
        "div": prims.div((x * 99).long(), torch.full_like(x, 7, dtype=torch.long)),
        "sum": prims.sum(x, [1]),
        "rev": prims.rev(x, [1]),
        "quantize": quantized.quantize_per_tensor(x, 0.01, 3, -128, 127, torch.int8),
        "dequantize": quantized.dequantize_per_tensor(
            x.to(torch.int8), 0.3, 1, -128, 127, torch.int8
        ),
    }
    out["softmax_max"], out["softmax_sum"] = prims.prepare_softmax_online(x[:, :7], 1)
    geometry = ([2, 2], [1, 0], [1, 2])
    out["pool"], offsets = prims._low_memory_max_pool_with_offsets(image, [3, 2], *geometry, True)
    out["pool_offsets"] = offsets
    out["pool_indices"] = prims._low_memory_max_pool_offsets_to_indices(
        offsets, [3, 2], [8, 8], *geometry
    )
    return out


def run_prims(backend):
    """By name: what the kernels gave and what the replacements gave."""
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(0, 3, (1, 3, 8, 8), generator=generator).float()
    image[0, 0] = -math.inf
    image[0, 1, 2:4] = math.nan
    x, index = torch.randn(6, 37, generator=generator), torch.tensor([-99, 0, 5, 5, 36, 37, 999])
    compiled, runs = compile_both(prims_program, backend)
    names = compiled(torch.tensor(SEEDS), x, image, index)
    return dict(zip(names, zip(runs[0].actual, runs[0].expected, strict=True), strict=True))


def attention_inputs(requires_grad=False):
    """Four query heads on two key heads, a ragged length, and a bias for each head and key."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 4, 136, 16), (2, 2, 136, 16), (2, 2, 136, 16), (4, 136)]
    return [torch.randn(s, generator=generator).requires_grad_(requires_grad) for s in shapes]


def sliding(b, h, q, kv):
    """Row 0 sees nothing."""
    return (q > kv) & (q - kv < 50)


def disagreeing_mask():
    """The second row of blocks lists a full block, in which `sliding` must not be consulted."""
    partial = torch.tensor([[[1, 1]]]).int(), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    full = torch.tensor([[[0, 1]]]).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    return BlockMask.from_kv_blocks(*partial, *full, 128, sliding, seq_lengths=(136, 136))


def attend(query, key, value, bias, mask, **options):
    def score_mod(score, b, h, q, kv):
        return (score + bias[h, kv]).tanh() * 3

    return flex_attention(query, key, value, score_mod, mask, enable_gqa=True, **options)


def sliding_mask():
    return create_block_mask(sliding, None, None, 136, 136, device="cpu")


def run_rand4x():
    """Inductor emits `rand4x` for CUDA alone, so a kernel of ours calls it. By block size."""
    import triton
    import triton.language as tl
    from torch._inductor.runtime import triton_helpers

    if not hasattr(triton_helpers, "rand4x"):
        return {}
    globals().update(tl=tl, triton_helpers=triton_helpers)

    @triton.jit
    def kernel(seed, out, XBLOCK: tl.constexpr):
        x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
        tl.store(out + x, triton_helpers.rand4x(tl.load(seed), x, XBLOCK))
        tl.store(out + 32 + x, triton_helpers.randn4x(tl.load(seed), x, XBLOCK))
        tl.store(
            out + 64 + x,
            triton_helpers.rand_eager_kernel(
                tl.load(seed), tl.load(seed + 1) + x // 16 * 2, x % 16, 8
            ),
        )

    results = {block: torch.empty(3, 32) for block in (2, 16)}
    for block, out in results.items():
        kernel[(32 // block,)](torch.tensor(SEEDS), out, XBLOCK=block)
    return results


def run_scan():
    from torch._higher_order_ops.associative_scan import associative_scan_op

    def program(a, b):
        return associative_scan_op(lambda a, b, c, d: [a * c, b * c + d], [a, b], ())

    compiled, runs = compile_both(program, "triton")
    compiled(*torch.rand(2, 11, 3, generator=torch.Generator().manual_seed(0)))
    return runs[0].actual, runs[0].expected


if __name__ == "__main__":
    torch.save({"prims": run_prims("triton"), "4x": run_rand4x(), "scan": run_scan()}, sys.argv[1])
