"""A function allowed in the graph inside a checkpoint is cached by its name, so after it changes
the old code still runs. Needs the graph caches on."""

import uuid

import torch
from torch.utils.checkpoint import checkpoint

SOURCE = "pytorch/pytorch#194658"
KIND = "cache"
BACKENDS = ("cpp",)
CULPRIT = "AOTAutograd cache: subgraphs are not checked for safety"
STANDALONE = True

torch.compiler.config.cache_key_tag = uuid.uuid4().hex  # start from a cold graph cache
settings = {"temperature": 1.0}


@torch.compiler.allow_in_graph
def soften(x):
    return (x / settings["temperature"]).tanh()


def layer(x):
    return checkpoint(lambda t: soften(t) + 1, x, use_reentrant=False)


if __name__ == "__main__":
    x = torch.linspace(-1, 1, 24, requires_grad=True)
    for settings["temperature"] in (0.5, 4.0):  # the second round stands for a new run
        torch._dynamo.reset()
        actual = torch.compile(layer)(x)
        actual.sum().backward()
    print("same" if torch.allclose(actual, layer(x)) else "differs")
