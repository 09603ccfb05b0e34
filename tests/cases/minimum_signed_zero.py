"""minimum(-0.0, 0.0) loses the sign that eager keeps; a reciprocal makes it visible."""

import torch

SOURCE = "pytorch/pytorch#194347"
KIND = "borderline"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.minimum"
COMPILE = {}


def fn(a, b):
    return torch.minimum(a, b).reciprocal()


def inputs():
    return [
        (
            torch.full((3,), -0.0),
            torch.zeros(3),
        )
    ]
