"""The index of an adaptive max pool passes over a NaN, which its value does not."""

import torch
import torch.nn.functional as F

SOURCE = "found by benchmarks/hunt.py"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "the lowering of adaptive_max_pool2d"
COMPILE = {}


def fn(x):
    return F.adaptive_max_pool2d(x, (3, 3), return_indices=True)[1]


def inputs():
    x = torch.arange(25.0).view(1, 5, 5)
    x[0, 2, 2] = torch.nan
    return [(x,)]
