"""Of several NaNs in a window eager picks the last, and compiled code the first."""

import torch
import torch.nn.functional as F

SOURCE = "found by benchmarks/hunt.py"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "the lowering of max_pool2d"
COMPILE = {}


def fn(x):
    return F.max_pool2d(x, 3, 1, 1, return_indices=True)[1]


def inputs():
    return [(torch.full((1, 5, 5), torch.nan),)]
