"""As a user meets it: a program that knows nothing of acccheck, and the environment."""

import os
import re
import runpy
import shutil
import sys

import pytest
import torch

from tests.backends import everywhere
from tests.forks import needs_fork, program
from tests.harness import cold_cache, python, reports_below

pytestmark = pytest.mark.spawns

PLANTED = """\
import sys
import torch
import torch._inductor.config as config

config.cpp.inject_relu_bug_TESTING_ONLY = config.triton.inject_relu_bug_TESTING_ONLY = "accuracy"

def network(x, w):
    x = x.sin() @ w
    x = torch.relu(x) @ w
    return x.softmax(-1)

compiled = torch.compile(network, dynamic=True)
for rows in (5, 9):
    compiled(torch.randn(rows, 8, device=sys.argv[1]), torch.randn(8, 8, device=sys.argv[1]))
print("cache hits:", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""

TRAINING = """\
import ast, sys
import torch
from torch import nn
from torch._inductor.graph import GraphLowering

wrappers = []
GraphLowering.save_output_code = wrappers.append
torch.manual_seed(0)
layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.GELU(), nn.Dropout(0.3), nn.Linear(32, 4)
model = nn.Sequential(*layers).to(sys.argv[1])
step = torch.compile(lambda x: model(x).log_softmax(-1).mean())
losses = []
for _ in range(2):
    losses.append(step(torch.randn(6, 16, device=sys.argv[1])))
    losses[-1].backward()
texts = [ast.unparse(statement) for wrapper in wrappers for statement in ast.parse(wrapper).body]
kernels = [text for text in texts if "@triton.jit" in text or "cpp_pybinding" in text]
states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if "cuda" in sys.argv else [])]
tensors = [*losses, *(p.grad for p in model.parameters()), *model.buffers(), *states]
planned = ["acccheck" in wrapper for wrapper in wrappers]
torch.save({"kernels": kernels, "tensors": tensors, "planned": planned}, sys.argv[2])
"""

WITHOUT_ACCCHECK = "import sys\nsys.modules['acccheck'] = None\n"


@everywhere
def test_a_planted_bug_is_named_on_cold_and_warm_caches_and_replays_elsewhere(backend, tmp_path):
    (tmp_path / "model.py").write_text(PLANTED)
    environment = {**backend.environment, **cold_cache(), "cwd": tmp_path}
    for cache, hits in (("cold", 0), ("warm", 1)):
        settings = {"ACCCHECK": "1", "ACCCHECK_DIR": cache, "ACCCHECK_ON_FAIL": "exit"}
        run = python("model.py", backend.device, **settings, **environment)
        assert (run.returncode, run.stdout) == (1, f"cache hits: {hits}\n"), run.stderr
        ((folder, report),) = reports_below(tmp_path / cache)
        (guilty,) = (kernel for kernel in report["kernels"] if kernel["failed"])
        assert "relu" in guilty["name"]
        assert (guilty["backend"], guilty["failed"]) == (backend.kernels, 2)
        assert {(f["name"], f["source"]) for f in report["failures"]} == {
            (guilty["name"], "model.py:9")
        }
        assert re.search(
            rf"^\[ACC-DEBUG\] CHECK ACCURACY FAILED! Kernel: {guilty['name']}, Output idx: 0, "
            r"actual_shape=\[5, 8\].*Sample values: \[pos.*dump_path: ",
            run.stderr,
            re.MULTILINE,
        )
        assert "invocation=#2 FAIL: saved input snapshot to data_fail_2.pth" in run.stderr

    moved = shutil.move((folder / report["failures"][0]["script"]).parent, tmp_path / "moved")
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_ACCCHECK)
    alone = {"PYTHONPATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert python("-c", "import acccheck", **alone).returncode == 1
    replay = python(moved / "replay.py", "data_fail_2.pth", cwd=tmp_path, **alone)
    assert replay.returncode == 1, replay.stderr
    assert re.search(r"s\d+ = 9\n(.|\n)*CHECK ACCURACY FAILED", replay.stdout)


@everywhere
def test_checking_changes_no_kernel_result_or_random_state(backend, tmp_path):
    """The caches are shared, so this also shows that neither run gets the other's graphs."""
    (tmp_path / "train.py").write_text(TRAINING)
    environment = {**backend.environment, **cold_cache(), "cwd": tmp_path, "ACCCHECK_DIR": "out"}
    runs = {}
    for switch in ("1", "0"):
        run = python("train.py", backend.device, "run.pth", ACCCHECK=switch, **environment)
        assert run.returncode == 0, run.stderr
        assert ("[ACC-DEBUG]" in run.stderr) == (switch == "1")
        runs[switch] = torch.load(tmp_path / "run.pth", weights_only=True)
    assert (runs["1"]["planned"], runs["0"]["planned"]) == ([True] * 2, [False] * 2)
    assert runs["1"]["kernels"] == runs["0"]["kernels"] != []
    torch.testing.assert_close(runs["1"]["tensors"], runs["0"]["tensors"], rtol=0, atol=0)
    ((_, report),) = reports_below(tmp_path / "out")
    kernels = [kernel for kernel in report["kernels"] if kernel["backend"] != "extern"]
    assert kernels
    assert all(kernel["passed"] == kernel["launches"] > 0 for kernel in kernels)


