import copy
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from acccheck.base.patching import Patch, PatchSet
from acccheck.replay import launcher
from tests.interpreter.recording import RECORDED_FEATURES, record_all, scaled_row_sums

triton = pytest.importorskip("triton")

PROGRAMS = [*RECORDED_FEATURES, "dynamic"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module", params=DEVICES)
def recorded(request, tmp_path_factory):
    """The launches of each program: (arguments of `triton_kernel`, inputs, results)."""
    if request.param == "cuda":
        return record_all("cuda")
    file = tmp_path_factory.mktemp("recorded") / "launches.pth"
    subprocess.run(
        [sys.executable, "-m", "tests.interpreter.recording", file],
        env={**os.environ, "ACCCHECK_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        check=True,
    )
    return torch.load(file, weights_only=True)


def on_cpu(args):
    """A copy in which arguments alias as they did."""
    file = io.BytesIO()
    torch.save(args, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def as_if_for_a_gpu(source):
    source = source.replace("set_driver_to_cpu", "set_driver_to_gpu")
    return re.sub(
        r"DeviceProperties\(type='cpu', index=None",
        r"DeviceProperties(type='cuda', index=3",
        source,
    )


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_replay_gives_the_same_bits(recorded, program):
    assert recorded[program]
    for kernel, before, after in recorded[program]:
        args = copy.deepcopy(before)
        launcher.triton_kernel(*kernel).run(*args)
        torch.testing.assert_close(args, after, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_source_for_a_gpu_runs_on_cpu_tensors(recorded, program):
    launcher.use_interpreter()
    for (name, source, config), before, after in recorded[program]:
        source, args = as_if_for_a_gpu(source), on_cpu(before)
        assert "DeviceProperties(type='cuda'" in source
        launcher.triton_kernel(name, source, config).run(*args)
        torch.testing.assert_close(args, on_cpu(after), rtol=1e-4, atol=1e-5, equal_nan=True)


def test_the_grid_follows_the_arguments(recorded):
    ((kernel, (x, _, *sizes), _),) = recorded["dynamic"]
    x = torch.randn(75, 33, device=x.device)
    out = torch.zeros(75, device=x.device)
    launcher.triton_kernel(*kernel).run(x, out, *({6: 75, 50: 33}[size] for size in sizes))
    torch.testing.assert_close(out, scaled_row_sums(x), rtol=1e-4, atol=1e-3)


def test_the_config_is_the_one_given(recorded):
    (((name, source, config), before, _),) = recorded["dynamic"]
    source, edits = re.subn(r"(tl\.store\(\w+ \+ \(\w+\), )\w+", r"\1XBLOCK", source)
    assert edits == 1
    args = copy.deepcopy(before)
    no_timing = Patch(
        "torch._inductor.runtime.triton_heuristics:CachingAutotuner.bench", lambda _: None
    )
    with PatchSet([no_timing]):
        launcher.triton_kernel(name, source, {**config, "XBLOCK": 32}).run(*args)
    assert args[1].tolist() == [32] * 6


def test_bad_input_is_named(recorded):
    (((name, source, config), before, _),) = recorded["dynamic"]
    with pytest.raises(TypeError, match=rf"{name} takes \d+ arguments .* but 2 were given"):
        launcher.triton_kernel(name, source, config).run(*on_cpu(before)[:2])
    with pytest.raises(ValueError, match="no kernel named other"):
        launcher.triton_kernel("other", source, config).run(*before)


def test_launch_config_is_the_winners():
    configs = [triton.Config({"XBLOCK": size}, num_warps=2, num_stages=1) for size in (8, 64)]
    launchers = [SimpleNamespace(config=config) for config in configs]
    untuned = SimpleNamespace(launchers=launchers, configs=None)
    tuned = SimpleNamespace(launchers=launchers[1:], configs=None)
    multi_kernel = SimpleNamespace(kernels=[untuned, tuned], picked_kernel=1)
    expected = {"XBLOCK": 64, "num_warps": 2, "num_stages": 1, "num_ctas": 1}
    assert launcher.launch_config(tuned) == launcher.launch_config(multi_kernel) == expected
    assert launcher.launch_config(untuned)["XBLOCK"] == 8


def test_cpp_kernel():
    source = """
    #include <torch/csrc/inductor/cpp_prefix.h>
    extern "C" void kernel(const float* in_ptr0, float* out_ptr0, const int64_t ks0) {
        for (int64_t i = 0; i < ks0; i++) out_ptr0[i] = 2 * in_ptr0[i];
    }
    """
    out = torch.zeros(4)
    launcher.cpp_kernel(["const float*", "float*", "const int64_t"], source)(torch.ones(4), out, 3)
    assert out.tolist() == [2, 2, 2, 0]
