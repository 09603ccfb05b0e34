"""Two modulated layer norms take their shifts and scales from one table. A sum that is fused with a
sum over the other axis should land in a slice of the table's gradient, and that slice is never
written. Inductor keeps this fusion for GPUs."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#193061"
KIND = "kernel"
BACKENDS = ("triton",)
CULPRIT = "mix-order reduction: the final sum rebinds a view into a concatenation"
COMPILE = {
    "options": {
        "triton.mix_order_reduction": True,
        "triton.mix_order_reduction_non_strict_mode": True,
    }
}
BACKWARD = True


def fn(x, table, w):
    shift_a, scale_a, shift_b, scale_b = table.chunk(4, 1)
    x = x + (F.layer_norm(x, (32,)) * (1 + scale_a) + shift_a) @ w
    return (x + (F.layer_norm(x, (32,)) * (1 + scale_b) + shift_b) @ w).sin()


def inputs():
    torch.manual_seed(0)
    x, table = torch.randn(1, 96, 32, requires_grad=True), torch.randn(1, 4, 32, requires_grad=True)
    return [(x, table, torch.randn(32, 32) / 8)]
