"""The clone of an input that starts inside its storage reaches a mutating custom op shifted."""

import torch

SOURCE = "pytorch/pytorch#183334"
KIND = "graph"
BACKENDS = ("cpp",)
CULPRIT = "remove_noop_ops, then the decomposition of auto_functionalized"
COMPILE = {}


@torch.library.custom_op("cases::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, part: torch.Tensor) -> None:
    total.add_(part)


def fn(hidden, residual):
    hidden, residual = hidden.clone(), residual.clone()
    accumulate(hidden, residual)
    return hidden, residual


def inputs():
    torch.manual_seed(0)
    return [tuple(torch.randn(48)[4:36].view(1, 32) for _ in range(2))]
