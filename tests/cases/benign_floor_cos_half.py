"""In float16 eager rounds cos(x) up to 1.0 for small x; the fused kernel keeps float32, so the
floor is 0."""

import torch

SOURCE = "pytorch/pytorch#145466"
KIND = "benign"
BACKENDS = ("cpp", "triton")
CULPRIT = "rounding at a discontinuity (aten.floor)"
COMPILE = {}


def fn(x):
    return x.cos().floor()


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(24, 24).half(),)]
