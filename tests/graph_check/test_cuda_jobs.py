"""Jobs that a user with a GPU would run: a capture, a full device, CUDA graph trees."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils.checkpoint import checkpoint

import acccheck
from tests.graph_check.programs import replacing
from tests.harness import generated, uncached
from tests.test_cases import report_of_bug
from tools import simcuda

pytestmark = pytest.mark.cuda
aten = torch.ops.aten


@torch.library.custom_op("cuda_jobs::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class WrongNorm(CustomGraphPass):
    """Makes one norm of the forward 3% too large."""

    def uuid(self):
        return "wrong norm"

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.rsqrt.default)[-1:]:
            with graph.inserting_after(node):
                wrong = graph.call_function(aten.mul.Tensor, (node, 1.03))
            wrong.meta = dict(node.meta)
            node.replace_all_uses_with(wrong, lambda user, wrong=wrong: user is not wrong)


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.dropout = dropout

    def forward(self, x):
        wide = x.float()
        normed = (wide * wide.square().mean(-1, keepdim=True).add(1e-5).rsqrt()).to(x.dtype)
        return x + F.dropout(self.down(F.silu(self.up(normed))), self.dropout)


def train(blocks, rows, width, *, steps, by_block=False, dropout=0.0, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(*(Block(width, dropout) for _ in range(blocks))).to(
        "cuda", torch.bfloat16
    )
    if by_block:
        step = nn.Sequential(*(torch.compile(block, options=options) for block in model))
    else:
        step = torch.compile(model, options=options)
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        step(x).float().square().mean().backward()
    return [parameter.grad.cpu() for parameter in model.parameters()]


@pytest.mark.parametrize("fn", [lambda x: twice(x.sin()) + 1, lambda x: F.dropout(x.sin(), 0.1)])
def test_the_program_can_capture_a_graph_with_a_custom_op_or_dropout(fn):
    def replayed():
        torch.manual_seed(0)
        x, compiled = torch.randn(64, device="cuda"), torch.compile(fn)
        compiled(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = compiled(x)
        graph.replay()
        return result.cpu()

    plain = replayed()
    with acccheck.checking(stages="all") as report:
        assert torch.equal(replayed(), plain)
    (missing,) = report.missing
    assert "its replays run no Python" in missing


@pytest.mark.simulated
def test_a_job_that_fills_90_percent_of_the_device_finishes_and_its_fault_is_found():
    def job(**options):
        gc.collect()
        return train(16, 32, 16, steps=1, by_block=True, **options)

    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    plain = job()
    with simcuda.memory(before + int((torch.cuda.max_memory_allocated() - before) / 0.9)):
        with acccheck.checking() as right:
            torch.testing.assert_close(job(), plain, rtol=0, atol=0)
        with acccheck.checking(max_pause=0) as wrong:
            job(post_grad_custom_post_pass=WrongNorm())
    assert right.conclusion == "verified" and all(
        kernel.passed == kernel.launches for kernel in generated(right)
    )
    assert [failure.level for failure in wrong.failures] == ["graph"]


@pytest.mark.parametrize("budget", [None, "0%"])
def test_under_cuda_graph_trees_the_whole_graph_check_is_as_sharp(budget):
    options = {"triton.cudagraphs": True, "dropout": 0.1, "steps": 4}
    plain = train(2, 16, 32, **options)
    with acccheck.checking(budget=budget) as right:
        torch.testing.assert_close(train(2, 16, 32, **options), plain, rtol=0, atol=0)
    assert right.conclusion == "verified", str(right)
    with acccheck.checking(budget=budget) as wrong:
        train(2, 16, 32, post_grad_custom_post_pass=WrongNorm(), **options)
    assert [failure.name for failure in wrong.failures] == ["post_grad"]


def test_an_output_that_a_tree_would_overwrite_between_two_backward_passes_stays_right():
    def block(x, weight):
        return (x @ weight).tanh() @ weight

    def gradient(step):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(16, 16, device="cuda") / 4) for _ in range(2)]
        kept = []  # they move the offloaded tensors, so the backward is recorded again
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            weights[0].grad = weights[1].grad = None
            x = torch.randn(8, 16, device="cuda", requires_grad=True) * 2
            with torch.autograd.graph.save_on_cpu():
                x = step(step(x, weights[0]), weights[1])
            x = x.square().mean()  # now only autograd holds the graph's output
            x.backward(retain_graph=True)
            x.backward(retain_graph=True)
            kept.append(weights[0].grad.clone())
        return torch.stack(kept)

    expected = gradient(block)
    with torch._functorch.config.patch(donated_buffer=False):
        if torch.allclose(gradient(torch.compile(block, mode="reduce-overhead")), expected, 0.01):
            pytest.skip("this torch keeps the output")
        with acccheck.checking() as report:
            actual = gradient(torch.compile(block, mode="reduce-overhead"))
    torch.testing.assert_close(actual, expected)
    assert report.conclusion == "verified"


def test_an_optimizer_can_be_compiled_after_a_step_that_went_past_the_tree():
    weight = torch.ones(8, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25, foreach=True)
    with acccheck.checking() as report:
        torch.compile(lambda: (weight * 2).sum(), mode="reduce-overhead")().backward()
        torch.compile(optimizer.step, mode="reduce-overhead")()
    assert weight.tolist() == [0.5] * 8 and report.conclusion == "verified"


def test_naming_a_pass_under_a_checkpointed_draw_takes_no_number_of_the_jobs():
    wrong = replacing(aten.cos.default, aten.sin.default)

    def noisy(x):
        return (x.sin() * torch.poisson(x.detach().abs())) @ x

    def job():
        torch.compiler.reset()
        torch.manual_seed(0)
        x = torch.randn(8, 8, device="cuda", requires_grad=True)
        torch.compile(
            lambda x: checkpoint(noisy, x, use_reentrant=False).sum(),
            options={"post_grad_custom_post_pass": wrong},
        )(x).backward()
        return torch.get_rng_state(), torch.cuda.get_rng_state()

    with uncached():
        plain = job()
        with acccheck.checking() as report:
            torch.testing.assert_close(job(), plain, rtol=0, atol=0)
    assert [failure.name for failure in report.failures] == ["post_grad"]


def test_binary_cross_entropy_on_labels_of_0_and_1_trips_no_assert():
    def loss(x, labels):
        return F.binary_cross_entropy((x @ weight).sigmoid(), labels, reduction="none")

    weight = (torch.randn(32, 8, device="cuda") / 5).requires_grad_()
    x, labels = torch.randn(64, 32, device="cuda"), torch.randint(2, (64, 8), device="cuda")
    with acccheck.checking() as report:
        torch.compile(loss)(x, labels.float()).sum().backward()
    assert report.conclusion == "verified"


def test_repeats_that_a_custom_op_gives_trip_no_assert():
    def repeated(x, counts):
        return x.repeat_interleave(twice(counts), 0, output_size=16).sin()

    counts = torch.ones(8, dtype=torch.long, device="cuda")
    with acccheck.checking() as report:
        torch.compile(repeated)(torch.randn(8, 4, device="cuda"), counts)
    assert report.conclusion == "verified"


def test_a_copy_to_the_host_that_does_not_block_is_compared_once_it_has_arrived():
    x = torch.randn(4096, device="cuda")
    with acccheck.checking(library=True) as report:
        torch.compile(lambda x: (x.sin() * 2).to("cpu", non_blocking=True))(x)
    assert report.conclusion == "verified"


def shuffled(x):
    return checkpoint(
        lambda h: h.sin() * torch.randperm(len(h), device=h.device), x, use_reentrant=False
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_cannot_repeat_a_graphs_draw_is_a_failure(reentrant):
    def is_wrong():
        x, step = torch.ones(16, device="cuda", requires_grad=True), torch.compile(shuffled)
        squares = checkpoint(lambda x: step(x).square(), x, use_reentrant=reentrant)
        squares.sum().backward()
        return not torch.allclose(x.grad, 2 * squares / x.tan())

    (failure,) = report_of_bug(is_wrong).failures
    assert failure.culprit == "graphsafe_rng_functionalization"
