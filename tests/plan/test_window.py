"""A window is small, runs in eager, and still holds the element that it was cut around."""

import contextlib
import inspect

import pytest
import torch
from torch.nn import functional as F

from acccheck.graph_check.printed_graph import PrintedGraph
from acccheck.plan import Op, Slice
from acccheck.plan.slicing import all_values
from acccheck.plan.window import SLACK, slice_window

ELEMENTS = 256


def sliced(fn):
    printed = PrintedGraph(torch.fx.symbolic_trace(fn))
    ops, outputs = printed.ops, printed.outputs
    return Slice(tuple(inspect.signature(fn).parameters), (), ops, outputs)


def narrowed(part, inputs, position):
    """The window, its value of the element in focus, and that of the whole."""
    window = slice_window(part, inputs, "cpu", {0: position}).narrowed(ELEMENTS)
    smaller = Slice(part.inputs, part.symbols, window.ops, part.outputs)
    output = part.outputs[0]
    in_window = all_values(smaller, list(window.values.values()), "cpu")[output][window.position]
    return window, in_window, all_values(part, inputs, "cpu")[output][position]


def gated(x):
    halves = x.view(6, 40, 512).chunk(2, -1)
    return F.silu(halves[0]) * halves[1]


def heads(x, cos):
    return (x.view(6, 50, 4, 16).transpose(1, 2) * cos).reshape(24, 50, 16)


def loss_gradient(x, y):
    return x.softmax(1) - (torch.ones_like(x).cumsum(1) == y.view(300, 1).expand(300, 70)).float()


@pytest.mark.parametrize(
    ("fn", "shapes", "position"),
    [
        (lambda x, y: (x * y).relu(), [(50_003,), (50_003,)], (31_234,)),
        (lambda x, y: (x * y).relu(), [(50_003,), (50_003,)], (50_002,)),
        (lambda x, b: x + b, [(256, 256), (256,)], (200, 3)),
        (lambda x, y: x + y.t(), [(192, 320), (320, 192)], (170, 290)),
        (gated, [(240, 512)], (4, 33, 201)),
        (heads, [(300, 64), (50, 16)], (22, 41, 7)),
        (lambda x, w: x * x.pow(2).mean(-1, True).rsqrt() * w, [(9, 70, 96), (96,)], (7, 55, 90)),
        (lambda x: x.sum(0), [(30, 3000)], (2500,)),
        (lambda x, w: (x @ w).exp(), [(500, 20), (20, 400)], (432, 321)),
        (loss_gradient, [(300, 70), (300,)], (250, 66)),
    ],
)
def test_the_wrong_element_keeps_its_value(fn, shapes, position):
    torch.manual_seed(0)
    inputs = [torch.randn(shape) for shape in shapes]
    window, in_window, in_whole = narrowed(sliced(fn), inputs, position)
    assert window.largest <= SLACK * ELEMENTS
    torch.testing.assert_close(in_window, in_whole)


def test_layouts_lanes_and_the_tail_stay():
    x = torch.randn(50_003, 5).t().contiguous().t()
    window, _, _ = narrowed(sliced(lambda x: x.sin()), [x], (31_234, 3))
    (rows, _), stride = window.values["x"].shape, window.values["x"].stride()
    assert (rows % 64, window.position[0] % 64, stride) == (50_003 % 64, 31_234 % 64, (1, rows))


def test_indices_are_folded_into_range_and_ignored_ones_stay():
    target = torch.tensor([-100, 700, 9000, 3])
    part = sliced(lambda x, y: F.cross_entropy(x, y))
    window, loss, _ = narrowed(part, [torch.randn(4, 20_000), target], ())
    assert window.largest <= SLACK * ELEMENTS and loss.isfinite()
    assert window.values["y"][0] == -100


def test_symbols_and_sizes_in_the_ops_follow():
    ops = (
        Op("rows", "aten.view.default(x, [s0, s1, 100])", "aten.view.default", ("x",)),
        Op("steps", "eager.iota(100, start=0, step=1, dtype=torch.int64, device=DEVICE)"),
        Op("both", "aten.add.Tensor(rows, steps)", "aten.add.Tensor", ("rows", "steps")),
        Op("flat", "aten.view.default(both, [s0 * s1, 100])", "aten.view.default", ("both",)),
    )
    part = Slice(("x",), ("s0", "s1"), ops, ("flat",))
    window, in_window, in_whole = narrowed(part, [torch.randn(900, 100), 30, 30], (777, 5))
    assert window.largest == 400 and in_window == in_whole


@pytest.mark.parametrize(
    "fn", [lambda x: x.nonzero(), lambda x: x.as_strided((9000,), (1,)), lambda x: x[1:] - x[:-1]]
)
def test_ops_that_allow_no_window_stay_whole(fn, capfd):
    whole = slice_window(sliced(fn), [torch.randn(10_007)], "cpu", {0: (5,)})
    assert whole.narrowed(ELEMENTS) is whole and whole.largest == 10_007
    assert not capfd.readouterr().err


def test_a_square_matmul_is_cut_by_its_rows_and_columns_and_not_its_terms():
    inputs = [torch.randn(320, 320), torch.randn(320, 320)]
    part = sliced(lambda x, w: x.t() @ w)
    window = slice_window(part, inputs, "cpu", {0: (200, 300)}).narrowed(320 * 16)
    x, w = window.values.values()
    assert len(x) == 320 and x.numel() < 320 * 320
    torch.testing.assert_close((x.t() @ w)[window.position], (inputs[0].t() @ inputs[1])[200, 300])


@pytest.mark.parametrize(
    ("fn", "sizes", "shape"),
    [
        (lambda x, i: F.dropout(x[i].view(4, 12, 5)).sum(0), (12, 4), (4, 5)),
        (lambda x, i: x[i][x[i] > -9].view(48, 5), (48, 16), (16, 5)),
    ],
    ids=["folded into a size", "with a size that depends on data"],
)
def test_one_size_is_made_smaller(fn, sizes, shape):
    part, inputs = sliced(fn), [torch.randn(12, 5), torch.arange(48) % 12]
    for guess in slice_window(part, inputs, "cpu", {}).resized(*sizes):
        smaller = Slice(part.inputs, (), guess.ops, part.outputs)
        with contextlib.suppress(RuntimeError):
            found = all_values(smaller, list(guess.values.values()), "cpu")[part.outputs[0]]
            break
    assert found.shape == shape
