"""With a tiled outer loop, several rows share one scratch buffer, so a row is centred using
values from another row."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#185702"
KIND = "kernel"
BACKENDS = ("cpp",)
CULPRIT = "cpp outer-loop fusion with a local buffer"
COMPILE = {}


def fn(wide, r, a, b):
    x = wide[..., 16]
    p = F.softplus(x) + 1e-3
    q = F.softplus(r) + 1e-3
    g = torch.lgamma(p + a)
    e = torch.erf(x * b)
    t = torch.xlogy(p, q)
    s = g + e + t
    s = s - s.mean(-1, keepdim=True)
    return torch.stack([s, e, t], -1)


def inputs():
    torch.manual_seed(0)
    return [
        (
            torch.randn(4, 8, 17),
            torch.randn(4, 8),
            torch.rand(8),
            torch.randn(8),
        )
    ]
