"""Eager refuses rand_like of an integer tensor; compiled, the noise is all zeros."""

import torch

SOURCE = "pytorch/pytorch#195673"
KIND = "raises"
BACKENDS = ("cpp",)
CULPRIT = "aten.rand_like decomposition"
STANDALONE = True


def fn(x):
    return x + torch.rand_like(x)


def raises(f):
    torch.manual_seed(0)
    try:
        f(torch.arange(24))
    except (IndexError, RuntimeError):
        return True
    return False


if __name__ == "__main__":
    print("same" if raises(torch.compile(fn)) == raises(fn) else "differs")
