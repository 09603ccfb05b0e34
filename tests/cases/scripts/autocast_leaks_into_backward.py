"""The backward of a float32 matmul in an autocast-free region is traced under the caller's
autocast, and runs in bfloat16."""

import torch

SOURCE = "pytorch/pytorch#179804"
KIND = "autograd"
BACKENDS = ("cpp",)
CULPRIT = "AOTAutograd: backward traced under the forward's autocast"
STANDALONE = True


def exact(x, w):
    with torch.autocast("cpu", enabled=False):
        return x @ w


def gradient(fn):
    torch.manual_seed(0)
    x, w = torch.randn(16, 32), torch.randn(32, 8, requires_grad=True)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = fn(x, w)
    y.backward(torch.randn(16, 8))
    return w.grad


if __name__ == "__main__":
    close = torch.allclose(gradient(torch.compile(exact)), gradient(exact), rtol=1e-4, atol=1e-4)
    print("same" if close else "differs")
