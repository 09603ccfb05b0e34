"""A rotary embedding in bfloat16 keeps its products in float32 when fused, so it rounds once
where eager rounds three times."""

import torch

SOURCE = "pytorch/pytorch#159239"
KIND = "benign"
BACKENDS = ("cpp", "triton")
CULPRIT = "fused bfloat16 intermediates"
COMPILE = {}


def fn(q, cos, sin):
    lo, hi = q.chunk(2, -1)
    return q * cos + torch.cat((-hi, lo), -1) * sin


def inputs():
    torch.manual_seed(0)
    return [tuple(torch.randn(4, 12, 32).bfloat16() for _ in range(3))]
