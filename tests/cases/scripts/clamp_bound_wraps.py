"""Eager refuses a bound that int8 cannot hold; compiled, the bound wraps and every element becomes
one number."""

import torch

SOURCE = "pytorch/pytorch#198071"
KIND = "raises"
BACKENDS = ("cpp",)
CULPRIT = "aten.clamp decomposition"
STANDALONE = True


def fn(x):
    return x.clamp(-500, 500)


def raises(f):
    try:
        f(torch.arange(-12, 12, dtype=torch.int8))
    except RuntimeError:
        return True
    return False


if __name__ == "__main__":
    print("same" if raises(torch.compile(fn)) == raises(fn) else "differs")
