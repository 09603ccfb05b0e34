"""A user's kernel stores whole blocks into a view, relying on the padding of the view's base, but
is given a copy without the padding. The interpreter raises at that store."""

import torch
import triton
import triton.language as tl

SOURCE = "pytorch/pytorch#192510"
KIND = "overrun"
BACKENDS = ("triton",)
CULPRIT = "functionalization of a user Triton kernel drops the view's base"
COMPILE = {}


@triton.jit
def double(x_ptr, out_ptr, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at) * 2)


def fn(x):
    padded = torch.zeros(32)
    double[(1,)](x, padded[:20], BLOCK=32)
    return padded + 1


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(32),)]
