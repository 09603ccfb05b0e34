"""Eager refuses a bound that int8 cannot hold, or in newer versions ignores it. Compiled, the bound
wraps and every element becomes one number."""

import torch

SOURCE = "pytorch/pytorch#198071"
KIND = "raises"
BACKENDS = ("cpp",)
CULPRIT = "aten.clamp decomposition"
STANDALONE = True


def fn(x):
    return x.clamp(-500, 500)


def outcome(f):
    try:
        return f(torch.arange(-12, 12, dtype=torch.int8)).tolist()
    except RuntimeError:
        return "raises"


if __name__ == "__main__":
    print("same" if outcome(torch.compile(fn)) == outcome(fn) else "differs")
