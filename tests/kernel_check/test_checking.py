"""What the settings do to a checked call, and what our own faults do not."""

import contextlib
import gc
import itertools
import json
import os
import sys
import weakref
from unittest import mock

import pytest
import torch

import acccheck
from acccheck.base.log import logger
from acccheck.base.skips import Reason, SkipReason
from acccheck.inductor.planner import binding, units
from acccheck.kernel_check import checking, schedule
from acccheck.kernel_check.launch_loop import CheckedLaunch, LaunchLoop
from acccheck.report.records import KernelRecord
from acccheck.snapshot import Snapshot
from tests.backends import CPP, CUDA, INTERPRETER, everywhere, on
from tests.harness import assert_all_checked, checked, generated, python, relu_bug, uncached

anywhere = on(INTERPRETER, CUDA)


def network(x, w):
    hidden = x.sin() @ w
    hidden = hidden.relu() @ w
    return hidden.cos()


def arguments(backend):
    torch.manual_seed(0)
    return torch.randn(16, 32).to(backend.device), (torch.randn(32, 32) / 4).to(backend.device)


def by_op(report):
    return {k.ops[-1].split(".")[1]: k for k in generated(report)}


@anywhere
def test_repeats_are_counted_and_snapshots_capped(backend):
    with relu_bug(), acccheck.checking(max_snapshots=2) as report:
        fn = torch.compile(network)
        for _ in range(5):
            fn(*arguments(backend))
    kernels = by_op(report)
    assert [(k.passed, k.failed) for k in kernels.values()] == [(5, 0), (0, 5), (5, 0)]
    assert [(f.level, f.invocation) for f in report.failures] == [("kernel", 1), ("kernel", 2)]
    saved = sorted(path.name for path in report.folder.glob("*/data_fail_*.pth"))
    assert saved == ["data_fail_1.pth", "data_fail_2.pth"]
    stored = json.loads((report.folder / "report.json").read_text())
    assert all(k["launches"] == k["passed"] + k["failed"] + k["skipped"] for k in stored["kernels"])


@anywhere
def test_the_snapshot_has_the_arguments_from_before_an_in_place_launch(backend):
    x, w = arguments(backend)
    with relu_bug():
        report, _ = checked(network, x, w)
    snapshot = Snapshot.load(report.folder / report.failures[0].snapshot)
    (before,) = snapshot.arguments.values()
    torch.testing.assert_close(before, (x.sin() @ w).cpu())
    assert torch.equal(snapshot.expected[0], before.relu())
    assert torch.equal(snapshot.actual[0], before + 1)


@anywhere
def test_raise_waits_for_the_graph_and_raises_at_every_call(backend):
    with relu_bug(), acccheck.checking(on_fail="raise", max_snapshots=1) as report:
        fn = torch.compile(network)
        for _ in range(2):
            with pytest.raises(acccheck.AccuracyError, match="CHECK ACCURACY FAILED"):
                fn(*arguments(backend))
    assert by_op(report)["cos"].passed == 2


@anywhere
def test_globs_take_names_and_ids(backend):
    with relu_bug():
        report, _ = checked(network, *arguments(backend), kernels="triton_*, !*RELU*")
        assert not report.failures
        assert by_op(report)["relu"].skip_reasons == {"excluded by ACCCHECK_KERNELS": 1}
        report, _ = checked(network, *arguments(backend), kernels=by_op(report)["relu"].id)
    assert [(k.failed, k.skipped) for k in generated(report)] == [(0, 1), (1, 0), (0, 1)]


@anywhere
def test_fixed_tolerances_and_a_comparator_replace_the_verdict(backend):
    with relu_bug():
        assert_all_checked(checked(network, *arguments(backend), tolerance="rtol=0,atol=100")[0])
    report, _ = checked(network, *arguments(backend), comparator=lambda actual, expected: False)
    assert all(kernel.failed for kernel in generated(report))


@everywhere
@pytest.mark.parametrize("settings", [{"fallback": "failed"}, {"fallback": "*relu*", "mode": "0"}])
def test_a_fallback_makes_results_and_gradients_right(backend, settings):
    x, w = (tensor.requires_grad_() for tensor in arguments(backend))
    expected = network(x, w)
    with relu_bug(), acccheck.checking(**settings) as report:
        actual = torch.compile(network)(x, w)
        gradients = torch.autograd.grad(actual.sum(), (x, w))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    wanted = torch.autograd.grad(expected.sum(), (x, w))
    torch.testing.assert_close(gradients, wanted, rtol=1e-4, atol=1e-4)
    assert any(kernel.passed for kernel in report.kernels) == ("mode" not in settings)
    assert any("relu" in kernel.name and kernel.replaced == 1 for kernel in report.kernels)
    assert "fallback: the reference replaced the outputs of" in str(report)


