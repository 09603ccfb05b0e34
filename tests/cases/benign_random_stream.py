"""Compiled code draws from another random stream than eager, even with the same seed."""

import torch

SOURCE = "pytorch/pytorch#141645"
KIND = "benign"
BACKENDS = ("cpp", "triton")
CULPRIT = "the Inductor random generator"
COMPILE = {}


def fn(x):
    return x + torch.randn_like(x)


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(6, 10),)]
