"""A multiplication by ones is removed and the graph returns its input, so an in-place update of
the result after a graph break changes the input."""

import torch

SOURCE = "pytorch/pytorch#197893"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "joint_graph constant_fold_uniform_value (remove_no_ops)"
COMPILE = {}


def fn(logits):
    scaled = logits * torch.ones_like(logits)
    torch._dynamo.graph_break()
    return scaled.clamp_(min=0.0)


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(4, 6),)]
