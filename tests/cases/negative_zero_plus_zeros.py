"""Adding a tensor of zeros is removed, so -0.0 stays negative and its reciprocal is -inf
instead of +inf."""

import torch

SOURCE = "pytorch/pytorch#189799"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "joint_graph constant_fold_uniform_value (remove_no_ops)"
COMPILE = {}


def fn(x):
    up = x.ceil()
    return (up + torch.zeros_like(up)).reciprocal()


def inputs():
    torch.manual_seed(0)
    return [(-torch.rand(12) * 0.9,)]
