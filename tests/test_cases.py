"""Real miscompiles fail at the level of kernels, and what only looks like one does not fail."""

import contextlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import acccheck
from acccheck.base.errors import OutOfBoundsError
from acccheck.kernel_check.stray_writes import MemoryChecking
from acccheck.report.records import FailureKind
from tests import cases
from tests.backends import CPP, CUDA, INTERPRETER, everywhere, on
from tests.harness import assert_all_checked, python


@contextlib.contextmanager
def loaded(name, backend):
    """A case may set Inductor's options as it is imported."""
    config = torch._inductor.config
    saved, threads = config.save_config(), torch.get_num_threads()
    try:
        case = cases.load(name)
        if backend.kernels not in case.BACKENDS:
            pytest.skip(f"the case is not for {backend.kernels}")
        torch.set_flush_denormal(getattr(case, "FLUSH_DENORMAL", False))
        yield case
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)
        config.load_config(saved)


def run(case, fn, device="cpu"):
    results = []
    for args in case.inputs():
        if device != "cpu":
            args = tree_map_only(
                torch.Tensor, lambda t: t.detach().to(device).requires_grad_(t.requires_grad), args
            )
        outputs = tree_leaves(fn(*args))
        if getattr(case, "BACKWARD", False):
            wanted = [arg for arg in args if arg.requires_grad]
            outputs += torch.autograd.grad(sum(output.sum() for output in outputs), wanted)
        results.append([*outputs, *args])
    return results


def agree(actual, expected):
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True)
    except AssertionError:
        return False
    return True


def differs(case, device="cpu"):
    """Whether compiling changes the results. In the interpreter, a stray access raises."""
    try:
        actual = run(case, torch.compile(case.fn, **case.COMPILE), device)
    except OutOfBoundsError:
        return True
    return not agree(actual, run(case, case.fn, device))


def report_of_bug(shows_bug, **settings):
    """Checks `shows_bug()`, which compiles a case and says whether it went wrong.

    The test is skipped only for what happens with checking off too. So no fault of acccheck's own
    can pass for a torch that lacks the bug, or that refuses the case.
    """
    refusal = None
    try:
        with acccheck.checking(**settings) as report:
            if shows_bug():
                return report
    except torch._dynamo.exc.TorchDynamoException as error:
        refusal = error
    torch.compiler.reset()
    if refusal:
        with pytest.raises(type(refusal)):
            shows_bug()
        pytest.skip("this torch refuses to compile the case")
    assert not shows_bug(), "checking has hidden the bug"
    assert not report.failures, str(report)
    pytest.skip("this torch or processor does not have the bug")


# Inductor makes their wrong fusion only for a GPU.
GPU_ONLY = {"modulation_table_gradient_unwritten"}


@on(CPP, INTERPRETER)
@pytest.mark.parametrize("name", sorted({*cases.names("kernel")} - GPU_ONLY))
def test_kernel_case_fails_and_its_fallback_is_right(backend, name):
    assert_kernel_is_named(name, backend)


@on(CUDA)
@pytest.mark.parametrize("name", sorted(GPU_ONLY))
def test_kernel_case_of_a_gpu_fails_and_its_fallback_is_right(backend, name):
    assert_kernel_is_named(name, backend)


def assert_kernel_is_named(name, backend):
    with loaded(name, backend) as case:
        expected = run(case, case.fn, backend.device)
        report = report_of_bug(lambda: differs(case, backend.device), stages=False)
        assert {failure.level for failure in report.failures} == {"kernel"}, str(report)
        with acccheck.checking(stages=False, fallback=[f.id for f in report.failures]):
            repaired = run(case, torch.compile(case.fn, **case.COMPILE), backend.device)
    # A fallback writes values into the kernel's buffers, and cannot change their dtype.
    torch.testing.assert_close(repaired, expected, equal_nan=True, check_dtype=False)
    # Nor does it keep a kernel from reading past its buffers.
    only_values = {failure.kind for failure in report.failures} == {FailureKind.KERNEL}
    is_repair = only_values and agree(repaired, expected)
    assert ("Workaround for all of it" in str(report)) == is_repair, str(report)


@on(INTERPRETER)
@pytest.mark.parametrize("name", cases.names("overrun", "triton"))
def test_a_stray_access_of_a_triton_kernel_is_named(backend, name):
    with loaded(name, backend) as case:
        report = report_of_bug(lambda: differs(case))
    failure = report.failures[0]
    assert failure.level == "kernel" and "past the end" in failure.message
    assert f"{name}.py:" in failure.source and (report.folder / failure.snapshot).is_file()


@pytest.mark.parametrize("name", cases.names("overrun", "cpp"))
def test_a_write_past_a_buffer_is_named_before_the_real_launch(name):
    def rehearse_and_stop(*args, rehearse=MemoryChecking.rehearse):
        rehearse(*args)
        raise KeyboardInterrupt  # the real launch would corrupt the heap of this process

    with (
        loaded(name, CPP) as case,
        mock.patch.object(MemoryChecking, "rehearse", rehearse_and_stop),
        pytest.raises(KeyboardInterrupt),
        acccheck.checking(stages=False) as report,
    ):
        differs(case)
    if not report.failures:
        text = f"from tests.test_cases import cases, differs; exit(differs(cases.load({name!r})))"
        assert python("-c", text).returncode == 0, "the bug is there, and was not found"
        pytest.skip("this torch or processor does not have the bug")
    assert "past the end" in report.failures[0].message


@everywhere
@pytest.mark.parametrize("name", cases.names("benign"))
def test_benign_case_passes(backend, name):
    with loaded(name, backend) as case, acccheck.checking() as report:
        run(case, torch.compile(case.fn, **case.COMPILE), backend.device)
    assert_all_checked(report)


@on(CPP, INTERPRETER)
@pytest.mark.parametrize("name", cases.names("borderline"))
def test_borderline_case_gets_a_verdict(backend, name):
    with loaded(name, backend) as case, acccheck.checking(stages=False) as report:
        run(case, torch.compile(case.fn, **case.COMPILE))
    assert report.kernels
    assert all(kernel.passed + kernel.failed == kernel.launches for kernel in report.kernels)


def test_every_case_has_a_test():
    folder = Path(cases.__file__).parent
    tests = "".join(path.read_text() for path in folder.parent.rglob("test_*.py"))
    kinds = ("kernel", "overrun", "graph", "benign", "borderline", "trace", "autograd")
    assert all(f'cases.names("{kind}"' in tests for kind in kinds)
    by_kind = {name for kind in kinds for name in cases.names(kind)}
    others = {path.stem for path in folder.rglob("[a-z]*.py")} - by_kind
    assert not [name for name in others if f'"{name}"' not in tests]
