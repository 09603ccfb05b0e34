"""With denormals flushed, the kernel's fused multiply-add keeps a product that eager flushes."""

import torch

SOURCE = "torch.set_flush_denormal"
KIND = "benign"
BACKENDS = ("cpp",)
CULPRIT = "flushed denormals"
COMPILE = {}
BACKWARD = True
FLUSH_DENORMAL = True


def fn(x, weight):
    return (x * 40).softmax(-1) * weight


def inputs():
    torch.manual_seed(0)
    return [(torch.randn(16, 64, requires_grad=True), torch.randn(16, 64))]
