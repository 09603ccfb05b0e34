"""A case of tests/cases in the middle of a four-layer model."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

WIDTH, BATCH = 16, 5
# What becomes of the case's results: they feed the later layers, are returned, or both.
BURIALS = ("both", "fed", "returned")


class Middle(nn.Module):
    def __init__(self, fn, feeds):
        super().__init__()
        self.fn, self.feeds = fn, feeds

    def forward(self, h, arguments):
        results = tree_leaves(self.fn(*arguments))
        for result in results if self.feeds else ():
            h = h + result.float().sin().mean()
        return h, results


class Buried(nn.Module):
    def __init__(self, fn, burial):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.middle, self.exposed = Middle(fn, burial != "returned"), burial != "fed"

    def forward(self, x, *arguments):
        h = self.layers[0](x).tanh()
        h = self.layers[1](h).sigmoid()
        h, results = self.middle(h, arguments)
        h = self.layers[2](h).tanh()
        h = self.layers[3](h)
        return (h, *results) if self.exposed else (h,)


def run(case, burial, *, compiled):
    """All that the caller can see after each call: results, arguments and gradients."""
    torch.manual_seed(0)
    model, x = Buried(case.fn, burial), torch.randn(BATCH, WIDTH)
    call = torch.compile(model, **case.COMPILE) if compiled else model
    backward, seen = getattr(case, "BACKWARD", False), []
    for arguments in case.inputs():
        with torch.set_grad_enabled(backward):
            results = call(x, *arguments)
        if backward:
            sum(result.sum() for result in results).backward()
        seen += [*results, *arguments, *(a.grad for a in arguments if a.grad is not None)]
    return [tensor.detach() for tensor in seen]
