"""relu compares with an int32 zero, so the sum after it is an int32 one and does not wrap."""

import torch

SOURCE = "found by benchmarks/hunt.py"
KIND = "kernel"
BACKENDS = ("triton",)
CULPRIT = "aten.relu on int16"
COMPILE = {}


def fn(x, y):
    return (x.relu() + y).int()


def inputs():
    return [tuple(torch.full((2, 8), 30000, dtype=torch.int16))]
