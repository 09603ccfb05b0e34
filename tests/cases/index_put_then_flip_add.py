"""After an index_put_ on an input, the copy back into that input is fused with a read of its
mirrored rows."""

import torch

SOURCE = "pytorch/pytorch#198270"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.copy_ fused with aten.flip (scheduler)"
COMPILE = {}


def fn(w):
    rows = torch.arange(w.shape[0])
    w[rows] = w * 0.5
    w += torch.flip(w, (0,))
    return w


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(48, 64),)]
