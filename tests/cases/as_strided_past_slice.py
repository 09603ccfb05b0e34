"""as_strided on a slice of an intermediate reaches elements outside the slice, which the
compiled code never stored."""

import torch

SOURCE = "pytorch/pytorch#197431"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.as_strided"
COMPILE = {}


def fn(x):
    tiled = x.repeat(4, 2)
    return tiled[:, ::2].as_strided((4, 2), (2, 1)) + 1


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(1, 1),)]
