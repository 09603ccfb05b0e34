"""The kernel reads the raw memory of a lazily negated input, so the sign is lost."""

import torch

SOURCE = "pytorch/pytorch#145093"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.clone on a tensor with the negative bit"
COMPILE = {}


def fn(x):
    return x.clone()


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(7, dtype=torch.complex64).conj().imag,)]
