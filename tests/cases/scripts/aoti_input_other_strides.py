"""A package reads an input as if it had the example's strides, so a transposed one gives other
numbers."""

import tempfile

import torch
import torch._inductor

SOURCE = "pytorch/pytorch#122784"
KIND = "borderline"
BACKENDS = ("cpp",)
CULPRIT = "a package does not check its inputs' strides by default"
STANDALONE = True


class Project(torch.nn.Module):
    def forward(self, frames, points):
        return (frames * points[:, None]).sum(-1)


if __name__ == "__main__":
    torch.manual_seed(0)
    points = torch.randn(6, 4)
    program = torch.export.export(Project(), (torch.randn(6, 3, 4), points))
    frames = torch.randn(6, 4, 3).transpose(1, 2)
    with tempfile.TemporaryDirectory() as folder:
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/net.pt2")
        actual = torch._inductor.aoti_load_package(path)(frames, points)
    print("same" if torch.allclose(actual, Project()(frames, points), atol=1e-4) else "differs")
