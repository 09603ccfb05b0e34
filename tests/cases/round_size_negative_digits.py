"""Rounding a dynamic size to tens is traced as a no-op, so the graph is wrong before any
backend sees it."""

import torch

SOURCE = "pytorch/pytorch#198064"
KIND = "trace"
BACKENDS = ("cpp", "triton")
CULPRIT = "Dynamo tracing: SymInt.__round__"
COMPILE = {"dynamic": True}


def fn(x):
    return x * round(x.shape[0], -1)


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(n),) for n in (13, 27)]
