"""Under a memory budget the backward draws the dropout mask again, so the gradient belongs to
another mask than the output."""

import torch
import torch._functorch.config
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#190758"
KIND = "random"
BACKENDS = ("cpp",)
CULPRIT = "min-cut partitioner with activation_memory_budget"
STANDALONE = True

torch._functorch.config.activation_memory_budget = 0.0


def layer(x):
    return F.dropout(x.exp(), 0.4)


def masks_agree(fn):
    torch.manual_seed(0)
    x = torch.randn(16, 48, requires_grad=True)
    y = fn(x)
    y.sum().backward()
    return torch.equal(y == 0, x.grad == 0)


if __name__ == "__main__":
    print("same" if masks_agree(torch.compile(layer)) == masks_agree(layer) else "differs")
