"""A custom Function that asks for None in place of an absent gradient is given zeros, and takes the
other branch of its backward."""

import torch

SOURCE = "pytorch/pytorch#118396"
KIND = "trace"
BACKENDS = ("cpp",)
CULPRIT = "Dynamo ignores ctx.set_materialize_grads"
COMPILE = {}
BACKWARD = True


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x.round(), x * 1.5

    @staticmethod
    def backward(ctx, hard, soft):
        return hard if soft is None else soft * 1.5


def fn(x):
    return Quantize.apply(x)[0] * 2


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(24, requires_grad=True),)]
