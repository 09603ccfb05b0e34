"""An unstable sort may order equal keys differently."""

import torch

SOURCE = "pytorch/pytorch#174459"
KIND = "benign"
BACKENDS = ("triton",)
CULPRIT = "ties in aten.sort"
COMPILE = {}


def fn(x):
    return x.sort(dim=-1, descending=True)


def inputs():
    torch.manual_seed(0)
    return [(torch.randint(0, 3, (6, 24)),)]
