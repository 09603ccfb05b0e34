"""index_put with the tensor as its own source is made in-place."""

import torch

SOURCE = "pytorch/pytorch#156786"
KIND = "graph"
BACKENDS = ("cpp",)
CULPRIT = "post_grad reinplace_inplaceable_ops"
COMPILE = {}


def fn(x, perm):
    y = x + 1
    return torch.index_put(y, (perm,), y)


def inputs():
    torch.manual_seed(0)
    return [
        (
            torch.randn(6, 4),
            torch.randperm(6),
        )
    ]
