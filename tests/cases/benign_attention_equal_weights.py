"""With all weights equal the attention scores are large, so rounding shows in the results. Eager,
compiled and float64 agree to about 1e-5 of the largest value."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#152309"
KIND = "benign"
BACKENDS = ("cpp",)
CULPRIT = "ill-conditioned: softmax backward on large scores"
COMPILE = {}
BACKWARD = True


def fn(x, w_in, w_out):
    q, k, v = (t.unflatten(-1, (2, 64)).transpose(1, 2) for t in F.linear(x, w_in).chunk(3, -1))
    weights = torch.softmax((q * 0.125) @ k.transpose(-1, -2), -1)
    return F.linear((weights @ v).transpose(1, 2).flatten(2), w_out), weights.mean(1)


def inputs():
    torch.manual_seed(0)
    weights = (torch.full((n, 128), 0.1, requires_grad=True) for n in (384, 128))
    return [(torch.randn(2, 12, 128, requires_grad=True), *weights)]
