"""Traced NumPy code rounds to nearest where np.fix rounds towards zero."""

import numpy as np
import torch

SOURCE = "pytorch/pytorch#198052"
KIND = "trace"
BACKENDS = ("cpp",)
CULPRIT = "torch._numpy.fix"
COMPILE = {}


def fn(x):
    return torch.from_numpy(np.fix(x.numpy() * 3))


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(40),)]
