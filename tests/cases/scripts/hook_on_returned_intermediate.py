"""Two outputs of one graph are no longer linked by autograd, so a hook on the first does not see
the gradient of the second."""

import torch

SOURCE = "pytorch/pytorch#91468"
KIND = "autograd"
BACKENDS = ("cpp",)
CULPRIT = "AOTAutograd: one autograd node for the graph"
STANDALONE = True


def layers(x):
    hidden = x.tanh()
    return hidden, hidden.square().sum()


def gradient(fn):
    x = torch.linspace(-1, 1, 24, requires_grad=True)
    hidden, loss = fn(x)
    hidden.register_hook(lambda g: None if g is None else g.clamp(-0.1, 0.1))
    loss.backward()
    return x.grad


if __name__ == "__main__":
    print(
        "same" if torch.allclose(gradient(torch.compile(layers)), gradient(layers)) else "differs"
    )
