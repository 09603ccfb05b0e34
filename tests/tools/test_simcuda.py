"""The simulated device keeps CUDA's rules.

Those marked `cuda` use only torch's own interface, so on a GPU they test the rules themselves.
"""

import contextlib
import io
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from tests.backends import why_not_simulated
from tests.harness import python
from tools import simcuda

MB = 1 << 20


def ones(*size):
    return torch.ones(size or 4, device="cuda")


def cuda(*values):
    return torch.tensor(values, device="cuda")


@contextlib.contextmanager
def captured(**options):
    graph, before = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, **options):
            yield graph
    finally:
        torch.cuda.set_stream(before)  # Torch does not, after a capture that failed.


def in_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@pytest.mark.cuda
def test_a_cpu_tensor_takes_part_only_as_a_number_or_an_index():
    assert (ones() * torch.tensor(2.0))[torch.tensor([1])].tolist() == [2]
    for mixed in (
        lambda: ones() + torch.ones(4),
        lambda: torch.tensor(1.0).add_(ones().sum()),
        lambda: torch.cat([ones(), torch.ones(4)]),
        lambda: ones().gather(0, torch.tensor([0])),
        lambda: torch.ones(4)[cuda(0)],
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()
    with pytest.raises(RuntimeError, match="device type for generator"):
        ones().normal_(generator=torch.Generator())


@pytest.mark.cuda
def test_views_resizes_and_files_work_as_on_the_cpu():
    x, out, file = torch.arange(6.0, device="cuda"), ones(0), io.BytesIO()
    x.view(2, 3).t()[1].neg_()
    torch.save(torch.add(x, 1, out=out), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert (loaded.device.type, loaded.tolist()) == ("cuda", [1, 0, 3, 4, -3, 6])


@pytest.mark.cuda
def test_a_stream_belongs_to_its_thread_and_the_backward_follows_the_forward():
    seen, side = [], torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert in_thread(torch.cuda.current_stream) == torch.cuda.default_stream()
        y = ones().requires_grad_() * 2
    y.register_hook(lambda _: seen.extend([threading.get_ident(), torch.cuda.current_stream()]))
    y.sum().backward()
    assert seen[0] != threading.get_ident()
    assert seen[1] == side


@pytest.mark.simulated
def test_a_non_blocking_download_lands_at_the_next_wait():
    host = ones().to("cpu", non_blocking=True)
    assert host.is_pinned()
    assert host.tolist() != [1] * 4
    torch.cuda.synchronize()
    assert host.tolist() == [1] * 4
    # The device itself needs no wait, and nor does pageable memory.
    assert (ones() * 2).to("cpu", non_blocking=True).cuda(non_blocking=True).sum() == 8
    assert torch.zeros(4).copy_(ones(), non_blocking=True).tolist() == [1] * 4


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("work", "syncs"),
    [
        (lambda x, i: x.sin().sum(), 0),
        (lambda x, i: x[i], 0),
        (lambda x, i: x.repeat_interleave(i, output_size=4), 0),
        (lambda x, i: x.__setitem__(x > 0, 2), 0),
        (lambda x, i: x[0].item(), 1),
        (lambda x, i: x.tolist(), 1),
        (lambda x, i: x[x > 0], 1),
        (lambda x, i: x.nonzero(), 1),
        (lambda x, i: torch.equal(x, x), 1),
        (lambda x, i: x.repeat_interleave(i), 1),
        (lambda x, i: cuda(1, 2), 1),
    ],
)
def test_the_host_waits_for_values_and_for_sizes_that_depend_on_them(work, syncs):
    x, index = ones(), ones().long()
    before = simcuda.counts()
    work(x, index)
    assert (simcuda.counts() - before).syncs == syncs


@pytest.mark.simulated
def test_kernels_and_their_bytes_are_counted_and_views_are_not():
    x, compiled = ones(8, 4), torch.compile(torch.sin)
    compiled(x)
    before = simcuda.counts()
    x.t()[0].expand(2, 8) + torch.empty(2, 8, device="cuda")
    assert simcuda.counts() - before == (1, 0, (8 + 16 + 16) * 4, 0, 0, 0)
    before = simcuda.counts()
    compiled(x)
    assert simcuda.counts() - before == (0, 1, 256, 256, 0, 0)


@pytest.mark.simulated
def test_memory_is_counted_in_blocks_and_runs_out():
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    with simcuda.memory(torch.cuda.memory_reserved() + MB):
        kept = [ones(1), ones(MB // 8)]
        assert torch.cuda.memory_allocated() - start == 512 + MB // 2
        assert torch.cuda.mem_get_info()[0] == MB // 2 - 512
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            ones(MB // 8)
        kept.clear()
        ones(MB // 4)
    assert torch.cuda.memory_allocated() == start
    assert torch.cuda.max_memory_allocated() - start == MB


@pytest.mark.simulated
def test_what_a_graphs_pool_has_freed_serves_nobody_else_while_the_graph_lives():
    with simcuda.memory(torch.cuda.memory_reserved() + MB):
        with captured() as graph:
            ones(MB // 4)
        with pytest.raises(torch.OutOfMemoryError):
            ones()
        with captured(pool=graph.pool()) as sharing:
            ones(MB // 4)
        del graph, sharing
        ones(MB // 4)


@pytest.mark.cuda
def test_a_capture_runs_nothing_and_a_replay_uses_the_same_addresses():
    x, total, factor = ones(), ones(), torch.tensor(2.0)
    compiled = torch.compile(lambda x, total: total.add_(x))
    compiled(x, ones())
    with captured() as graph:
        y = compiled(x * factor, total) + 1
    assert total.tolist() == [1] * 4
    factor.fill_(100)  # A kernel's arguments are fixed as it is captured.
    for value, expected in ((1, 4), (5, 14)):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [expected] * 4


@pytest.mark.cuda
def test_an_input_that_is_overwritten_and_freed_in_a_capture_is_intact_for_the_first_replay():
    """Graph trees do this to a backward's saved tensors."""
    inputs = [ones()]
    with captured() as graph:
        y = inputs.pop().mul_(3) + 1
    graph.replay()
    assert y.tolist() == [4] * 4


@pytest.mark.cuda
def test_replays_draw_what_eager_would_and_a_checkpoint_draws_again():
    x = ones(64).requires_grad_()

    def step():
        y = checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=False)
        return y.detach() + torch.rand_like(y), *torch.autograd.grad(y.sum(), x)

    torch.manual_seed(0)
    expected, host_state = [step() for _ in range(2)], torch.get_rng_state()
    end = torch.cuda.get_rng_state()
    assert not torch.equal(expected[0][1], expected[1][1])
    torch.manual_seed(0)
    assert torch.equal(host_state, torch.get_rng_state())
    with captured() as graph:
        results = step()
    for values in expected:
        graph.replay()
        torch.testing.assert_close(results, values, rtol=0, atol=0)
    assert torch.equal(torch.cuda.get_rng_state(), end)


# A spoiled capture leaves a real GPU's generator unusable, so these stay on the simulator.
@pytest.mark.simulated
@pytest.mark.parametrize(
    "work",
    [
        lambda x, _: x.sum().item(),
        lambda x, _: x.nonzero(),
        lambda x, _: torch.cuda.synchronize(),
        lambda x, _: torch.cuda.current_stream().record_event().query(),
        lambda x, earlier: earlier.wait(),
        lambda x, _: torch.cuda.default_stream().wait_stream(torch.cuda.current_stream()),
    ],
)
def test_what_cuda_refuses_spoils_the_capture_even_if_it_is_caught(work):
    x, earlier = ones(), torch.cuda.current_stream().record_event()
    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        captured(),
        pytest.raises(RuntimeError, match="captur"),
    ):
        work(x, earlier)


@pytest.mark.cuda
def test_torch_refuses_pageable_copies_and_generators_during_a_capture():
    x, own = ones(), torch.Generator("cuda")
    with captured() as graph:
        for work in (
            x.cpu,
            lambda: cuda(1, 2),
            own.clone_state,
            lambda: torch.Generator("cuda"),
            lambda: torch.cuda.manual_seed(torch.cuda.initial_seed() + 1),
        ):
            with pytest.raises(RuntimeError, match="capture"):
                work()
        x.add_(1)
    graph.replay()
    assert x.tolist() == [2] * 4


@pytest.mark.simulated
@pytest.mark.parametrize(("mode", "is_allowed"), [("global", False), ("thread_local", True)])
def test_the_capture_mode_says_whether_other_threads_may_wait(mode, is_allowed):
    def read():
        with contextlib.suppress(RuntimeError):
            return x[0].item()

    x = ones()
    with contextlib.suppress(RuntimeError), captured(capture_error_mode=mode):
        value = in_thread(read)
    assert value == (1 if is_allowed else None)


@pytest.mark.simulated
def test_a_stream_joins_a_capture_through_an_event_and_has_to_come_back():
    def branch():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)

    x, side = ones(), torch.cuda.Stream()
    with pytest.raises(RuntimeError, match="unjoined"), captured():
        branch()
    with captured() as graph:
        branch()
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    assert x.tolist() == [2] * 4


@pytest.mark.simulated
def test_graph_trees_replay_branch_and_give_the_bits_of_a_run_without_them():
    def train(mode):
        torch.compiler.reset()
        torch.manual_seed(0)
        w, seen = torch.randn(8, 8, device="cuda", requires_grad=True), []
        first = torch.compile(lambda x: F.dropout(x @ w).sin(), mode=mode)
        ends = [torch.compile(f, mode=mode) for f in (lambda x: x.sum(), lambda x: x.amax())]
        # The second ending is recorded after a replay, from a checkpoint of the pool.
        for end in [ends[0]] * 3 + [ends[1]] * 3:
            torch.compiler.cudagraph_mark_step_begin()
            loss = end(first(torch.randn(4, 8, device="cuda")))
            seen += [x.detach().clone() for x in (loss, *torch.autograd.grad(loss, w))]
        return seen

    expected, before = train(None), simcuda.counts()
    torch.testing.assert_close(train("reduce-overhead"), expected, rtol=0, atol=0)
    assert (simcuda.counts() - before).replays >= 12


@pytest.mark.cuda
def test_graph_trees_take_back_the_results_of_the_step_before():
    torch.compiler.reset()
    compiled = torch.compile(torch.sin, mode="reduce-overhead")
    old = compiled(ones())
    view = old[1:]
    compiled(ones())
    for stale in (old, view):
        with pytest.raises(RuntimeError, match="overwritten by a subsequent run"):
            stale + 1


@pytest.mark.simulated
@pytest.mark.parametrize(
    "work",
    [
        lambda: ones()[cuda(4)],
        lambda: ones().index_put_((cuda(-5),), ones(1)),
        lambda: ones().index_select(0, cuda(4)),
        lambda: ones().index_add(0, cuda(4), ones(1)),
        lambda: ones().index_copy(0, cuda(4), ones(1)),
        lambda: ones().gather(0, cuda(-1)),
        lambda: ones().scatter(0, cuda(4), 1),
        lambda: ones().take(cuda(4)),
        lambda: ones().masked_scatter(ones() > 0, ones(1)),
        lambda: F.embedding(cuda(2), ones(2, 3)),
        lambda: F.embedding_bag(cuda(2)[None], ones(2, 3)),
        lambda: F.one_hot(cuda(3), 3),
        lambda: F.cross_entropy(ones(1, 3), cuda(3)),
        lambda: F.multi_margin_loss(ones(1, 3), cuda(3)),
        lambda: F.binary_cross_entropy(ones() / 2, ones() * 1.01),
        lambda: F.max_unpool1d(ones(1, 1, 1), cuda(9).view(1, 1, 1), 2),
        lambda: ones(2).repeat_interleave(cuda(0, 0), output_size=4),
        lambda: (ones() * 2).bernoulli(),
        lambda: torch.poisson(-ones()),
        lambda: (-ones()).multinomial(1),
        lambda: (-ones()).multinomial(2, replacement=True),
    ],
)
def test_a_device_side_assert_ends_the_process(work, capfd):
    def swallowing():
        with contextlib.suppress(Exception):
            work()

    child = multiprocessing.get_context("fork").Process(target=swallowing)
    child.start()
    child.join()
    assert child.exitcode == 1
    assert "device-side assert" in capfd.readouterr().err


@pytest.mark.cuda
def test_a_wrong_shape_is_an_ordinary_error():
    with pytest.raises((IndexError, RuntimeError), match="out of range"):
        ones().index_select(3, cuda(0))
    with pytest.raises(IndexError, match="out of bounds"):
        ones()[7]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_fused_attention_agrees_with_the_plain_formula(name):
    def attend(backend):
        with sdpa_kernel(backend):
            out = F.scaled_dot_product_attention(*qkv, is_causal=True)
        return out, *torch.autograd.grad(out, qkv, qkv[0].detach().cos())

    torch.manual_seed(0)
    qkv = torch.randn(3, 2, 4, 10, 16, device="cuda", dtype=torch.float16, requires_grad=True)
    fused = attend(getattr(SDPBackend, name))
    assert name.partition("_")[0] in fused[0].grad_fn.name().upper()
    torch.testing.assert_close(fused, attend(SDPBackend.MATH), rtol=0, atol=5e-3)


@pytest.mark.cuda
def test_ops_have_the_result_types_and_layouts_of_their_cuda_kernels():
    x = ones(2, 4).half()
    assert x.softmax(1, dtype=torch.float32).tolist() == [[0.25] * 4] * 2
    assert torch.mm(x, x.T, out_dtype=torch.float32).dtype == torch.float32
    images = ones(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert F.conv2d(images, ones(2, 3, 1, 1)).stride() == (32, 1, 8, 2)
    results = torch.native_layer_norm(x, (4,), None, None, 1e-5)
    assert [result.dtype for result in results] == [torch.float16, torch.float32, torch.float32]


needs_simulator = pytest.mark.skipif(bool(why_not_simulated()), reason=str(why_not_simulated()))

PROGRAM = """
import subprocess, sys
show = "import torch; print(torch.cuda.is_available() and torch.cuda.mem_get_info()[1])"
subprocess.run([sys.executable, "-c", show])
import torch
print(sys.argv[1:])
index = torch.tensor([4], device="cuda")
try:
    torch.compile(lambda x: x[index] + 1)(torch.ones(4, device="cuda"))
except Exception:
    print("survived")
"""


@needs_simulator
def test_the_command_runs_a_program_and_its_children_until_a_triton_kernel_asserts(tmp_path):
    (script := tmp_path / "program.py").write_text(PROGRAM)
    result = python("-m", "tools.simcuda", "--memory", MB, script, "--memory", PYTHONUNBUFFERED="")
    assert result.stdout.splitlines() == [str(MB), "['--memory']"]
    assert result.returncode == 1
    assert "device-side assert" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "said"), [((), "script.py ARGS"), (("--memory", "1GB", "x.py"), "of bytes")]
)
def test_the_command_says_what_is_wrong_with_its_arguments(arguments, said):
    result = python("-m", "tools.simcuda", *arguments)
    assert result.returncode == 2
    assert said in result.stderr


COMPILER = """#!/bin/sh
for output; do :; done
echo built >> "$XDG_CACHE_HOME/builds"
printf half > "$output"; sleep 0.5; printf ' and whole' >> "$output"
"""


@needs_simulator
def test_processes_that_start_together_share_one_whole_build(tmp_path):
    def build(_):
        program = "from tools.simcuda import library; print(library.built().read_text())"
        return python("-c", program, CXX=str(compiler), XDG_CACHE_HOME=str(tmp_path)).stdout

    (compiler := tmp_path / "compiler").write_text(COMPILER)
    compiler.chmod(0o755)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(build, range(3))) == ["half and whole\n"] * 3
    assert (tmp_path / "builds").read_text() == "built\n"
