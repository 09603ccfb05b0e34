"""On kernels written in torch ops. Those in Triton are in test_triton_kernels.py."""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import acccheck
from acccheck import AccuracyError, assert_matches


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def failure(*args, **keywords):
    with pytest.raises(AccuracyError) as raised:
        assert_matches(*args, **keywords)
    (found,) = raised.value.failures
    return found


def trial_of(*args, **keywords):
    return failure(*args, **keywords).details["trial"]


def tried(report, key):
    return {own[key] for own, outcome, _ in report.trials if outcome == "passed" and key in own}


def scaled(fault=None):
    """`x * weight`, with a backward of its own."""
    shared = {}

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.x, ctx.weight = x.clone(), weight
            shared["x"], ctx.y = ctx.x, (x * weight).data
            if fault == "input":
                x.data.zero_()
            return ctx.y.data

        @staticmethod
        def backward(ctx, dy):
            x = shared["x"] if fault == "global" else ctx.x
            dw = (dy * x).sum(0, dtype=torch.float32).to(dy.dtype)
            if fault == "result":
                ctx.y.zero_()
            if fault == "even":
                dy = dy.flatten()[0].expand(dy.shape)
            dx = dy.data.mul_(ctx.weight) if fault == "grad_output" else dy * ctx.weight
            return dx, None if fault == "none" else dw

    return Scaled.apply


def times(x, weight):
    return x * weight


def matrix_and_row(requires_grad=False):
    return [torch.randn(shape, requires_grad=requires_grad) for shape in ((4, 8), 8)]


def test_a_pass_says_what_was_tried_and_leaves_everything_as_it_was():
    args = matrix_and_row(requires_grad=True)
    copies, states = [t.clone() for t in args], (torch.get_rng_state(), random.getstate())
    report = assert_matches(scaled(), times, args)
    assert isinstance(report, acccheck.Report) and report.ok and report.conclusion == "verified"
    assert {1, 6, 9, 149} <= tried(report, "x.size(1)")
    assert tried(report, "dtype") == {"float16", "bfloat16"}
    assert "Compared: result, the gradient of x, the gradient of weight" in str(report)
    assert all(map(torch.equal, args, copies)) and all(t.grad is None for t in args)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


@pytest.mark.parametrize(
    ("fault", "words", "keyword"),
    [
        ("input", "it overwrites x, on the example", "x"),
        ("grad_output", "it overwrites the incoming gradient of result", "grad_output"),
        ("result", "it overwrites result", "result"),
    ],
)
def test_what_is_overwritten_fails_unless_it_is_allowed(fault, words, keyword):
    args = matrix_and_row(requires_grad=True)
    message = failure(scaled(fault), times, args).message
    assert words in message and f"overwrites=[{keyword!r}]" in message
    assert assert_matches(scaled(fault), times, args, vary=False, overwrites=[keyword]).ok


def test_gradients_are_compared_though_the_example_needs_none():
    found = failure(scaled("even"), times, matrix_and_row())
    assert found.details["trial"] == {"requires_grad": ("x",)} and found.backward
    assert [own["label"] for own in found.mismatches] == ["the gradient of x"]
    assert assert_matches(scaled("even"), times, matrix_and_row(), vary=False).ok


def test_a_missing_gradient_fails_only_if_the_example_asks_for_it():
    assert "weight: there is none" in failure(scaled("none"), times, matrix_and_row(True)).message
    report = assert_matches(scaled("none"), times, matrix_and_row(), vary=["gradients"])
    assert "No gradient was compared for: weight" in str(report)


def test_a_launch_that_autograd_cannot_see_owes_no_gradient():
    def kernel(x):
        return x + x.detach().exp()

    assert assert_matches(kernel, lambda x: x + x.exp(), torch.randn(8), vary=["gradients"]).ok
    assert failure(kernel, lambda x: x + x.exp(), torch.randn(8, requires_grad=True)).backward


def test_state_that_two_calls_share_fails():
    found = trial_of(scaled("global"), times, matrix_and_row(True), vary=["values"])
    assert found == {"call": "interleaved"}


