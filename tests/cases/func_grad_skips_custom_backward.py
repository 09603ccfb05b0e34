"""Under torch.func.grad a custom Function's forward is inlined and its backward ignored, so a
gradient reversal does not reverse."""

import torch

SOURCE = "pytorch/pytorch#193279"
KIND = "trace"
BACKENDS = ("cpp",)
CULPRIT = "Dynamo tracing: autograd.Function under functorch"
COMPILE = {}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad * -2


def fn(x):
    return torch.func.grad(lambda t: Reverse.apply(t).square().sum())(x)


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(24),)]
