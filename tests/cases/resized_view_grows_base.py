"""A flat view and its base come out of a graph as one object, so resizing the view resizes the
base."""

import torch

SOURCE = "pytorch/pytorch#191449"
KIND = "graph"
BACKENDS = ("cpp",)
CULPRIT = "a view that changes nothing is removed, and AOTAutograd does not rebuild it"
COMPILE = {}


def fn(x):
    scores = x.exp()
    scratch = scores.view(-1)
    scratch.resize_(4)
    return scores * 2


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(16),)]
