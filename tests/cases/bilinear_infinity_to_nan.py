"""Bilinear interpolation is decomposed as a + (b - a) * t, which makes a NaN of an infinity."""

import torch
import torch.nn.functional as F

SOURCE = "found by benchmarks/hunt.py"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "the decomposition of upsample_bilinear2d"
COMPILE = {}


def fn(x):
    return F.interpolate(x, (4, 4), mode="bilinear")


def inputs():
    x = torch.zeros(1, 1, 3, 3)
    x[..., 1, 1] = torch.inf
    return [(x,)]
