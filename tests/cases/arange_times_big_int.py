"""An int64 arange times a large constant is computed in 32 bits and wraps."""

import torch

SOURCE = "pytorch/pytorch#175966"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "prims.iota * constant computed in int32"
COMPILE = {}


def fn(x):
    return torch.arange(12) * torch.tensor([700_000_000]) + x


def inputs():
    return [(torch.zeros(12, dtype=torch.int64),)]
