"""The gradient of an output with respect to a hidden value is None after a graph break, so a
penalty on it is left out."""

import torch

SOURCE = "pytorch/pytorch#185829"
KIND = "autograd"
BACKENDS = ("cpp",)
CULPRIT = "AOTAutograd: no link between two outputs of one graph"
COMPILE = {}


def fn(x, w):
    hidden = torch.tanh(x @ w)
    energy = hidden.square().sum()
    torch._dynamo.graph_break()
    (slope,) = torch.autograd.grad(energy, hidden, allow_unused=True)
    return energy if slope is None else energy + slope.abs().sum()


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(4, 16), torch.randn(16, 8, requires_grad=True))]
