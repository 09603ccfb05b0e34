"""Eager refuses a target above one; compiled, the loss is a finite number."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#193757"
KIND = "raises"
BACKENDS = ("cpp",)
CULPRIT = "aten.binary_cross_entropy decomposition"
STANDALONE = True


def fn(p, target):
    return F.binary_cross_entropy(p, target)


def raises(f):
    torch.manual_seed(0)
    try:
        f(torch.rand(24), torch.rand(24) * 255)
    except (IndexError, RuntimeError):
        return True
    return False


if __name__ == "__main__":
    print("same" if raises(torch.compile(fn)) == raises(fn) else "differs")
