"""The backward of a nested compile region overwrites a saved tensor that its next call reads."""

import torch

SOURCE = "pytorch/pytorch#193960"
KIND = "graph"
BACKENDS = ("cpp",)
CULPRIT = "a subgraph inherits the outer graph's donated buffers"
COMPILE = {}
BACKWARD = True


@torch.compiler.nested_compile_region
def block(y):
    return y + y.tanh()


def fn(x):
    return block(block(x.sin()).sin()).sin()


def inputs():
    return [(torch.linspace(-1, 1, 24, requires_grad=True),)]
