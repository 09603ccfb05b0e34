"""Which arguments a custom op writes is not in the cache key, so after that is corrected the call
stays removed. Needs the graph caches on."""

import uuid

import torch

SOURCE = "pytorch/pytorch#187319"
KIND = "cache"
BACKENDS = ("cpp",)
CULPRIT = "AOTAutograd and FX graph cache keys"
STANDALONE = True

torch.compiler.config.cache_key_tag = uuid.uuid4().hex  # start from a cold graph cache


def square_into(x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x * x)


def layer(x):
    out = torch.zeros_like(x)
    torch.ops.cases.square_into(x, out)
    return out + 1


if __name__ == "__main__":
    x = torch.linspace(-1, 1, 24)
    for written in ([], ["out"]):  # the second round stands for a new run after an edit
        op = torch.library.custom_op("cases::square_into", square_into, mutates_args=written)
        op.register_fake(lambda x, out: None)
        torch._dynamo.reset()
        actual = torch.compile(layer)(x)
    print("same" if torch.allclose(actual, layer(x)) else "differs")
