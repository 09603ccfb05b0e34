"""With freezing, the compiled module keeps its first weights after load_state_dict, with no
recompilation or warning. Upstream documents this limit of freezing."""

import torch
import torch._inductor.config

SOURCE = "pytorch/pytorch#104984"
KIND = "graph"
BACKENDS = ("cpp",)
CULPRIT = "freezing: parameters become constants without a guard on their values"
STANDALONE = True

torch._inductor.config.freezing = True


def build():
    return torch.nn.Sequential(
        torch.nn.Linear(16, 24), torch.nn.ReLU(), torch.nn.Linear(24, 8)
    ).eval()


if __name__ == "__main__":
    torch.manual_seed(0)
    net, x = build(), torch.randn(4, 16)
    compiled = torch.compile(net)
    with torch.no_grad():
        compiled(x)
        net.load_state_dict(build().state_dict())
        print("same" if torch.allclose(compiled(x), net(x), atol=1e-5) else "differs")