@anywhere
def test_a_fallback_that_replaced_nothing_is_reported(backend):
    with mock.patch.object(logger, "warning") as warning:
        checked(network, *arguments(backend), mode="0", fallback="*relu*,stale-1234,*mm*")
    idle = [call.args[0] for call in warning.call_args_list if "ACCCHECK_FALLBACK" in call.args[0]]
    assert len(idle) == 2
    assert "stale-1234 names no kernel of this run" in idle[0]
    assert "no launch of *mm* could be replaced" in idle[1]


@on(CPP, INTERPRETER, CUDA)
def test_dump_writes_each_kernel_and_checks_none(backend):
    with relu_bug():
        report, _ = checked(network, *arguments(backend), mode="dump")
    assert not report.failures
    assert all(kernel.skipped == kernel.launches for kernel in report.kernels)
    folders = {op: report.folder / kernel.folder for op, kernel in by_op(report).items()}
    assert all((folder / "data.pth").is_file() for folder in folders.values())
    replay = python(folders["cos"] / "replay.py")
    assert replay.returncode == 0, replay.stderr


@anywhere
@pytest.mark.parametrize(
    "target",
    [(binding.Binder, "lowered"), (units.UnitBuilder, "build"), (schedule.KernelCheck, "inputs")],
)
@pytest.mark.plants_fault("planted")
def test_a_fault_of_ours_is_a_skip_that_asks_for_a_report(backend, target):
    x, w = arguments(backend)
    with uncached(), mock.patch.object(*target, side_effect=KeyError("planted")):
        report, result = checked(network, x, w)
    torch.testing.assert_close(result, network(x, w), rtol=1e-4, atol=1e-4)
    assert not report.failures
    assert "please report this bug: KeyError: 'planted'" in str(report)
    assert "NOTHING WAS CHECKED" in str(report)


@anywhere
@pytest.mark.parametrize(
    "target",
    [
        "compile_fx.caches.marked",
        "whole_graph.Compilation",
        "whole_graph._checking",
        "whole_graph.is_being_traced",
    ],
)
@pytest.mark.plants_fault("planted")
def test_a_fault_of_ours_around_a_compilation_leaves_the_program_running(backend, target):
    x, w = arguments(backend)
    with uncached(), mock.patch(f"acccheck.hooks.{target}", side_effect=KeyError("planted")):
        report, result = checked(network, x, w, stages=True)
    torch.testing.assert_close(result, network(x, w), rtol=1e-4, atol=1e-4)
    assert not report.failures
    assert "please report this bug: KeyError: 'planted'" in str(report)


@anywhere
def test_sizes_that_disagree_point_at_the_tool(backend):
    options = {"compile": {"dynamic": True}}
    with relu_bug():
        report, _ = checked(network, *arguments(backend), **options)
        assert "Likely a real kernel bug" in report.failures[0].message
        assert ".size(0) = 16" in report.failures[0].message
        real = schedule.KernelCheck.sizes
        with mock.patch.object(
            schedule.KernelCheck,
            "sizes",
            lambda *args: {name: n + 1 for name, n in real(*args).items()},
        ):
            report, _ = checked(network, *arguments(backend), **options)
    assert "Likely a tool artifact" in report.failures[0].message


@anywhere
def test_a_size_with_no_recipe_is_a_skip(backend):
    def fn(x, n):
        return x * n

    with (
        uncached(),
        mock.patch("acccheck.inductor.planner.timeline.WrapperFunction.alive", _without_symbols()),
    ):
        x = torch.randn(4, device=backend.device)
        report, _ = checked(fn, x, 7, compile={"dynamic": True})
    (reason,) = generated(report)[0].skip_reasons
    assert reason.startswith("cannot resolve scalar: s")


def _without_symbols():
    from acccheck.inductor.planner.timeline import WrapperFunction

    alive = WrapperFunction.alive
    return lambda body, name, point: not name.startswith("s") and alive(body, name, point)


@anywhere
def test_no_tensor_outlives_a_failing_call(backend):
    seen, snapshot = [], CheckedLaunch.snapshot

    def spy(self, *args):
        seen.extend(weakref.ref(t) for t in (*self.actual, *self.inputs) if torch.is_tensor(t))
        return snapshot(self, *args)

    with (
        relu_bug(),
        mock.patch.object(CheckedLaunch, "snapshot", spy),
        acccheck.checking(),
    ):
        fn, inputs = torch.compile(network), arguments(backend)
        gc.disable()
        try:
            fn(*inputs)
            assert seen
            assert not any(reference() is not None for reference in seen)
        finally:
            gc.enable()


