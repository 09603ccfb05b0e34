"""A sum that is asked for as uint8 stays in a wider type inside the kernel, and does not wrap."""

import torch

SOURCE = "found by benchmarks/hunt.py"
KIND = "kernel"
BACKENDS = ("triton",)
CULPRIT = "tl.sum widens narrow integers"
COMPILE = {"dynamic": True}


def fn(x, y):
    return (y + x.sum(0, keepdim=True, dtype=torch.uint8)) >> 2


def inputs():
    x = torch.full((2, 2), 200, dtype=torch.uint8)
    return [(x, x.clone().t())]
