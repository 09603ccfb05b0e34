"""A write made by the loop condition to a captured tensor is not copied back to the input."""

import torch

SOURCE = "pytorch/pytorch#195327"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "while_loop lowering"
COMPILE = {}


def fn(count, x):
    with torch.no_grad():
        count.add_(1)

        def keep_going(i, v):
            count.add_(10)
            return i < 3

        def step(i, v):
            return i + 1, v * 2

        return torch.while_loop(keep_going, step, (torch.zeros((), dtype=torch.int64), x))[1]


def inputs():
    torch.manual_seed(0)
    return [
        (
            torch.zeros(2),
            torch.randn(4),
        )
    ]
