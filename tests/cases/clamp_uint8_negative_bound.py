"""A negative lower bound of a uint8 tensor wraps, and every element becomes the upper bound."""

import torch

SOURCE = "pytorch/pytorch#198071"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.clamp_min on uint8"
COMPILE = {}


def fn(x):
    return x.clamp(-5, 90)


def inputs():
    return [(torch.arange(0, 200, 5, dtype=torch.uint8),)]
