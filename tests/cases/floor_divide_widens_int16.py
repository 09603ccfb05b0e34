"""Floor division works with int32 constants, so the sum after it does not wrap."""

import torch

SOURCE = "found by benchmarks/hunt.py"
KIND = "kernel"
BACKENDS = ("triton",)
CULPRIT = "aten.div with rounding on int16"
COMPILE = {}


def fn(x, y):
    return (x // -7 + y).int()


def inputs():
    return [(torch.full((8,), -30000).short(), torch.full((8,), 30000).short())]
