"""One tensor passed as two written arguments of a user's kernel is copied twice, so one write is
lost."""

import torch
import triton
import triton.language as tl

SOURCE = "pytorch/pytorch#196657"
KIND = "graph"
BACKENDS = ("triton",)
CULPRIT = "functionalization of a user Triton kernel"
COMPILE = {}


@triton.jit
def scale_then_shift(first_ptr, second_ptr, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(first_ptr + at, tl.load(first_ptr + at) * 3)
    tl.store(second_ptr + at, tl.load(second_ptr + at) + 1)


def fn(x):
    y = x.sin()
    scale_then_shift[(1,)](y, y, N=32)
    return y


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(32),)]
