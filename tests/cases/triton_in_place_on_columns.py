"""A user's kernel normalises some columns of an intermediate in place. The copy that it is given is
read with the wide row stride from a narrow buffer. Unchecked, the interpreter raises at that
read."""

import torch
import triton
import triton.language as tl

SOURCE = "pytorch/pytorch#184050"
KIND = "overrun"
BACKENDS = ("triton",)
CULPRIT = "the copy of a strided view for a user Triton kernel"
COMPILE = {}


@triton.jit
def normalise(x_ptr, stride, WIDTH: tl.constexpr):
    at = x_ptr + tl.program_id(0) * stride + tl.arange(0, WIDTH)
    x = tl.load(at)
    tl.store(at, x / tl.sqrt(tl.sum(x * x)))


def fn(x):
    q = x.sin()[:, :16]
    normalise[(q.shape[0],)](q, q.stride(0), WIDTH=16)
    return q


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(4, 48),)]