def test_importing_torch_loads_next_to_nothing_of_ours():
    code = "import sys, torch; print(sorted(m for m in sys.modules if 'acccheck.' in m + '.'))"
    run = python("-c", code + "; print('torch._inductor.compile_fx' in sys.modules)")
    loaded, inductor = run.stdout.splitlines()
    assert {name for name in eval(loaded) if not name.startswith("__editable")} == {
        "acccheck",
        "acccheck.autoload",
        *(f"acccheck.base{part}" for part in ("", ".errors", ".parsing")),
    }
    assert (inductor, run.stderr) == ("False", "")


def test_a_run_that_compiles_nothing_says_so(tmp_path):
    run = python("-c", "import torch", ACCCHECK=" Yes ", ACCCHECK_KERNEL="x", cwd=tmp_path)
    assert run.returncode == 0
    assert "NOTHING WAS CHECKED" in run.stderr
    assert (
        "ACCCHECK_KERNEL is not a setting and is ignored; did you mean ACCCHECK_KERNELS?"
        in run.stderr
    )


def test_a_wrong_setting_stops_the_first_compilation_with_one_message():
    code = "import torch; print('started'); torch.compile(torch.sin)(torch.ones(2)); print('ran')"
    run = python("-c", code, ACCCHECK="1", ACCCHECK_ON_FAIL="explode")
    assert (run.returncode, run.stdout) == (2, "started\n")
    assert run.stderr == (
        "[ACC-DEBUG] ACCCHECK_ON_FAIL='explode' is not understood: it takes log, raise or exit\n"
    )


def on_an_old_torch():
    torch.__version__ = "2.9.1"
    os.environ["ACCCHECK"] = "1"
    print(torch.compile(lambda x: x @ x)(torch.ones(20, 20))[0, 0].item())
    print(torch.compile(lambda x: x.T @ x)(torch.ones(30, 30))[0, 0].item())


@needs_fork
def test_an_unsupported_torch_is_said_once_and_the_program_runs(tmp_path):
    run = program(on_an_old_torch, cwd=tmp_path, ACCCHECK="0")
    assert (run.returncode, run.stdout) == (0, "20.0\n30.0\n"), run.stderr
    assert run.stderr.count("torch 2.9.1 cannot be checked") == 1
    assert "NOTHING WAS CHECKED" in run.stderr


def run_model():
    sys.argv = ["model.py", "cpu"]
    runpy.run_path("model.py")


@needs_fork
def test_an_unwritable_folder_is_said_once_and_the_failure_still_logged(tmp_path):
    (tmp_path / "model.py").write_text(PLANTED)
    run = program(run_model, cwd=tmp_path, ACCCHECK_DIR="model.py/out")
    assert run.returncode == 0
    assert run.stderr.count("cannot write below") == 1
    assert "CHECK ACCURACY FAILED" in run.stderr
    assert "Traceback" not in run.stderr
