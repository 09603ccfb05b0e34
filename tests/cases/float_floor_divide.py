"""Float floor division is computed as floor(a / b), which is one too high when the quotient
rounds up to an integer."""

import torch

SOURCE = "pytorch/pytorch#197895"
KIND = "kernel"
BACKENDS = ("cpp", "triton")
CULPRIT = "aten.div.Tensor_mode (floor)"
COMPILE = {}


def fn(a, b):
    return torch.div(a, b, rounding_mode="floor")


def inputs():
    return [
        (
            torch.tensor([1.0, 2.0, 3.0, 7.5]),
            torch.tensor([0.1, 0.2, 0.1, 2.0]),
        )
    ]
