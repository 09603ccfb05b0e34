"""The mean of an instance-normalised map is pure rounding noise, and normalising it blows the
noise up to order one."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#181693"
KIND = "benign"
BACKENDS = ("cpp", "triton")
CULPRIT = "ill-conditioned: normalising rounding noise"
COMPILE = {}


def fn(x):
    return F.normalize(F.instance_norm(x).mean((2, 3)), dim=0)


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(4, 3, 10, 10),)]
