"""A right program: compiled equals eager on torch 2.13, so the report does not reproduce. One
kernel computes the parts straight into a concatenation and then overwrites rows of it. acccheck
must report no failure."""

import torch

SOURCE = "pytorch/pytorch#177821"
KIND = "benign"
BACKENDS = ("cpp",)
CULPRIT = None
COMPILE = {}


def fn(text, image, rows):
    left, right = text.cos(), image.sin()
    joined = torch.cat([left, right])
    joined[rows] = -1.0
    return joined, left + right


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(6, 16), torch.randn(6, 16), torch.tensor([0, 2, 7]))]
