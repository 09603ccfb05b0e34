"""The program that `acccheck demo` runs. It knows nothing of acccheck, as a user's would not."""

import sys

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
        scores = (q @ k.mT * q.size(-1) ** -0.5).masked_fill(future, -torch.inf)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        hidden = torch.relu(self.up(self.norm2(x)))
        return x + self.down(hidden)


def main() -> None:
    if "--plant-bug" in sys.argv:
        from torch._inductor import config

        config.triton.inject_relu_bug_TESTING_ONLY = "accuracy"
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Embedding(100, 32), Block(32, 4), nn.LayerNorm(32), nn.Linear(32, 100)
    )
    model = torch.compile(layers.forward)
    with torch.no_grad():
        logits = model(torch.randint(100, (2, 16)))
    print("next tokens:", logits[:, -1].argmax(-1).tolist(), flush=True)


if __name__ == "__main__":
    main()
