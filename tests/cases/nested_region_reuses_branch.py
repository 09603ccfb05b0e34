"""A compile region that calls another is traced once and reused for layers whose flag takes the
other branch of the inner one."""

import torch

SOURCE = "pytorch/pytorch#192905"
KIND = "trace"
BACKENDS = ("cpp",)
CULPRIT = "Dynamo: reuse of a nested_compile_region ignores the inner region's guards"
COMPILE = {"fullgraph": True}


class Block(torch.nn.Module):
    def __init__(self, gated):
        super().__init__()
        self.gated = gated


@torch.compiler.nested_compile_region
def activate(block, x):
    return x * x.sigmoid() if block.gated else x.tanh()


@torch.compiler.nested_compile_region
def residual(block, x):
    return x + activate(block, x)


BLOCKS = [Block(True), Block(False), Block(False)]


def fn(x):
    for block in BLOCKS:
        x = residual(block, x)
    return x


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(4, 16),)]