def test_a_failure_is_shrunk_and_its_line_is_a_regression_test():
    def first_hundred(x):
        return x[:, :100].sum(1)

    def total(x):
        return x.sum(1)

    x = torch.randn(3, 16)
    with pytest.raises(AccuracyError) as raised:
        acccheck.assert_matches(first_hundred, total, (x,))
    assert "result is wrong, with x.size(1) = 101, not 16" in str(raised.value)
    line = str(raised.value).splitlines()[-1].strip()
    assert line == "acccheck.assert_matches(first_hundred, total, (x,), only={'x.size(1)': 101})"
    with pytest.raises(AccuracyError):
        eval(line)
    assert eval(line.replace("first_hundred", "total")).ok
    for fixed in ("x.size(1)", 16):
        assert assert_matches(first_hundred, total, (x,), vary=["sizes"], fixed=[fixed]).ok
    wide = (torch.randn(2, 200),)
    assert "on inputs[0]" in failure(first_hundred, total, x, vary=False, inputs=[wide]).message


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
@pytest.mark.parametrize("is_custom_op", [False, True])
def test_an_element_that_is_never_written_fails_though_zero_is_due(dtype, is_custom_op):
    def kernel(x: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(x)
        result[1:] = 0
        return result

    if is_custom_op:
        kernel = torch.library.custom_op(f"matches::{str(dtype)[6:]}", kernel, mutates_args=())
    found = failure(kernel, torch.zeros_like, torch.ones(4, dtype=dtype), vary=False)
    assert found.mismatches[0]["mismatched"] == 1


def test_out_arguments_and_numbers_that_follow_the_sizes():
    def launch(x, out, n, *, bias=None):
        out.view(-1)[:n] = 2 * x.view(-1)[:n]

    def reference(x, out, n, *, bias=None):
        return torch.mul(x, 2, out=out)

    args = torch.randn(4, 8), torch.full((4, 8), math.nan), 32
    report = assert_matches(launch, reference, args, {"bias": None}, vary=["sizes", "layouts"])
    assert 149 in tried(report, "x.size(0)") and "Compared: out after the call" in str(report)
    assert re.search("Refused by the kernel: x a slice of a wider tensor.*view", str(report))
    wrong = failure(lambda x, out, n: launch(x, out, n - 1), reference, args)
    assert "out after the call is wrong, on the example" in wrong.message


def test_an_empty_out_argument_may_be_resized():
    def reference(x, out):
        torch.exp(x, out=out)

    def kernel(x, out):
        out.resize_(x.shape).copy_(x.exp())[:, 8:].zero_()

    args = torch.randn(4, 8), torch.empty(0)
    assert trial_of(kernel, reference, args, vary=["sizes"]) == {"x.size(1)": 9}


def test_the_reference_of_a_backward_kernel_may_call_autograd():
    def reference(x, dy):
        return torch.autograd.grad(x.requires_grad_().sin(), x, dy)

    args = torch.randn(4, 8), torch.randn(4, 8)
    report = assert_matches(lambda x, dy: x.cos() * dy, reference, args, vary=["values"])
    assert "large" in tried(report, "x.values")
    assert trial_of(lambda x, dy: x.sin() * dy, reference, args) == {}


def test_strides_that_are_ignored_and_writes_between_rows():
    def as_if_dense(x):
        return x.as_strided(x.shape, (x.size(1), 1)).exp()

    def spills(x):
        x.as_strided((x.numel(),), (1,))[x.size(1)] += 0 if x.is_contiguous() else 1
        x.as_strided((x.numel(),), (1,))[x.size(1)].nan_to_num_()
        return x.exp()

    x = torch.randn(4, 8)
    assert trial_of(as_if_dense, torch.exp, x, vary=["layouts"]) == {"x.layout": "padded"}
    assert "between the elements of x" in failure(spills, torch.exp, x, vary=["layouts"]).message


def unstable_softmax(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def one_pass_variance(x):
    return x.square().mean(-1) - x.mean(-1).square()


@pytest.mark.parametrize(
    ("kernel", "reference", "trial"),
    [
        (unstable_softmax, lambda x: x.softmax(-1), {"x.values": "large"}),
        (lambda x: x.amax(-1).clamp(min=0), lambda x: x.amax(-1), {"x.values": "negative"}),
        (one_pass_variance, lambda x: x.var(-1, correction=0), {"x.values": "far"}),
        (lambda x: x / x.norm(dim=-1, keepdim=True), F.normalize, {"values": "ties"}),
    ],
)
def test_values_that_the_example_lacks(kernel, reference, trial):
    assert trial_of(kernel, reference, torch.randn(4, 32), vary=["values"]) == trial


def test_a_finite_number_is_no_mask():
    def attention(fill):
        future = lambda q: torch.ones(len(q), len(q), dtype=torch.bool).triu(1)  # noqa: E731
        return lambda q, k, v: (q @ k.T).masked_fill(future(q), fill).softmax(1) @ v

    found = trial_of(attention(-1e4), attention(-math.inf), [*torch.randn(3, 8, 4)], vary="values")
    assert "far" in found.values()


def test_logits_may_start_with_a_whole_block_of_minus_infinity():
    def blockwise(x):
        parts = [(part, part.amax(1, keepdim=True)) for part in x.split(64, 1)]
        sums = [(part - top).exp().sum(1, keepdim=True).log() + top for part, top in parts]
        return torch.cat(sums, 1).logsumexp(1)

    found = trial_of(
        blockwise, lambda x: x.logsumexp(1), torch.randn(3, 32), vary=["sizes", "values"]
    )
    assert found == {"x.values": "masked", "x.size(1)": 74}


def test_floats_and_flags_are_varied_if_the_reference_heeds_them():
    def reference(x, scale, negate, in_place):
        return x * scale * (-1 if negate else 1)

    def kernel(x, scale, negate, in_place):
        return (x.mul_ if in_place else x.mul)(-scale if negate else scale)

    args, only = (torch.randn(8), 1.0, False, False), {"vary": ["values"]}
    assert tried(assert_matches(kernel, reference, args, **only), "negate.value") == {True}
    unscaled = failure(lambda x, scale, *flags: kernel(x, 1, *flags), reference, args, **only)
    assert "with scale = 0.75, not 1.0" in unscaled.message


def loss(divides_by):
    def kernel(logits, labels):
        hits = torch.arange(logits.size(1)) == labels[:, None]
        losses = logits.logsumexp(1) - logits.where(hits, 0).sum(1)
        return (
            losses.mean()
            if divides_by is None
            else (losses * (labels >= 0)).sum() / divides_by(labels)
        )

    return kernel


def test_an_ignored_label_counts_only_against_a_kernel_that_means_to_ignore_it():
    args, only = (torch.randn(6, 10), torch.randint(10, (6,))), {"vary": ["values"]}
    right = assert_matches(loss(lambda y: (y >= 0).sum()), F.cross_entropy, args, **only)
    assert tried(right, "labels.label") == {-100}
    assert trial_of(loss(len), F.cross_entropy, args, **only) == {"labels.label": -100}
    assert "no ignore_index" in str(assert_matches(loss(None), F.cross_entropy, args, **only))


def test_a_mask_is_tried_from_either_side():
    def by_length(x, mask):
        return (x * (torch.arange(x.size(1)) < mask.sum(1, keepdim=True))).sum(1)

    args = torch.randn(3, 8), torch.ones(3, 8, dtype=torch.bool)
    found = trial_of(by_length, lambda x, mask: (x * mask).sum(1), args, vary=["values"])
    assert found == {"masks": "left"}


def test_a_chunked_recurrence_passes_though_it_cancels_where_the_plain_one_is_zero():
    def chunked(x, gate):
        total = gate.cumsum(0)
        decay = (total[:, None] - total).permute(2, 0, 1).clamp(max=0).exp().tril()
        return (decay * x.T[:, None]).sum(-1).T

    def recurrent(x, gate):
        states = [0 * x[0]]
        for step, decay in zip(x, gate.exp(), strict=True):
            states.append(states[-1] * decay + step)
        return torch.stack(states[1:])

    args = torch.randn(6, 4, requires_grad=True), (-torch.rand(6, 4)).requires_grad_()
    assert assert_matches(chunked, recurrent, args, vary=False, inputs=[[t[:1] for t in args]]).ok


class Norm(nn.Module):
    def __init__(self, is_right=True):
        super().__init__()
        self.is_right, self.calls = is_right, 0
        self.weight, self.bias = nn.Parameter(torch.ones(8)), nn.Parameter(torch.zeros(8))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        normal = F.layer_norm(x, [8])
        return normal * self.weight + self.bias * (1 if self.is_right else self.weight)


def test_modules_run_with_the_same_varied_parameters_and_are_left_alone():
    mine, theirs, x = Norm(), nn.LayerNorm(8), torch.randn(3, 8)
    nn.init.normal_(theirs.weight)
    before, memory = theirs.weight.clone(), mine.weight.data_ptr()
    report = assert_matches(mine, theirs, (x,), vary=["values", "dtypes"])
    assert report.conclusion == "verified" and "the gradient of bias" in str(report)
    assert (mine.calls, mine.seen, mine.weight.grad) == (0, 0, None)
    assert mine.weight.data_ptr() == memory and torch.equal(theirs.weight, before)
    assert trial_of(Norm(is_right=False), theirs, (x,)) == {"values": "fresh"}


def test_a_reference_may_use_the_kernels_own_parameters():
    module = Norm(is_right=False)
    weight, bias = module.weight, module.bias
    found = trial_of(module, lambda x: F.layer_norm(x, [8], weight, bias), torch.randn(3, 8))
    assert found == {"values": "fresh"}


def test_a_parameter_without_a_partner_makes_the_pass_partial():
    flipped = nn.Parameter(torch.randn(8))
    weight = nn.Parameter(flipped.detach().flip(0))
    kernel, reference = (lambda x: x * flipped.flip(0)), (lambda x: x * weight)
    report = assert_matches(kernel, reference, torch.randn(3, 8), vary=["values", "dtypes"])
    assert report.conclusion == "partial" and "the gradient of flipped" in report.missing[0]


def test_draws_are_shared_and_other_draws_cannot_be_judged():
    x = torch.randn(4, 16, requires_grad=True)
    assert assert_matches(lambda x: F.dropout(x), F.dropout, x, vary=["values", "layouts"]).ok
    assert "result is wrong" in failure(lambda x: F.dropout(x) / 2, F.dropout, x).message
    other = failure(lambda x: 2 * x * torch.randint(2, x.shape), F.dropout, x)
    assert other.details["undecided"] and "random numbers" in other.message


def test_a_generator_that_is_passed_gives_both_the_same_numbers():
    def noisy(x, generator):
        return x + torch.rand(x.shape, generator=generator)

    generator = torch.Generator()
    state = generator.get_state()
    assert assert_matches(noisy, noisy, (torch.randn(4), generator), vary=False).ok
    assert torch.equal(generator.get_state(), state)


def test_a_gradient_may_lie_in_the_memory_of_an_argument_that_may_be_overwritten():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.memory = x.data
            return 2 * x

        @staticmethod
        def backward(ctx, dy):
            return ctx.memory.copy_(2 * dy)

    x = torch.randn(4, 8, requires_grad=True)
    assert assert_matches(Double.apply, lambda x: 2 * x, x, vary=["layouts"], overwrites="x").ok


def test_results_pair_by_position_and_key():
    def reference(x):
        return {"top": x.max(0), "rows": len(x)}

    def kernel(x, rows=0):
        return {"rows": len(x) + rows, "top": [x.amax(0), x.argmax(0)], "spare": None}

    x = torch.randn(4, 8)
    assert assert_matches(kernel, reference, x, vary=False).ok
    assert "result['rows'] is 5, not 4" in failure(lambda x: kernel(x, 1), reference, x).message
    assert "it gives nothing, not result" in failure(lambda x: None, torch.exp, x).message


def test_a_tensor_in_place_of_a_number_is_another_structure():
    x = torch.randn(4)
    assert "result is Tensor, not int" in failure(lambda x: x, len, x).message
    assert "result is int, not Tensor" in failure(len, torch.exp, x).message
    counts = (lambda x: (x, len(x))), (lambda x: (x.clone(), torch.tensor(len(x))))
    assert assert_matches(*counts, x, vary=False).ok


def test_a_reference_may_work_in_float64():
    def reference(x, weight):
        return F.layer_norm(x.double(), weight.shape, weight.double())

    def kernel(x, weight):
        return F.layer_norm(x, weight.shape) * weight

    assert assert_matches(kernel, reference, matrix_and_row(True), vary=["dtypes"]).ok


def test_only_a_reduced_result_may_stay_in_float32():
    x = torch.randn(4, 8).bfloat16()
    assert assert_matches(lambda x: x.float().sum(1), lambda x: x.sum(1), x, vary=False).ok
    assert "float32, not" in failure(lambda x: x.float().exp(), torch.exp, x).message


@pytest.mark.parametrize(
    ("kernel", "reference", "keywords", "words"),
    [
        (lambda x: x.view(5), torch.exp, {}, "<lambda> does not take the example: RuntimeError"),
        (torch.exp, lambda x: x.view(5), {}, "the reference does not take the example"),
        (lambda x: None, lambda x: None, {}, "no tensor that holds a number"),
        (lambda x: x * math.nan, lambda x: x * math.nan, {}, "no tensor that holds a number"),
        (lambda x: x, torch.clone, {"vary": ["size"]}, "did you mean 'sizes'"),
        (lambda x: x, torch.clone, {"overwrites": "y"}, "it takes x, grad_output, result"),
        (lambda x: x, torch.clone, {"fixed": ["x.size(1)"]}, "not known here"),
        (lambda x: x, torch.clone, {"only": {"values": "huge"}}, "not known here"),
    ],
)
def test_what_cannot_be_checked_is_an_error(kernel, reference, keywords, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        assert_matches(kernel, reference, (torch.ones(4),), **keywords)
