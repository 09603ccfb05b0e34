"""The Triton kernel says that a float64 -0.0 has no sign bit."""

import torch

SOURCE = "pytorch/pytorch#187935"
KIND = "kernel"
BACKENDS = ("triton",)
CULPRIT = "aten.signbit"
COMPILE = {}


def fn(a):
    return a.signbit()


def inputs():
    return [(torch.tensor([-0.0, 0.0, -2.0, 3.0], dtype=torch.float64),)]
