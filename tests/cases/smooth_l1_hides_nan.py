"""The gradient of a NaN loss is zero when compiled, so a gradient scaler does not see it."""

import torch
import torch.nn.functional as F

SOURCE = "found by benchmarks/hunt.py"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "the sign of a NaN in smooth_l1_loss's backward"
COMPILE = {}
BACKWARD = True


def fn(x, y):
    return F.smooth_l1_loss(x, y, reduction="none")


def inputs():
    return [(torch.tensor([torch.nan, 1.0] * 8, requires_grad=True), torch.zeros(16))]
