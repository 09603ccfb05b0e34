"""An out-of-place slice_scatter is turned into a write to its input, and a later fill of that
input wipes the returned value."""

import torch

SOURCE = "pytorch/pytorch#198094"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "post_grad reinplace_inplaceable_ops"
COMPILE = {}


def fn(base, patch):
    merged = torch.slice_scatter(base, patch, 0, 2, 4)
    base.fill_(-1.0)
    return merged


def inputs():
    torch.manual_seed(0)
    return [
        (
            torch.randn(6, 5),
            torch.randn(2, 5),
        )
    ]
