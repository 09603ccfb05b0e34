"""A forward hook that is added after the first call never runs."""

import torch

SOURCE = "pytorch/pytorch#117758"
KIND = "trace"
BACKENDS = ("cpp",)
CULPRIT = "Dynamo: no guard on a module's empty hook table"
STANDALONE = True


def steered(wrap):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))
    run, x = wrap(net), torch.randn(3, 8)
    with torch.no_grad():
        run(x)
        net[1].register_forward_hook(lambda module, args, out: out + 1)
        return run(x)


if __name__ == "__main__":
    print(
        "same"
        if torch.allclose(steered(torch.compile), steered(lambda f: f), atol=1e-4)
        else "differs"
    )
