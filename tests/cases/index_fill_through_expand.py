"""A write to some rows of an expanded tensor gives its one real row a wrong value."""

import torch

SOURCE = "pytorch/pytorch#197448"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "functionalization of expand"
COMPILE = {}


def fn(x, rows):
    sums = x.sum(0, keepdim=True).expand(6, 6)
    sums.index_fill_(0, rows, -1)
    return sums + x


def inputs():
    return [(torch.arange(36.0).view(6, 6), torch.tensor([1, 4]))]
