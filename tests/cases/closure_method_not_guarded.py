"""A Tensor method captured by a closure is not guarded, so a second closure runs the first one's
graph."""

import torch

SOURCE = "pytorch/pytorch#197811"
KIND = "trace"
BACKENDS = ("cpp",)
CULPRIT = "Dynamo: no guard on a captured method descriptor"
COMPILE = {}


def combiner(method):
    return lambda a, b: method(a, b).tanh()


def fn(combine, a, b):
    return combine(a, b)


def inputs():
    torch.manual_seed(0)
    a, b = torch.randn(2, 24)
    return [(combiner(m), a, b) for m in (torch.Tensor.__sub__, torch.Tensor.__mul__)]
