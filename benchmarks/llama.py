"""A small Llama in plain torch, for the benchmarks that must not need transformers."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 8)

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)
        return wide.to(x.dtype) * self.weight


def rotations(length, head_width):
    """The cosines and sines of rotary embeddings."""
    rates = torch.logspace(0, -4, head_width // 2).repeat(2)
    angles = torch.outer(torch.arange(length), rates)
    return angles.cos(), angles.sin()


class Block(nn.Module):
    """It has the proportions of Llama 3 8B: four query heads for each key, and an MLP of 3.5."""

    def __init__(self, width, heads=4, dropout=0.0):
        super().__init__()
        self.head_width, self.dropout = width // heads, nn.Dropout(dropout)
        self.attention_norm, self.mlp_norm = Norm(width), Norm(width)
        self.q, self.k, self.v, self.o, self.gate, self.up = (
            nn.Linear(width, int(width * ratio), bias=False)
            for ratio in (1, 1 / 4, 1 / 4, 1, 3.5, 3.5)
        )
        self.down = nn.Linear(self.up.out_features, width, bias=False)

    def forward(self, x, cos, sin):
        def heads(projection):
            return projection(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2)

        def rotated(x):
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        normed = self.attention_norm(x)
        q, k, v = rotated(heads(self.q)), rotated(heads(self.k)), heads(self.v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.dropout(self.o(mixed.transpose(1, 2).flatten(2)))
        normed = self.mlp_norm(x)
        return x + self.dropout(self.down(F.silu(self.gate(normed)) * self.up(normed)))


class Llama(nn.Module):
    """Gives its loss on a batch of tokens. Each block is checkpointed."""

    def __init__(self, layers, width, vocabulary, length, dropout):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, dropout=dropout) for _ in range(layers))
        self.norm, self.head = Norm(width), nn.Linear(width, vocabulary, bias=False)
        self.cos, self.sin = map(nn.Buffer, rotations(length, self.blocks[0].head_width))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, self.cos, self.sin, use_reentrant=False)
        logits = self.head(self.norm(x)).float()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
