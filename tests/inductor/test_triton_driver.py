import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

SCRIPT = """
import sys, {imports}
import triton.language as tl
from acccheck.base.launch_watch import LaunchWatch

configs = [triton.Config(dict(BLOCK=b), num_warps=w) for b in (8, 16, 32) for w in (4, 8)]

@triton.autotune(configs, key=["size"])
@triton.heuristics(dict(EVEN=lambda args: args["size"] % args["BLOCK"] == 0))
@triton.jit
def narrow(x, out, size, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK > 8)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < size), i < size)

def fn(x):
    out = torch.empty_like(x, dtype=torch.bfloat16)
    narrow[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
    return out

x = torch.full((48,), 1.007)
for config, constants in enumerate([(16, True), (16, True), (32, False), (16, True)]):
    with LaunchWatch(config=config) as watch:
        assert torch.equal(fn(x), x.bfloat16())
    last = watch.launches[-1].constants
    assert (last["BLOCK"], last["EVEN"], watch.config_count) == (*constants, 3), watch
assert triton.runtime.driver.active.get_current_target().backend == (
    "cuda" if torch.cuda.is_available() else "cpu"
)
assert "torch._inductor.compile_fx" not in sys.modules
"""


@pytest.mark.parametrize("imports", ["torch, triton", "triton, torch"])
def test_kernels_are_right_and_autotune_before_anything_is_compiled(tmp_path, imports):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(imports=imports))
    env = {**os.environ, "ACCCHECK_INTERPRET": "1"}
    done = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
