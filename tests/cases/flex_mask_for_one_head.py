"""A block mask made for one head is applied to all, although its rule depends on the head: eager
asks the rule everywhere, and the kernel trusts the mask's blocks. A variant of the report, which
read out of bounds."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

SOURCE = "pytorch/pytorch#172225"
KIND = "borderline"
BACKENDS = ("cpp",)
CULPRIT = "a block mask that contradicts its own rule"
COMPILE = {}
MASK = create_block_mask(
    lambda b, h, q, k: k <= q + 32 * h, None, None, 64, 64, device="cpu", BLOCK_SIZE=32
)


def fn(q, k, v):
    return flex_attention(q, k, v, block_mask=MASK)


def inputs():
    torch.manual_seed(0)
    return [tuple(torch.randn(1, 2, 64, 16) for _ in range(3))]
