"""Eager refuses a negative index in index_add; compiled, it adds to a row from the end."""

import torch

SOURCE = "pytorch/pytorch#185885"
KIND = "raises"
BACKENDS = ("cpp",)
CULPRIT = "aten.index_add decomposition"
STANDALONE = True


def fn(x, rows, y):
    return x.index_add(0, rows, y)


def raises(f):
    torch.manual_seed(0)
    try:
        f(torch.zeros(7, 16), torch.tensor([2, -3]), torch.randn(2, 16))
    except (IndexError, RuntimeError):
        return True
    return False


if __name__ == "__main__":
    print("same" if raises(torch.compile(fn)) == raises(fn) else "differs")
