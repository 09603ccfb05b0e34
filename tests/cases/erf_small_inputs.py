"""The vectorised erf has only absolute accuracy, so it is zero for tiny inputs; dividing by the
input makes that visible."""

import torch

SOURCE = "pytorch/pytorch#198183"
KIND = "borderline"
BACKENDS = ("cpp",)
CULPRIT = "aten.erf"
COMPILE = {}


def fn(x):
    return x.erf() / x


def inputs():
    return [(torch.logspace(-9, -4, 32),)]
