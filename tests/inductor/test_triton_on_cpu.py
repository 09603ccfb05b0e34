import os
import subprocess
import sys

import pytest
import torch

from tests.backends import INTERPRETER, on
from tests.harness import uncached

pytest.importorskip("triton")

SCRIPT = """
import torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})], key=["size"])
@triton.jit
def tanh(x, out, size, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.extra.libdevice.tanh(tl.load(x + i, i < size)), i < size)

def model(x, w):
    out = torch.empty_like(x)
    tanh[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
    return (out @ w).softmax(1).bfloat16() * 3

from torch._dynamo.utils import counters
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import run_and_get_code

def timed(*args, **kwargs):
    raise AssertionError("something was timed")

type(benchmarker).benchmark = type(benchmarker).benchmark_cpu = timed
torch.manual_seed(0)
x, w = torch.randn(6, 20), torch.randn(20, 24)
compiled = torch.compile(model, options={"max_autotune": True, "triton.multi_kernel": 1})
actual, (code,) = run_and_get_code(compiled, x, w)
torch.testing.assert_close(actual, (x.tanh() @ w).softmax(1).bfloat16() * 3)
torch.testing.assert_close(actual, model(x, w))
assert "triton_tem_" in code and "async_compile.cpp" not in code
print(counters["inductor"]["fxgraph_cache_hit"])
"""


def test_a_users_script_on_a_cold_and_a_warm_cache(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    env = {**os.environ, "ACCCHECK_INTERPRET": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for cache_hits in ("0", "1"):
        done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.strip() == cache_hits
        assert "assuming every input is mutated" not in done.stderr


@pytest.mark.parametrize(
    ("numels", "fixed_elements", "blocks"),
    [
        ({"x": 1}, 1, {"XBLOCK": 1}),
        ({"x": 300}, 1, {"XBLOCK": 256}),
        ({"x": 256}, 1, {"XBLOCK": 128}),
        # Inductor drops masks for multiples of its largest block.
        ({"x": 10**6}, 1, {"XBLOCK": 4096}),
        ({"x": 10**6}, 1024, {"XBLOCK": 64}),
        ({"x": 10**6, "r0_": 2048}, 1, {"XBLOCK": 64, "R0_BLOCK": 1024}),
        ({"x": 0, "y": 6}, 1, {"XBLOCK": 1, "YBLOCK": 4}),
    ],
)
def test_large_blocks(numels, fixed_elements, blocks):
    from acccheck.inductor.triton_on_cpu import large_blocks

    assert large_blocks(numels, fixed_elements) == blocks


@on(INTERPRETER)
def test_a_backward_may_write_to_a_saved_scalar(backend):
    def fn(x):
        return torch.special.log_ndtr(x)

    x = torch.tensor(0.3, requires_grad=True)
    with uncached():
        (gradient,) = torch.autograd.grad(torch.compile(fn)(x), x)
    torch.testing.assert_close(gradient, torch.autograd.grad(fn(x), x)[0])
