"""The optional pass that splits a small addmm into multiply and sum ignores alpha and beta."""

import torch

SOURCE = "pytorch/pytorch#196577"
KIND = "graph"
BACKENDS = ("cpp", "triton")
CULPRIT = "post_grad decompose_mm_pass (decompose_addmm)"
COMPILE = {"options": {"post_grad_fusion_options": {"decompose_mm_pass": {}}}}


def fn(bias, a, b):
    return torch.addmm(bias, a, b, beta=0.25, alpha=2.0)


def inputs():
    torch.manual_seed(0)
    return [
        (
            torch.randn(24),
            torch.randn(1, 32),
            torch.randn(32, 24),
        )
    ]
