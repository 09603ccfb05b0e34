"""Any box of any output, computed from its piece of the tape, is that box of the whole."""

import gc
import random
import weakref

import pytest
import torch
import torch.nn.functional as F

from acccheck.base import boxes
from acccheck.reference import memory, rng
from acccheck.trace.record import record_shapes
from acccheck.verdict.partition import Operands, Partition, eager_outputs
from tests.verdict.kernels import as_tuple, aten, randn, rope

X, Y = randn(4, 6, 8), randn(4, 6, 8, seed=1)
INDEX = torch.randint(6, (4, 6, 8), generator=torch.Generator().manual_seed(0))


def written_through_a_view(x, y, index):
    return memory.mutated(x * 2, lambda it: it[1:3, :, 2].copy_(y[:2, :, 0].exp()))


REFERENCES = {
    "broadcast": lambda x, y, i: (x * y[0] + y[:, :1]).relu().to(torch.bfloat16),
    "merged and split": lambda x, y, i: (x.exp().view(24, 8) + 1).view(2, 12, 2, 4) * 2,
    "misaligned rows": lambda x, y, i: x.exp()[:, :-1].reshape(20, 8).view(10, 16).sin(),
    "regrouped": lambda x, y, i: x.exp().view(6, 4, 8, 1).squeeze(3).unsqueeze(0) + 1,
    "permuted": lambda x, y, i: (x.exp().permute(2, 0, -2).transpose(0, 1) * 2)[0].t(),
    "strided": lambda x, y, i: x.exp()[-3:, 1::2, -1] + y.cos()[1:, :3].select(2, 0),
    "split": lambda x, y, i: torch.mul(*x.exp().split(4, -1)) + y.sin().split([1, 4, 3], 2)[1],
    "unbound": lambda x, y, i: sum(x.exp().unbind(1)[2:4]),
    "rope": lambda x, y, i: rope(x * 2, y[0], y[1]),
    "promoting cat": lambda x, y, i: torch.cat([x.half(), y.exp(), i, x[:, :0]], 1),
    "stack": lambda x, y, i: torch.stack([x.exp(), y], 2),
    "expanded": lambda x, y, i: x.sum(1, keepdim=True).expand(3, -1, 6, -1) * 2,
    "reductions": lambda x, y, i: (
        x.exp().sum((0, 2)),
        *torch.var_mean(x, 1),
        *y.exp().max(-1, True),
    ),
    "along a row": lambda x, y, i: (x.softmax(1).cumsum(1).flip(1), *y.topk(2, 1), x.roll(1, 0)),
    "gather": lambda x, y, i: (x.exp().gather(1, i[:, :2]), y.exp().gather(2, i[:2, :3])),
    "index_select": lambda x, y, i: x.exp().index_select(1, i[0, 0]),
    "embedding": lambda x, y, i: F.embedding(i[0], x[0].exp()) * 2,
    "index": lambda x, y, i: (x.exp()[:, i[0]], y.exp()[i[0] % 4, :, i[1, :, :1]]),
    "index_put": lambda x, y, i: aten.index_put(x.exp(), [None, i[0, 0, :6] - 3], y, True),
    "in place": lambda x, y, i: memory.mutated(
        x[0].new_zeros(6, 8), lambda it: it.index_put_([i[:, :, 0]], y.exp(), True)
    ),
    "through a view": written_through_a_view,
    "scatter": lambda x, y, i: (x.exp().scatter_add(1, i, y), x.index_add(1, i[0, :, 0], y)),
    "loss gradient": lambda x, y, i: aten.nll_loss_backward(
        y[0, 0, 0],
        (s := x.view(24, 8).exp()),
        (t := i[..., 0].flatten()),
        y[1, 1],
        1,
        2,
        aten.nll_loss_forward(s, t, y[1, 1], 1, 2)[1],
    ),
    "losses": lambda x, y, i: (
        F.cross_entropy(x.view(24, 8), i[..., 0].flatten(), ignore_index=2, reduction="none"),
        F.cross_entropy(x.view(24, 8), i[..., 0].flatten(), y[0, 0].abs(), ignore_index=3),
        F.cross_entropy(x.view(24, 8), i[..., 0].flatten(), reduction="sum"),
    ),
    "slice_scatter": lambda x, y, i: x.exp().slice_scatter(y[:, :2], 1, 3, 5),
    "matmul": lambda x, y, i: (x.exp() @ y.mT, torch.addmm(x[0, 0, :6], x[0], y[0].t())),
    "pad": lambda x, y, i: F.pad(x.exp(), (1, -2), value=3.0),
    "factories": lambda x, y, i: (
        torch.full((4, 6, 8), 0.3) * x + torch.ones_like(y) + x.new_ones(8)
    ),
    "ranges": lambda x, y, i: torch.where(torch.arange(3, 387, 2).view(4, 6, 8) % 3 == i, x, 0.5),
    "random": lambda x, y, i: x * rng.normal([4, 6, 8], i[0, 0, 0].clone(), "cpp", None),
    "bitcast": lambda x, y, i: (x.exp().view(torch.int32) & 0xFF, (y * 2).view(torch.int16)),
    "strides of an input": lambda x, y, i: x.as_strided((5, 7), (9, 2), 3).exp(),
    "pool": lambda x, y, i: (F.avg_pool2d(x.exp(), 2), x.exp().unfold(2, 3, 2).amax(-1)),
    "library": lambda x, y, i: (
        F.conv1d(x.exp(), y[:2, :, :3]),
        *aten.native_layer_norm(x.exp(), [8], y[0, 0], None, 1e-5),
    ),
    "attention": lambda x, y, i: aten._scaled_dot_product_flash_attention_for_cpu(
        x.view(2, 2, 6, 8).exp(), y.view(2, 2, 6, 8), y.view(2, 2, 6, 8), attn_mask=x[0, :, :6]
    ),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_box_of_an_output(name):
    reference, inputs, dice = as_tuple(REFERENCES[name]), [X, Y, INDEX], random.Random(0)
    tape = record_shapes(reference, inputs)
    partition = Partition.of(tape, 1 << 20, share=False)
    cutter, operands = partition.cutter, Operands(partition, inputs)
    for slot, expected in zip(tape.outputs, reference(*inputs), strict=True):
        for _ in range(12):
            box = tuple(tuple(sorted(dice.sample(range(n + 1), 2))) for n in expected.shape)
            piece = cutter.piece([(slot, box)])
            (got,) = eager_outputs(piece.tape, operands.of(piece))
            torch.testing.assert_close(got, boxes.narrowed(expected, box))
    slot, shape = tape.outputs[0], tape.values[tape.outputs[0]].shape
    whole, one = (
        cutter.cost([(slot, box)]) for box in (boxes.whole(shape), ((0, 1),) * len(shape))
    )
    assert one.work <= whole.work * 0.6


@pytest.mark.parametrize(
    ("reference", "tile"),
    [
        (lambda x: x.softmax(-1), (4, 256)),
        (lambda x: x - x.mean(0), (128, 8)),
        (lambda x: x.t().exp(), (256, 4)),
        (lambda x: x.exp().sum(0), (8,)),
    ],
    ids=["rows", "columns", "transposed", "column sums"],
)
def test_the_cut_follows_the_reductions_and_the_layout(reference, tile):
    tape = record_shapes(as_tuple(reference), [torch.empty(128, 256)])
    partition = Partition.of(tape, 1024, share=True)
    assert {boxes.shape_of(found.boxes[0]) for found in partition.tiles} == {tile}
    assert not partition.shared


def test_a_piece_that_is_joined_from_several_boxes_is_freed_without_gc():
    tape = record_shapes(lambda x: (x.exp().view(-1),), [X])
    cutter = Partition.of(tape, 1 << 20, share=False).cutter
    gc.disable()
    try:
        piece = cutter.piece([(tape.outputs[0], ((3, 100),))])
        assert any(step.name == "cat" for step in piece.tape.steps)
        freed = weakref.ref(piece.tape)
        del piece
        assert freed() is None
    finally:
        gc.enable()


def test_a_tape_that_reads_the_memory_of_a_computed_value_is_not_cut():
    tape = record_shapes(lambda x: (x.exp()[1:].as_strided((9,), (2,), 0),), [X])
    assert Partition.of(tape, 8, share=True) is None
