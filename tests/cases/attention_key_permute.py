"""The attention rewrite takes any permute of the key for a swap of its last two axes, and pairs
queries with the wrong keys."""

import torch

SOURCE = "pytorch/pytorch#195320"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "joint_graph fuse_attention"
COMPILE = {}


def fn(q, k, v):
    scores = torch.matmul(q, k.permute(0, 2, 3, 1)) * 0.25
    return torch.matmul(scores.softmax(-1), v)


def inputs():
    torch.manual_seed(0)
    return [
        (
            torch.randn(1, 4, 4, 8),
            torch.randn(1, 4, 4, 8),
            torch.randn(1, 4, 4, 8),
        )
    ]