@anywhere
def test_a_graph_without_a_plan_is_reported(backend):
    x = torch.randn(4, device=backend.device)
    compiled = torch._inductor.compile(torch.fx.symbolic_trace(lambda x: (x.sin(),)), [x])
    with acccheck.checking() as report:
        compiled(x)
    assert "compiled while checking was off" in str(report)


def test_a_kernel_that_keeps_failing_is_sampled_until_it_passes():
    x, is_right = torch.linspace(-1, 1, 8), False
    with acccheck.checking(stages=False, comparator=lambda actual, expected: is_right) as report:
        fn = torch.compile(torch.sin)
        for _ in range(600):
            fn(x)
        (kernel,) = report.kernels
        assert 17 < kernel.failed < 22 and not kernel.passed
        assert kernel.skip_reasons == {Reason.REPEATED.text(): 600 - kernel.failed}
        is_right = True
        for _ in range(300):
            fn(x)
    assert kernel.passed >= 44 and kernel.launches == 900


@pytest.mark.parametrize(("seconds", "snapshots", "judged"), [(1, 3, 5), (9, 3, 3), (9, 6, 6)])
def test_costly_failures_are_sampled_sooner_but_fill_their_snapshots(seconds, snapshots, judged):
    clock = mock.patch.object(checking, "perf_counter", itertools.count(0, seconds).__next__)
    settings = {"max_snapshots": snapshots, "comparator": lambda actual, expected: False}
    with clock, acccheck.checking(stages=False, **settings) as report:
        fn = torch.compile(torch.sin)
        for _ in range(20):
            fn(torch.linspace(-1, 1, 8))
    assert (report.kernels[0].failed, len(report.failures)) == (judged, snapshots)


def test_an_ordinary_skip_of_the_same_launch_does_not_hide_an_undecided():
    reasons = [SkipReason(kind) for kind in (Reason.MEMORY, Reason.UNDECIDED, Reason.BUDGET)]
    checks = [mock.Mock(skip_reason=reason) for reason in reasons]
    site = mock.Mock(checks=checks, disabled_reason=None, ending=None, index=0, last_step=0)
    site.record, own = KernelRecord(name="k", backend="cpp"), mock.Mock(checks=checks)
    listener = checking.KernelChecking(own, None)
    listener.before(site, (), None)
    listener.after(site, (), None)
    own.session.skip.assert_called_once_with(site.record, reasons[1])


@pytest.mark.parametrize("settings", [{"on_fail": "raise"}, {"fallback": "failed"}, {}])
def test_a_kernel_that_keeps_failing_is_judged_where_that_has_consequences(settings):
    x = torch.linspace(-1, 1, 8)
    with relu_bug(), acccheck.checking(**settings) as report:
        fn = torch.compile(torch.relu)
        for _ in range(60):
            with contextlib.suppress(acccheck.AccuracyError):
                fn(x)
    assert (report.kernels[0].failed == 60) == bool(settings)
    assert {failure.level for failure in report.failures} == {"kernel"}


def test_a_fallback_is_advised_only_if_it_gave_right_results():
    x = torch.linspace(-1, 1, 8)
    with relu_bug():
        (failure,) = checked(torch.relu, x)[0].failures
        assert f"Workaround: ACCCHECK_FALLBACK={failure.id}" in failure.message
        report, _ = checked(torch.relu, x, comparator=lambda actual, expected: False)
    assert "ACCCHECK_FALLBACK" not in report.failures[0].message + str(report)


def test_a_failure_names_its_module_its_layer_and_its_pass():
    blocks = [
        torch.nn.Sequential(torch.nn.Linear(4, 4), act()) for act in (torch.nn.Tanh, torch.nn.ReLU)
    ]
    with relu_bug():
        (failure,) = checked(torch.nn.Sequential(*blocks), torch.randn(3, 4))[0].failures
    assert failure.module.endswith(".1.1 (ReLU)") and failure.backward is False
    assert "wrong values in the forward pass of ReLU, in layer 1." in failure.message


def test_a_passing_launch_crosses_few_files():
    files, package = set(), os.path.dirname(acccheck.__file__)

    def traced(hook):
        def run(*args):
            sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
            try:
                hook(*args)
            finally:
                sys.setprofile(None)

        return run

    with acccheck.checking(stages=False) as report:
        fn, inputs = torch.compile(network), arguments(CPP)
        for _ in range(4):
            fn(*inputs)
        hooks = {name: traced(getattr(LaunchLoop, name)) for name in ("before", "after")}
        with mock.patch.multiple(LaunchLoop, **hooks):
            fn(*inputs)
    assert_all_checked(report)
    ours = sorted(os.path.relpath(file, package) for file in files if file.startswith(package))
    assert "kernel_check/checking.py" in ours and len(ours) <= 7, ours
