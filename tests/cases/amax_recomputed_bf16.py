"""The backward of a bfloat16 amax recomputes the product in float32 and compares it with the
rounded maximum, so no element matches and the gradient is NaN."""

import torch

SOURCE = "found while trying the design"
KIND = "kernel"
BACKENDS = ("triton",)
CULPRIT = "aten.mul recomputed in backward without its rounding"
COMPILE = {}
BACKWARD = True


def fn(y, x):
    return (y * x).amax(1)


def inputs():
    torch.manual_seed(0)
    return [tuple(torch.randn(40, 30).bfloat16().requires_grad_() for _ in range(2))]
