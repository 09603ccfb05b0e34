"""With layout optimisation forced, the gradient of a convolution's input comes back
channels-last."""

import torch
import torch.nn.functional as F

SOURCE = "pytorch/pytorch#197514"
KIND = "strides"
BACKENDS = ("cpp",)
CULPRIT = "layout optimisation of aten.convolution_backward"
STANDALONE = True


def fn(x, w):
    return F.conv2d(x, w, stride=2, padding=1)


def strides(f):
    torch.manual_seed(0)
    x, w = torch.randn(2, 3, 6, 6, requires_grad=True), torch.randn(4, 3, 3, 3, requires_grad=True)
    return torch.autograd.grad(f(x, w).sum(), x)[0].stride()


if __name__ == "__main__":
    print(
        "same"
        if strides(torch.compile(fn, options={"force_layout_optimization": True})) == strides(fn)
        else "differs"
    )
