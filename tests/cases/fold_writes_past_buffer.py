"""With several threads, a 2D-tiled atomic add applies its inner offset twice and writes past the
buffer. It corrupts the heap and usually aborts, so run it in a process of its own."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#191837"
KIND = "overrun"
BACKENDS = ("cpp",)
CULPRIT = "cpp tile2d atomic_add (aten.col2im)"
COMPILE = {}

torch.set_num_threads(2)


def fn(pixels):
    return F.fold(pixels.permute(0, 2, 1), (32, 32), 1)


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(1, 1024, 32),)]
