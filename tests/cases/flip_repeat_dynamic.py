"""Under dynamic shapes the index of a flipped repeat_interleave goes negative, so the kernel
reads outside its input."""

import torch

SOURCE = "pytorch/pytorch#190765"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "ModularIndexing simplification (aten.flip)"
COMPILE = {"dynamic": True}


def fn(m):
    return (m.t() + 1).flatten().repeat_interleave(2).flip(0)


def inputs():
    torch.manual_seed(0)
    # The spare rows keep the stray reads inside the allocation.
    return [(torch.randn(n + 8, n)[4:-4],) for n in (3, 4)]
