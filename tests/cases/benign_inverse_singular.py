"""An upsampled matrix is singular up to rounding, so one-ulp differences change its inverse
completely."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#150165"
KIND = "benign"
BACKENDS = ("cpp", "triton")
CULPRIT = "ill-conditioned: inverse of a near-singular matrix"
COMPILE = {}


def fn(x):
    return torch.linalg.inv(F.interpolate(x, size=(16, 16), mode="bilinear", align_corners=True))


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(1, 2, 8, 8),)]
