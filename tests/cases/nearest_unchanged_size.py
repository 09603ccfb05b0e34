"""Nearest upsampling applies the scale factor along an axis whose size does not change, and
picks other rows than eager."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#198201"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.upsample_nearest2d decomposition"
COMPILE = {}


def fn(img):
    return F.interpolate(img, scale_factor=(1.2, 2.0), mode="nearest")


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(1, 2, 4, 3),)]
