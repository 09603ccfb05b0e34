"""What only a `cuda` device has: CUDA graphs, streams, device asserts and autotuning."""

import pytest
import torch
import torch._inductor.config
from torch import nn

import acccheck
from acccheck.kernel_check import sampling
from tests.harness import assert_all_checked, checked, generated, python, relu_bug
from tools import simcuda

pytestmark = pytest.mark.cuda


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(32, 64), nn.ReLU(), nn.LayerNorm(64), nn.Dropout(0.1), nn.Linear(64, 8)
    return nn.Sequential(*layers).cuda()


def train(mode, steps=4):
    model = mlp()
    fn = torch.compile(lambda x: model(x).square().mean(), mode=mode)
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        (loss := fn(torch.randn(16, 32, device="cuda"))).backward()
    return [loss.clone(), *(p.grad.clone() for p in model.parameters())]


# Otherwise each compilation times its reductions, and may pick another order of addition.
@torch._inductor.config.patch(deterministic=True)
def test_every_step_under_cuda_graphs_is_checked():
    torch.compiler.reset()
    plain = train("reduce-overhead")
    with acccheck.checking() as report:
        results = train("reduce-overhead")
    torch.testing.assert_close(results, plain, rtol=0, atol=0)
    assert_all_checked(report)
    assert {kernel.passed for kernel in generated(report)} == {4}


@pytest.mark.simulated
def test_under_a_budget_cuda_graphs_are_replayed_and_sampled(monkeypatch):
    # Launches are the clock, so a checked step costs about what a replayed one earns.
    monkeypatch.setattr(sampling, "perf_counter", lambda: simcuda.counts().launches)
    before = simcuda.counts()
    with acccheck.checking(budget="20%", stages=False) as report:
        train("reduce-overhead", steps=30)
    assert not report.failures
    assert all(2 < kernel.passed < 15 for kernel in generated(report))
    assert (simcuda.counts() - before).replays > 30


def test_the_fallback_applies_under_cuda_graphs():
    x = torch.randn(64, device="cuda")
    with relu_bug(), acccheck.checking(fallback="failed", budget="1%"):
        compiled = torch.compile(torch.relu, mode="reduce-overhead")
        assert all(torch.equal(compiled(x), x.relu()) for _ in range(6))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_rank_on_another_gpu_makes_no_context_on_the_first():
    program = (
        "import torch; torch.cuda.set_device(1); x = torch.randn(8, device='cuda');"
        "torch.compile(lambda x: x + torch.ones(8, device='cuda'))(x);"
        "print(torch._C._cuda_hasPrimaryContext(0))"
    )
    assert python("-c", program, ACCCHECK="1", ACCCHECK_ON_FAIL="exit").stdout.split() == ["False"]


def test_a_failure_in_warm_up_leaves_nothing_in_the_private_pool():
    with relu_bug(), acccheck.checking() as report:
        train("reduce-overhead")
    assert {"relu" in failure.name for failure in report.failures} == {True}


def test_max_autotune_templates_are_checked():
    options = {"max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 2}
    with torch._inductor.config.patch(options), acccheck.checking() as report:
        train("max-autotune-no-cudagraphs")
    assert_all_checked(report)
    assert any("_tem_" in kernel.name for kernel in report.kernels)


@pytest.mark.gpu("the simulated device has no TF32 matmul")
def test_tf32_is_rounding():
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        options = {"max_autotune_gemm_backends": "TRITON", "test_configs.max_mm_configs": 1}
        a, b = torch.randn(2, 512, 512, device="cuda")
        for compile in ({"options": {"max_autotune_gemm": True, **options}}, {}):
            report, _ = checked(lambda a, b: (a @ b).relu(), a, b, compile=compile, library=True)
            assert_all_checked(report)
    finally:
        torch.set_float32_matmul_precision(before)


@pytest.mark.gpu("only there can a check on the wrong stream run ahead of its kernel")
def test_checks_follow_a_side_stream():
    x, stream = torch.randn(4096, 4096, device="cuda"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        report, _ = checked(lambda x: ((x @ x).sin() @ x).softmax(-1), x)
    assert_all_checked(report)


def test_a_multi_kernel_is_checked_and_replays():
    with relu_bug(), torch._inductor.config.patch({"triton.multi_kernel": 1}):
        report, _ = checked(lambda x: x.relu().softmax(-1), torch.randn(64, 1000, device="cuda"))
    assert report.failures[0].name.startswith("multi_kernel")
    replay = python(report.folder / report.failures[0].script)
    assert replay.returncode == 1, replay.stderr


def test_a_gpu_dump_replays_in_the_interpreter():
    with relu_bug():
        report, _ = checked(lambda x: x.relu().sum(1), torch.randn(8, 50, device="cuda"))
    replay = python(report.folder / report.failures[0].script, CUDA_VISIBLE_DEVICES="")
    assert replay.returncode == 1, replay.stderr
    assert "interpreter" in replay.stdout


@pytest.mark.parametrize("name", ["CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_attention_library_is_rounding_to_the_whole_graph_check(name):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def fn(x, w):
        heads = (x.sin() * x @ w).view(2, 32, 4, 16).transpose(1, 2)
        mixed = nn.functional.scaled_dot_product_attention(heads, heads.cos(), heads * 0.3)
        return (mixed.transpose(1, 2).flatten(2) * 1.1 + x) @ w

    x = torch.randn(2, 32, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    w = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16) / 8
    with sdpa_kernel(getattr(SDPBackend, name)), acccheck.checking(library=True) as report:
        torch.compile(fn)(x, w).float().square().sum().backward()
    assert_all_checked(report)
    assert any(graph.passed for graph in report.graphs)
