"""A float32 sum with cancellation depends on the order of the additions."""

import torch

SOURCE = "pytorch/pytorch#114224"
KIND = "benign"
BACKENDS = ("cpp", "triton")
CULPRIT = "reduction order (aten.sum)"
COMPILE = {}


def fn(x):
    return (x * 100).sum(1)


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(32, 3000),)]
