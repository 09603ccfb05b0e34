"""A whole-tensor argmax after a row mean of a channels-last tensor returns the position in
memory order."""

import torch

SOURCE = "pytorch/pytorch#193751"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.argmax"
COMPILE = {}


def fn(img):
    return img.mean(-1).argmax()


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(3, 5, 6, 8).contiguous(memory_format=torch.channels_last),)]
