"""A graph traced for separate inputs is reused for overlapping ones, so the second input misses
the update of the first."""

import torch

SOURCE = "pytorch/pytorch#139789"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "AOTAutograd: no guard on input aliasing"
COMPILE = {}


def fn(a, b):
    a.mul_(3)
    return a + b


def inputs():
    torch.manual_seed(0)
    pool = torch.randn(64)
    return [(torch.randn(40), torch.randn(40)), (pool[:40], pool[8:48])]
