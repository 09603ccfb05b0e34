"""copysign of a transposed tensor comes out contiguous, so the caller's flatten is a view where
eager's is a copy, and a write to it changes the result."""

import torch

SOURCE = "pytorch/pytorch#198364"
KIND = "strides"
BACKENDS = ("cpp",)
CULPRIT = "aten.copysign meta function"
STANDALONE = True


def signed(a, b):
    return torch.copysign(a, b)


def run(fn):
    torch.manual_seed(0)
    y = fn(torch.randn(8, 12).t(), torch.randn(12, 8))
    y.flatten().zero_()
    return y


if __name__ == "__main__":
    print("same" if torch.equal(run(torch.compile(signed)), run(signed)) else "differs")
