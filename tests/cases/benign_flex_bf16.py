"""Flex attention in bfloat16 rounds its probabilities at another point than eager."""

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

SOURCE = "pytorch/pytorch#163588"
KIND = "benign"
BACKENDS = ("cpp",)
CULPRIT = "bfloat16 scores in eager"
COMPILE = {}
MASK = create_block_mask(lambda b, h, q, k: k < 90, None, None, 8, 160, device="cpu")


def fn(q, k, v):
    return flex_attention(q, k, v, block_mask=MASK)


def inputs():
    torch.manual_seed(0)
    return [tuple(2 * torch.randn(1, 2, n, 32).bfloat16() for n in (8, 160, 160))]
