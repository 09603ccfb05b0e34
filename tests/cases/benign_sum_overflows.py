"""Terms near the largest float overflow to +inf, -inf or NaN, depending on their order."""

import torch

SOURCE = "the order of a sum is not specified"
KIND = "benign"
BACKENDS = ("cpp", "triton")
CULPRIT = "order of summation"
COMPILE = {}


def fn(x):
    return x.sum(-1), x.mean(0), x.var(-1), x.cumsum(-1)


def inputs():
    top = torch.finfo(torch.float32).max
    x = torch.randn(8, 40, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    return [((x * top / 4).clamp(-top, top).float(),)]
