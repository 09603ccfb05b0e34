import inspect
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from acccheck.kernel_check import culprit
from tests.backends import everywhere, on_triton
from tests.harness import checked, edited_wrappers, relu_bug, uncached


class Gate(nn.Module):
    def forward(self, x):
        y = x.sin() * 2
        y = torch.relu(y)
        return y.cos()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return (
        f"{Path(__file__).name}:{first + next(i for i, line in enumerate(lines) if text in line)}"
    )


@everywhere
def test_the_guilty_op_is_named_in_the_users_own_run(backend):
    x = torch.randn(4, 9, device=backend.device)
    with relu_bug():
        report, _ = checked(nn.Sequential(Gate()).forward, x)
    (failure,) = report.failures
    assert failure.culprit == "aten.relu.default"
    assert failure.source.endswith(line_of(Gate.forward, "relu"))
    assert "Gate" in failure.details["module"]
    assert "Guilty op: aten.relu.default" in failure.message
    assert f"Wrong elements: {failure.details['pattern']}" in failure.message


@on_triton
def test_the_guilty_op_of_a_large_launch_is_found_on_a_window(backend):
    with relu_bug(), mock.patch.multiple(culprit, _MAX_WHOLE=1000, _WINDOW=256):
        report, _ = checked(
            lambda x: x.view(6, 10, 64).sin().relu().cos(),
            torch.randn(60, 64, device=backend.device),
        )
    (failure,) = report.failures
    assert failure.culprit == "aten.relu.default"
    assert "up to 256 elements in place of 3,840" in failure.details["window"]
    assert failure.details["window"] in failure.message


@on_triton
def test_probes_leave_no_trace(backend):
    from torch._dynamo.utils import counters
    from torch._inductor import metrics

    def traces(fn):
        counters.clear()
        metrics.reset()
        torch.manual_seed(0)
        with relu_bug(), uncached():
            report, _ = checked(
                fn, torch.randn(8, device=backend.device), compile={"dynamic": True}
            )
        notes = [graph.notes for graph in report.graphs]
        counted = dict(counters["aot_autograd"]), metrics.generated_kernel_count
        return report.failures[0].details["basis"], (notes, counted, torch.rand(()).item())

    probed, unprobed = traces(lambda x: x.sin().relu()), traces(lambda x: x.relu())
    assert (probed[0], unprobed[0]) == ("alone", "only_op")
    assert probed[1] == unprobed[1]


@on_triton
def test_a_fault_in_the_text_alone_is_not_pinned_on_an_op(backend):
    seen = []

    def once(source):
        seen.append(source)
        return source.replace(".sin(", ".cos(") if len(seen) == 1 else source

    with edited_wrappers(once):
        report, _ = checked(lambda x: x.sin().exp(), torch.randn(8, device=backend.device))
    (failure,) = report.failures
    assert (failure.culprit, failure.details["basis"]) == (None, "not_reproduced")
    assert "No op is singled out" in failure.message
