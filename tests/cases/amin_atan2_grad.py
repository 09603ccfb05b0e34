"""The backward of amin recomputes atan2 through another math routine than the forward, so the
equality mask misses the minimum."""

import torch

SOURCE = "pytorch/pytorch#186799"
KIND = "kernel"
BACKENDS = ("cpp",)
CULPRIT = "aten.atan2 recomputed in backward (scalar vs vector path)"
COMPILE = {}
BACKWARD = True


def fn(y, x):
    return torch.atan2(y, x).amin(1)


def inputs():
    torch.manual_seed(0)
    return [
        (
            torch.randn(40, 3, requires_grad=True),
            torch.randn(40, 3, requires_grad=True),
        )
    ]
