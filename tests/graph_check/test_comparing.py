import torch

import acccheck
from tests.backends import INTERPRETER, on
from tests.harness import uncached

aten = torch.ops.aten


def slightly_wrong_moment(graph):
    node = next(n for n in graph.nodes if n.target is aten.sub.Tensor and n.meta["val"].dim())
    with graph.inserting_after(node):
        scaled = graph.call_function(aten.mul.Tensor, (node, 1.002))
    scaled.meta.update(node.meta)
    node.replace_all_uses_with(scaled, lambda user: user is not scaled)


@on(INTERPRETER)
def test_an_optimizers_fault_below_bfloat16_rounding_is_found_and_its_state_left_alone(backend):
    torch.manual_seed(0)
    weights = [torch.randn(8, 8).bfloat16().requires_grad_() for _ in range(2)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights, 2e-5)
    optimizer.step()
    options = {"post_grad_custom_post_pass": slightly_wrong_moment}
    with uncached(), acccheck.checking() as report:
        torch.compile(optimizer.step, options=options)()
    (failure,) = report.failures
    assert failure.name == "post_grad" and "slightly_wrong_moment" in failure.culprit
    assert [int(state["step"]) for state in optimizer.state.values()] == [2, 2]
