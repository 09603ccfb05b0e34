"""A tiny model that has whatever a combination puts inside the compiled graph.

Matmuls stand between the set-ups, so that few of them share a kernel and the kernel cache hits.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C._distributed_c10d import _create_work_from_future
from torch.distributed import _functional_collectives as collectives
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, CACHE_LENGTH = 8, 16, 4

DRAWS = {
    "none": lambda h: h,
    "dropout": lambda h: F.dropout(h, 0.2),
    "randn": lambda h: h + 0.1 * torch.randn_like(h),
    "bernoulli": lambda h: h * torch.bernoulli(h.detach().sigmoid()),
    "exponential": lambda h: h * torch.empty_like(h).exponential_(),
    "randperm": lambda h: h * (0.5 + torch.randperm(WIDTH, device=h.device).to(h.dtype) / WIDTH),
}

# Effects are counted on the job's device, since a replayed CUDA graph runs no Python.
effects: dict[str, Tensor] = {}


@torch.library.custom_op("combinations::send", mutates_args=())
def send(x: Tensor) -> Tensor:
    effects["custom op"].add_(1)
    return x * 0.5


send.register_fake(torch.empty_like)
send.register_autograd(lambda _, gradient: gradient * 0.5)


class TwoEqualRanks(dist.ProcessGroup):
    """A process group whose other rank has the same data. It needs no network, on any device."""

    def allreduce(self, tensors, options):
        effects["collective"].add_(1)
        for tensor in tensors:
            tensor.mul_(2)
        future = torch.futures.Future()
        future.set_result(None)
        return _create_work_from_future(future)


_GROUP = TwoEqualRanks(0, 2)
torch._C._distributed_c10d._register_process_group("combinations", _GROUP)


def all_reduce(x):
    return collectives.wait_tensor(torch.ops._c10d_functional.all_reduce(x, "sum", "combinations"))


class InBackward(torch.autograd.Function):
    """Has no effect in the forward, and passes the gradient through `function`."""

    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.function(gradient), None


class AddsUpGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient.mean(0))
        return gradient, None


class Block(nn.Module):
    """Returns the next activation, and scores from which a second loss can be made."""

    def __init__(self, chosen):
        super().__init__()
        self.chosen, self.draw = chosen, DRAWS[chosen.draw]
        self.up, self.mix, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.norm = nn.BatchNorm1d(WIDTH, affine=False)
        self.register_buffer("banned", torch.ones(ROWS, WIDTH, dtype=torch.bool).triu(4))
        self.register_buffer("average", torch.zeros(WIDTH))
        self.register_buffer("cache", torch.zeros(CACHE_LENGTH, WIDTH))
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))

    def rewind(self):
        """The next call fills the cache's last slot, so one more would write out of range."""
        self.position.fill_(CACHE_LENGTH - 1)

    def forward(self, x):
        h = self.up(self._write(x))
        if self.chosen.inner_checkpoint == "yes":
            h, scores = checkpoint(self._attend, h, use_reentrant=False)
        else:
            h, scores = self._attend(h)
        return x + self._communicate(h), scores

    def _write(self, x):
        if self.chosen.writes == "average":
            self.average.mul_(0.9).add_(0.1 * x.detach().mean(0))
        elif self.chosen.writes == "batch norm":
            return self.norm(x)
        elif self.chosen.writes == "cache":
            self.cache.index_copy_(0, self.position, x.detach()[:1].to(self.cache.dtype))
            self.position.add_(1)
        elif self.chosen.writes == "in backward":
            return AddsUpGradients.apply(x, self.average)
        return x

    def _attend(self, h):
        h = h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-3)
        scores = self.mix(self.draw(h.tanh())) * 2.5
        masked = scores
        if self.chosen.mask != "none":
            masked = scores.masked_fill(self.banned, -torch.inf)
        return self.down(masked.softmax(-1)), masked if self.chosen.mask == "output" else scores

    def _communicate(self, h):
        if self.chosen.custom_op == "forward":
            h = send(h)
        elif self.chosen.custom_op == "backward":
            h = InBackward.apply(h, send)
        if self.chosen.collective == "forward":
            h = h + all_reduce(h.detach() * 0.25)
        elif self.chosen.collective == "backward":
            h = InBackward.apply(h, all_reduce)
        return h


class Stack(nn.Sequential):
    def forward(self, x):
        for block in self:
            x, scores = block(x)
        return x, scores

    def rewind(self):
        for block in self:
            block.rewind()
