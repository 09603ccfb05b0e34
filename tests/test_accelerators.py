"""What GPUs and their launchers need, as far as a CPU can show it."""

import types
from unittest import mock

import pytest
import torch

from acccheck.base import devices
from acccheck.base.copies import poison
from acccheck.base.isolation import isolated
from acccheck.base.log import rank
from acccheck.kernel_check import schedule
from acccheck.plan import Unit
from acccheck.report.merge import world_size
from acccheck.verdict import Judge
from tests.backends import INTERPRETER, on
from tests.harness import checked, edited_wrappers, relu_bug


def test_the_isolated_thread_takes_the_callers_device_and_never_selects_another():
    accelerator, order = mock.Mock(), []
    accelerator.current_device_index.return_value = 3
    accelerator.current_stream.side_effect = lambda index: f"stream of {index}"
    accelerator.set_stream.side_effect = order.append
    with (
        mock.patch.object(devices, "is_in_use", return_value=True),
        mock.patch.object(torch, "accelerator", accelerator),
        mock.patch.object(torch._C, "_accelerator_maybeExchangeDevice", order.append),
    ):
        isolated(lambda: order.append("work"), [torch.device("xpu", 3), torch.device("cpu")])
    assert order == ["stream of 3", 3, "work"]


def test_a_capture_is_noticed_on_any_accelerator():
    module = types.SimpleNamespace(
        is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    )
    with mock.patch.object(devices, "_accelerator", return_value=module):
        assert devices.is_capturing()


def test_a_check_takes_its_device_from_the_launch():
    site = mock.Mock(replaced=False, disabled_reason=None, step=mock.Mock(results=()))
    own = schedule.KernelCheck(Unit((0,), device="cuda:0"), mock.Mock(sites=[site]))
    with torch._subclasses.FakeTensorMode():
        own.place([torch.empty(2, device="cuda:1"), torch.empty(()), 5])
    assert own.unit.device == "cuda:1"


def test_a_device_without_float64_is_judged_and_replaced_from_the_cpu():
    x = torch.linspace(-1, 1, 8)
    with mock.patch.object(schedule, "has_float64", return_value=False), relu_bug():
        report, result = checked(torch.relu, x, fallback="failed")
    assert report.failures
    assert torch.equal(result, x.relu())


# The first launch finds the right values in its output, as it would after another config's trial.
AUTOTUNING = """
def tuned(x, out, *args, kernel=triton_poi_fused_sin_0, run=triton_poi_fused_sin_0.run, **kwargs):
    if not getattr(kernel, "autotune_time_taken_ns", 0):
        kernel.autotune_time_taken_ns = 1
        out.copy_(x.sin())
    run(x, out, *args, **kwargs)
triton_poi_fused_sin_0.run = tuned
"""


@on(INTERPRETER)
def test_a_missing_store_shows_although_autotuning_has_filled_the_output(backend):
    def edit(text):
        text = text.replace("tmp1, xmask)", "tmp1, xmask & (xindex != 3))")
        return text.replace("del async_compile", AUTOTUNING)

    with edited_wrappers(edit):
        report, _ = checked(torch.sin, torch.randn(10))
    assert [failure.mismatches[0]["mismatched"] for failure in report.failures] == [1]


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"SLURM_PROCID": "3", "SLURM_NTASKS": "8"}, (3, 8)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "SLURM_PROCID": "0"}, (2, 4)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2)),
        ({"RANK": "9", "WORLD_SIZE": "16", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, (9, 16)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, (None, None)),
    ],
)
def test_the_rank_comes_from_the_innermost_launcher(variables, place):
    with mock.patch.dict("os.environ", variables):
        assert (rank(), world_size()) == place


def test_a_dump_keeps_tf32_however_it_was_asked_for():
    assert devices.changed_flags() == {}
    with torch.backends.flags(fp32_precision="tf32"), relu_bug():
        report, _ = checked(torch.relu, torch.randn(8), stages=True)
    script, line = report.folder / report.failures[0].script, "cuda.matmul.fp32_precision = 'tf32'"
    assert line in script.read_text()
    assert '"cuda.matmul":"tf32"' in script.with_name("surroundings.json").read_text()


@pytest.mark.parametrize(
    ("fast", "scale", "passed"), [(True, 1, True), (False, 1, False), (True, 1.1, False)]
)
def test_a_short_accumulator_is_rounding_only_where_it_was_asked_for(fast, scale, passed):
    torch.manual_seed(0)
    a, b = torch.randn(2, 32, 1024).to(torch.float8_e4m3fn)
    total, one = torch.zeros(32, 32), torch.ones(())
    for left, right in zip(a.float().split(32, 1), b.float().split(32, 1), strict=True):
        total = ((total + left @ right.T).view(torch.int32) & -(1 << 10)).view(torch.float32)

    def reference(a, b, *scales):
        return (torch.ops.aten._scaled_mm(a, b, *scales, None, None, torch.bfloat16, fast),)

    assert (
        Judge(reference)([a, b.T, one, one.clone()], [(total * scale).bfloat16()]).passed is passed
    )


def test_packed_four_bit_floats_are_poisoned_and_compared_as_bytes():
    output = torch.empty(4, dtype=torch.float4_e2m1fn_x2)
    poison(output)
    assert output.view(torch.uint8).tolist() == [1, 0, 1, 0]
    judge = Judge(lambda x: (x.view(torch.float4_e2m1fn_x2),))
    assert judge([torch.tensor([1, 0, 1, 0], dtype=torch.uint8)], [output]).passed
    assert not judge([torch.tensor([1, 0, 1, 2], dtype=torch.uint8)], [output]).passed


def test_a_job_of_several_ranks_is_not_kept_waiting_for_a_diagnosis(capsys):
    def double(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
            node.args = (node.args[0], 2)

    options = {"options": {"post_grad_custom_post_pass": double}}
    report, _ = checked(lambda x: x + 1, torch.randn(8), compile=options, stages=True, max_pause=0)
    assert [failure.name for failure in report.failures] == ["unknown_stage"]
    assert "ACCCHECK_MAX_PAUSE is used up" in report.failures[0].message
    assert report.failures[0].script
    with relu_bug():
        report, _ = checked(torch.relu, torch.randn(8), max_pause="0 s")
    assert report.failures[0].culprit is None
    assert "going without the guilty op" in capsys.readouterr().err
