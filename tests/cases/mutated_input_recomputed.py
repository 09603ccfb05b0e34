"""The backward recomputes a value from an input that the forward has since updated."""

import torch

SOURCE = "pytorch/pytorch#197039"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "min-cut partitioner"
COMPILE = {}
BACKWARD = True


def fn(w, stat):
    out = (w * stat.cos()).sin()
    stat.add_(1.0)
    return out


def inputs():
    torch.manual_seed(0)
    return [
        (
            torch.randn(12, requires_grad=True),
            torch.randn(12),
        )
    ]
