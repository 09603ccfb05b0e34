"""any() of a uint8 tensor comes out as bool rather than uint8, so arithmetic on it does not
wrap."""

import torch

SOURCE = "pytorch/pytorch#198081"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.any on uint8"
COMPILE = {}


def fn(x):
    return x.any(1) * 180 + 90


def inputs():
    return [(torch.tensor([[0, 0, 4], [0, 0, 0]], dtype=torch.uint8),)]
