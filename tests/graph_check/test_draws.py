"""Compiled graphs that draw random numbers: right ones are verified, and wrong ones fail."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.backends import CUDA, INTERPRETER, on, on_triton
from tests.graph_check.programs import checking, replacing

aten = torch.ops.aten


def step(function, device="cpu", dtype=torch.float32, **options):
    torch.manual_seed(0)
    x, w = (torch.randn(rows, 16).div(2).to(device, dtype).requires_grad_() for rows in (8, 16))
    with checking() as report:
        results = torch.compile(function, options=options)(x, w)
        sum(result.float().square().sum() for result in results).backward()
    return report


def distributions(x, w):
    y = x @ w
    fills = (
        torch.empty_like(y).uniform_(1, 2),
        torch.empty_like(y.T).normal_(1, 3).T,
        torch.empty_like(y).exponential_(2),
        torch.empty_like(y).log_normal_(0, 0.5),
        torch.empty_like(y).cauchy_(1, 2),
        torch.empty_like(y).geometric_(0.3),
        torch.normal(x, x.abs()),
        torch.randint(9, y.shape, device=y.device),
    )
    return F.rrelu(y, training=True), *(y * fill for fill in fills)


def masks(x, w):
    """All of one size, and on a CPU some are library calls. They are used out of order."""
    first, second = (torch.empty_like(x).bernoulli_(0.3) for _ in range(2))
    y = F.dropout(F.dropout((x * second) @ w, 0.4).T, 0.2).T * first
    return F.alpha_dropout(y, 0.3, True), y * torch.bernoulli(x.sigmoid())


def library_calls(x, w):
    y = x @ w
    first, second = (torch.randperm(8, device=x.device) for _ in range(2))
    picked = y.gather(1, torch.multinomial(y.softmax(-1), 3))
    return (picked * second[:, None]).sin() + first[:, None], torch.poisson(x.abs()) @ w


def codebook(x, w):
    return (F.gumbel_softmax(x @ w) @ w.T,)


def unused(x, w):
    return (torch.ones_like(F.dropout(x, 0.5)) + F.dropout(x @ w, 0.2),)


def checkpointed(x, w):
    def block(x):
        return F.dropout(x @ w, 0.1) * x.new_empty(8, 1).bernoulli_(0.5)

    with torch.autocast(x.device.type, torch.bfloat16):
        return (checkpoint(block, x, use_reentrant=False),)


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        first, second = (torch.rand_like(gradient) for _ in range(2))
        return (gradient * second).cumsum(0) * first


def in_the_backward(x, w):
    return (checkpoint(F.dropout, NoisyGradient.apply(x @ w), use_reentrant=False),)


@torch.compiler.nested_compile_region
def region(x):
    return F.dropout(x, 0.2).sin()


def nested(x, w):
    return (F.dropout(region(F.dropout(x, 0.5)) @ w, 0.3),)


@on(INTERPRETER)
@pytest.mark.parametrize(
    "function",
    [distributions, masks, library_calls, codebook, unused, checkpointed, in_the_backward, nested],
)
def test_right_draws_are_verified(backend, function):
    report = step(function)
    assert report.conclusion == "verified", str(report)


@on(INTERPRETER)
def test_draws_that_are_left_to_the_library_are_verified(backend):
    report = step(lambda x, w: (*distributions(x, w), *masks(x, w)), fallback_random=True)
    assert report.conclusion == "verified", str(report)


@on(CUDA)
def test_a_gpus_masks_and_attention_with_dropout_are_verified(backend):
    def attention(x):
        return F.scaled_dot_product_attention(*[x.view(1, 2, 4, 16)] * 3, dropout_p=0.2).sin()

    def function(x, w):
        return *masks(x, w), checkpoint(attention, x @ w, use_reentrant=False)

    report = step(function, backend.device, torch.bfloat16)
    assert report.conclusion == "verified", str(report)


def one_draw_for_all(graph):
    found = graph.find_nodes(op="call_function", target=torch.ops.prims.inductor_random.default)
    for node in found[1:]:
        node.replace_all_uses_with(found[0])


def other_rate(graph):
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if node.args[1] == -0.5:
            node.update_arg(1, -0.501)


@on(INTERPRETER)
@pytest.mark.parametrize("wrong_pass", [one_draw_for_all, other_rate])
def test_a_pass_that_changes_a_draw_is_named(backend, wrong_pass):
    def function(x, w):
        return [x * torch.empty_like(x).exponential_(2) for _ in range(2)]

    report = step(function, post_grad_custom_post_pass=wrong_pass)
    assert [wrong_pass.__name__ in failure.culprit for failure in report.failures] == [True]


@on(CUDA)
def test_a_pass_is_named_where_a_gpus_checkpoint_repeats_a_draw(backend):
    def function(x, w):
        return (checkpoint(lambda x: F.dropout(x.sin()).erf(), x, use_reentrant=False),)

    wrong = replacing(aten.cos.default, aten.sin.default)
    (failure,) = step(function, backend.device, post_grad_custom_post_pass=wrong).failures
    assert failure.name == "post_grad" and "wrong_pass" in failure.culprit


@on(INTERPRETER)
def test_the_probabilities_of_a_librarys_mask_are_compared(backend):
    def wrong_pass(graph):
        for node in graph.find_nodes(op="call_function", target=aten.sigmoid.default):
            node.target = aten.cos.default

    def function(x, w):
        return (x * torch.bernoulli(x.detach().sigmoid()),)

    report = step(function, post_grad_custom_post_pass=wrong_pass, fallback_random=True)
    assert report.conclusion == "failed", str(report)


@on_triton
@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x, w: (x * torch.bernoulli(x.detach().abs() * 9),), "Expected p_in >= 0"),
        (lambda x, w: (x * torch.normal(0.0, x.detach()),), "std >= 0.0"),
    ],
)
def test_parameters_that_eager_rejects_fail_in_its_words(backend, function, text):
    (failure,) = step(function, backend.device).failures
    assert text in failure.message
