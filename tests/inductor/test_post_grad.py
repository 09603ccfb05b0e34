"""A printed graph is read back as the same graph, and a cached one is told from a fresh one."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from acccheck.base.skips import Skip
from acccheck.graphs.call import run_graph
from acccheck.inductor.post_grad import difference, graph_of


def traced(function, *args, mode="real"):
    return make_fx(function, tracing_mode=mode)(*args)


def read_back(module):
    text = module.print_readable(False, include_stride=True, include_device=True)
    return graph_of(text, dict(module.named_buffers()))


def varied(x):
    values, order = (x + torch.tensor([1.0, 2.0, 3.0])).sort()
    rows = torch.full((x.shape[0] // 2 + 1,), -torch.inf, device="cpu", dtype=torch.float64)
    return values, order, rows, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def test_a_graph_with_sizes_constants_and_subgraphs_is_read_back():
    module = traced(varied, torch.randn(4, 3), mode="symbolic")
    x = torch.randn(6, 3)
    torch.testing.assert_close(run_graph(read_back(module), x), varied(x))
    assert difference(read_back(module), module) is None


@pytest.mark.parametrize(
    ("fresh", "dtype", "found"),
    [
        (lambda x: x / 255, torch.float16, None),
        (lambda x: torch.constant_pad_nd(x / 255, [0, 3]), torch.float16, None),
        (
            lambda x: x / 254,
            torch.float16,
            "has aten.div.Tensor(255) and lacks aten.div.Tensor(254)",
        ),
        (lambda x: x / 255, torch.bfloat16, "has aten.div.Tensor in f16, not bf16"),
    ],
)
def test_what_counts_as_another_graph(fresh, dtype, found):
    cached = read_back(traced(lambda x: x / 255, torch.ones(4).half(), mode="fake"))
    assert difference(cached, traced(fresh, torch.ones(4, dtype=dtype), mode="fake")) == found


@pytest.mark.parametrize("text", ["", "class A:\n def forward(self): return <object at 0x1>"])
def test_text_that_is_no_graph_is_a_skip(text):
    with pytest.raises(Skip, match="cannot be read"):
        graph_of(text, {})
