"""A value computed from a dtype view of an input is evaluated after a later write to that
input, so it sees the new data."""

import torch

SOURCE = "pytorch/pytorch#198101"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.view.dtype (alias missed by mark_buffer_mutated)"
COMPILE = {}


def fn(buf):
    halves = buf.view(torch.int32) * 3
    halves.add_(7)
    buf[:, 1:4] = 9
    return halves.view(torch.int64)


def inputs():
    torch.manual_seed(0)
    return [(torch.randint(-50, 50, (5, 8)),)]
