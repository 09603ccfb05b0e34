"""A one-element buffer that the model updates is folded into a constant, so a packaged counter
never advances."""

import tempfile

import torch
import torch._inductor

SOURCE = "pytorch/pytorch#165444"
KIND = "aoti"
BACKENDS = ("cpp",)
CULPRIT = "constant_fold_uniform_value on a buffer that AOTInductor has unlifted"
STANDALONE = True


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.ones(1))

    def forward(self, x):
        self.step.add_(1)
        return x * self.step


def three_calls(net):
    return torch.stack([net(torch.ones(8)) for _ in range(3)])


if __name__ == "__main__":
    program = torch.export.export(Net(), (torch.ones(8),))
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/net.pt2")
        actual = three_calls(torch._inductor.aoti_load_package(path))
    print("same" if torch.equal(actual, three_calls(Net())) else "differs")
