"""Launches that are far larger than the memory cap, which is lowered to make them so."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from acccheck.base import isolation
from acccheck.reference import eager, memory, rng
from acccheck.tolerance import Tolerances
from acccheck.verdict import Judge, decide
from tests.verdict import kernels as k
from tests.verdict.kernels import as_tuple, aten, computed_in, randn

CAP = 1 << 20
ROWS, COLUMNS = 192, 512
BF16 = torch.bfloat16
DTYPES = (torch.float32, BF16)


def labels(count, classes):
    return torch.randint(classes, (count,), generator=torch.Generator().manual_seed(0))


def cross_entropy(logits, y, target):
    shifted = logits.float() - (top := logits.float().amax(1, True))
    log_total = shifted.exp().sum(1, True).log()
    return top, log_total, -(shifted - log_total).gather(1, target[:, None]).mean()


def cross_entropy_backward(logits, y, target):
    picked = torch.where(target[:, None] == torch.arange(COLUMNS), -1 / ROWS, 0.0)
    grad = picked - (logits.float() - 6).exp() * picked.sum(1, True)
    return grad.to(logits.dtype)


def norm_backward(x, grad, _):
    wide, grad = x.float(), grad.float()
    normed = wide * (rstd := (wide.pow(2).mean(1, True) + 1e-6).rsqrt())
    dx = (grad - normed * (grad * normed).mean(1, True)) * rstd
    return dx.to(x.dtype), (grad * normed).sum(0).to(x.dtype)


def embedding_backward(grad, y, target):
    zeros = torch.zeros(ROWS, COLUMNS)
    return memory.mutated(zeros, lambda it: it.index_put_([target % 7], grad.float(), True))


def histogram(x, y, target):
    bins = (torch.arange(x.numel()) * 7) % 100
    return torch.zeros(100).index_add(0, bins, x.float().flatten().abs())


def flat_scatter(x, y, target):
    places = (target[:, None] * 1000 + torch.arange(8)).flatten() % x.numel()
    return x.float().flatten().scatter_add(0, places, y.float()[:, :8].flatten())


def dropout(x, y, target):
    return (rng.uniform([ROWS, COLUMNS], target[0].clone(), "cpp", None) > 0.1) * x * (1 / 0.9)


def flex(x, y, _):
    q, kv = x.view(1, 2, -1, 16)[:, :, :136], y.view(1, 1, -1, 16)[:, :, :136]
    counts, columns = torch.full((1, 1, 2), 2), torch.arange(2).expand(1, 1, 2, 2)
    mask = (136, 136, counts, columns, None, None, 128, 128, lambda b, h, i, j: i >= j)
    return eager.flex_attention(q, kv, kv * 0.5, lambda s, *_: s, mask, 0.25, {})[:2]


KERNELS = {
    "swiglu": lambda x, y, _: x * x.sigmoid() * y,
    "softmax": lambda x, y, _: k.softmax(x.float()).to(x.dtype),
    "column sums": lambda x, y, _: (x * y).sum(0),
    "centred columns": lambda x, y, _: x - x.mean(0),
    "centred": lambda x, y, _: x - (x + 1).mean(),
    "standardized": lambda x, y, _: (*(m := aten.var_mean.correction(x + 2)), (x - m[1]) / m[0]),
    "scaled by its peak": lambda x, y, _: x.float() / x.abs().amax(),
    "squared norm": lambda x, y, _: x.float().pow(2).sum(),
    "count": lambda x, y, _: (x.float().sigmoid() > 0.6).sum(),
    "argmax of means": lambda x, y, _: x.float().relu().mean(1).argmax(),
    "cross entropy": cross_entropy,
    "its backward": cross_entropy_backward,
    "norm backward": norm_backward,
    "embedding backward": embedding_backward,
    "histogram": histogram,
    "flat scatter": flat_scatter,
    "segment sums": lambda x, y, _: aten.index_put(
        torch.zeros(50), [torch.arange(x.numel()).view(x.shape) % 99 - 50], x.float().abs(), True
    ),
    "segment maxima": lambda x, y, _: y[0].scatter_reduce(
        0, torch.arange(x.numel()) % COLUMNS, x.flatten(), "amax"
    ),
    "dropout": dropout,
}


def inputs_of(dtype, seed=0):
    x, y = (randn(ROWS, COLUMNS, seed=seed + at, dtype=dtype) for at in range(2))
    return [x, y, labels(ROWS, COLUMNS)]


def spoiled(output):
    """With up to four wrong elements, and their positions."""
    wrong = output.clone(memory_format=torch.contiguous_format)
    flat = sorted({output.numel() * share // 4 for share in range(3)} | {output.numel() - 1})
    wrong.view(-1)[flat] += (wrong.view(-1)[flat].abs() / 4 + 1).to(wrong.dtype)
    return wrong, {
        tuple(map(int, torch.unravel_index(torch.tensor(at), wrong.shape))) for at in flat
    }


class Largest(TorchDispatchMode):
    """The most bytes that one real tensor made inside takes."""

    bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not (op.is_view or op._schema.is_mutable):
            self.bytes = max(self.bytes, result.nbytes * (not result.is_meta))
        return result


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        *(pytest.param(f, d, id=f"{name}, {d}") for name, f in KERNELS.items() for d in DTYPES),
        pytest.param(flex, BF16, id="flex attention"),
    ],
)
def test_a_right_kernel_passes_and_wrong_elements_are_found(kernel, dtype):
    judge, inputs = Judge(as_tuple(kernel), max_bytes=CAP), inputs_of(dtype)
    right = computed_in(torch.float64, kernel, *inputs)
    verdict = judge(inputs, right)
    assert verdict.passed, verdict
    for at, output in enumerate(right):
        wrong, positions = spoiled(output)
        verdict = judge(inputs, [*right[:at], wrong, *right[at + 1 :]])
        (mismatch,) = verdict.mismatches
        assert (mismatch.output, mismatch.mismatched) == (at, len(positions))
        assert {sample.position for sample in mismatch.samples} == positions


def test_no_tensor_of_the_launchs_size_is_made():
    inputs = inputs_of(BF16)
    dx, dw = computed_in(torch.float64, norm_backward, *inputs)
    wrong = [spoiled(dx)[0], dw]
    with Largest() as largest:
        verdict = Judge(norm_backward, max_bytes=CAP // 4)(inputs, wrong)
    assert (verdict.mismatches[0].mismatched, verdict.expected, verdict.masks) == (4, (), (None,))
    assert 0 < largest.bytes < dx.nbytes / 2


def test_a_failure_comes_with_eagers_outputs_and_a_mask_where_they_fit():
    x = inputs_of(BF16)[0]
    with mock.patch("acccheck.verdict.judge._CPU_ELEMENTS", 4096):
        judge = Judge(lambda x: ((x * 2).relu(), x.sum(0)))
        verdict = judge([x], [x * 2 + 1, x.sum(0)])
        assert torch.equal(judge.expected([x])[0], (x * 2).relu())
    assert torch.equal(verdict.expected[0], (x * 2).relu())
    torch.testing.assert_close(verdict.expected[1], x.sum(0))
    assert torch.equal(verdict.masks[0], x * 2 + 1 != (x * 2).relu())
    assert [mismatch.mismatched for mismatch in verdict.mismatches] == [verdict.masks[0].sum()]


@pytest.mark.parametrize("name", ["swiglu", "softmax", "column sums", "its backward"])
def test_a_factor_below_one_unit_is_found(name):
    inputs = inputs_of(BF16)
    wide = as_tuple(KERNELS[name])(*(t.float() if t.is_floating_point() else t for t in inputs))
    judge = Judge(as_tuple(KERNELS[name]), max_bytes=CAP, literals=())
    assert judge(inputs, [wide[0].to(BF16)]).passed
    assert judge(inputs, [(wide[0] * 1.001).to(BF16)]).mismatches


def test_a_long_sum_of_equal_terms_may_drift():
    x = torch.full((1 << 16,), 0.1)
    lanes = k.sequential_sum(x.view(-1, 8))
    assert abs(lanes.sum() / x.double().sum() - 1) > 2e-5
    assert Judge(lambda x: (x.sum(),), max_bytes=CAP)([x], [lanes.sum()]).passed
    assert Judge(lambda x: (x.sum(),), max_bytes=CAP)([x], [x.sum() * 1.001]).mismatches


def test_a_carried_sum_that_may_overflow_is_not_failed():
    x = randn(1 << 16) * 1e37
    verdict = Judge(lambda x: (x.sum(),), max_bytes=CAP)([x], [torch.tensor(1.0)])
    assert "may overflow" in verdict.undecided


def test_a_wrong_dtype_and_the_users_own_tests():
    x = inputs_of(torch.float32)[0]
    reference, near = as_tuple(torch.sin), [x.sin() * 1.005]
    assert Judge(reference, max_bytes=CAP)([x], [x.sin().half()]).mismatches
    assert Judge(reference, Tolerances.parse("rtol=1e-2"), max_bytes=CAP)([x], near).passed
    assert Judge(reference, Tolerances.parse("rtol=1e-3"), max_bytes=CAP)([x], near).mismatches
    shapes = []
    judge = Judge(reference, comparator=lambda a, b: not shapes.append(b.shape), max_bytes=CAP)
    assert (judge([x], near).passed, shapes) == (True, [x.shape])


@pytest.mark.parametrize(
    "reference",
    [lambda x: x[x > 0].exp(), lambda x: x + 0 * torch.rand_like(x)],
    ids=["needs its data", "draws"],
)
def test_what_cannot_be_planned_from_shapes_is_judged_whole_if_it_fits(reference):
    x = inputs_of(torch.float32)[0]
    with mock.patch("acccheck.verdict.judge._CPU_ELEMENTS", 4096):
        assert Judge(reference)([x], reference(x))
        assert Judge(reference)([x], reference(x) * 1.01).mismatches
    with pytest.raises(MemoryError):
        Judge(reference, max_bytes=CAP // 8)([x], reference(x))


def test_an_index_out_of_range_raises():
    x, _, target = inputs_of(BF16)
    target[-1] = COLUMNS
    judge = Judge(lambda x, target: (x.exp().gather(1, target[:, None]),), max_bytes=CAP)
    with pytest.raises(IndexError):
        judge([x, target], [x[:, :1]])


@pytest.mark.parametrize("cap", [CAP, None], ids=["in tiles", "whole"])
def test_later_launches_need_no_decision_even_after_a_failure(cap):
    judge = Judge(as_tuple(KERNELS["softmax"]), max_bytes=cap)

    def launch(seed, is_wrong):
        inputs = inputs_of(torch.float32, seed)
        output = k.gpu_softmax(inputs[0])
        return inputs, [spoiled(output)[0] if is_wrong else output]

    assert judge(*launch(0, True)).mismatches
    assert all(judge(*launch(seed, False)) for seed in range(1, 6))
    with mock.patch.object(decide, "RULES", None):
        assert judge(*launch(5, False))
    assert judge(*launch(5, True)).mismatches


def test_the_gradient_of_eagers_own_loss():
    def gradient(logits, target):
        scores = logits.float().log_softmax(1)
        _, total = aten.nll_loss_forward(scores, target, None, 1, -100)
        picked = aten.nll_loss_backward(torch.ones(()), scores, target, None, 1, -100, total)
        return (aten._log_softmax_backward_data(picked, scores, 1, scores.dtype).to(logits.dtype),)

    x, _, target = inputs_of(BF16)
    right = ((x.double().softmax(1) - torch.eye(COLUMNS)[target]) / ROWS).to(BF16)
    assert Judge(gradient, max_bytes=CAP)([x, target], [right]).passed
    assert Judge(gradient, max_bytes=CAP)([x, target], [spoiled(right)[0]]).mismatches


def test_a_long_verdict_says_what_it_is_doing(capsys):
    x = inputs_of(BF16)[0]
    with mock.patch.object(isolation, "_PATIENCE", 0):
        assert Judge(as_tuple(torch.relu), max_bytes=CAP)([x], [x.relu()]).passed
    assert "[ACC-DEBUG] still checking a large launch" in capsys.readouterr().err
