"""A head that the loss does not use gets a gradient of zeros instead of None, so AdamW decays
it."""

import torch

SOURCE = "pytorch/pytorch#186355"
KIND = "autograd"
BACKENDS = ("cpp",)
CULPRIT = "AOTAutograd fills in zeros for the tangents of unused outputs"
STANDALONE = True


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.main, self.spare = (torch.nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = self.trunk(x).relu()
        return self.main(x), self.spare(x)


def spare_weight(wrap):
    torch.manual_seed(0)
    net = Net()
    run, optimizer = wrap(net), torch.optim.AdamW(net.parameters(), lr=0.1, weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        run(torch.randn(4, 8))[0].square().mean().backward()
        optimizer.step()
    return net.spare.weight.detach()


if __name__ == "__main__":
    print(
        "same"
        if torch.allclose(spare_weight(torch.compile), spare_weight(lambda f: f))
        else "differs"
    )
