"""An ordered custom op keeps the tensor that it is given, and the buffer is then reused for another
value."""

import torch

SOURCE = "pytorch/pytorch#188301"
KIND = "program"
BACKENDS = ("cpp",)
CULPRIT = "buffer reuse after an effectful op"
STANDALONE = True

KEPT = []


@torch.library.custom_op("cases::keep", mutates_args=())
def keep(x: torch.Tensor) -> None:
    KEPT.append(x)


keep.register_fake(lambda x: None)
keep.register_effect(torch.library.EffectType.ORDERED)


def layers(x, w):
    for _ in range(3):
        x = x @ w
        keep(x)
        x = torch.tanh(x)
    return x.sum()


def activations(f):
    torch.manual_seed(0)
    KEPT.clear()
    f(torch.randn(4, 16), torch.randn(16, 16))
    return torch.stack(KEPT)


if __name__ == "__main__":
    print(
        "same"
        if torch.allclose(activations(torch.compile(layers)), activations(layers), atol=1e-4)
        else "differs"
    )
