"""Real miscompiles fail at the level of kernels, and what only looks like one does not fail."""

import contextlib

import pytest
import torch
from torch._inductor.exc import InductorError
from torch.utils._pytree import tree_leaves, tree_map_only

import acccheck
from tests import cases
from tests.backends import CPP, INTERPRETER, everywhere, on
from tests.harness import assert_all_checked


@contextlib.contextmanager
def loaded(name, backend):
    """A case may set Inductor's options as it is imported."""
    config = torch._inductor.config
    saved = config.save_config()
    try:
        case = cases.load(name)
        if backend.kernels not in case.BACKENDS:
            pytest.skip(f"the case is not for {backend.kernels}")
        torch.set_flush_denormal(getattr(case, "FLUSH_DENORMAL", False))
        yield case
    finally:
        torch.set_flush_denormal(False)
        config.load_config(saved)


def run(case, fn, device="cpu"):
    results = []
    for args in case.inputs():
        if device != "cpu":
            args = tree_map_only(torch.Tensor, lambda t: t.to(device), args)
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


@on(CPP, INTERPRETER)
@pytest.mark.parametrize("name", cases.names("kernel"))
def test_kernel_case_fails_and_its_fallback_is_right(backend, name):
    with loaded(name, backend) as case:
        expected = run(case, case.fn)
        with acccheck.checking(stages=False) as report:
            try:
                actual = run(case, torch.compile(case.fn, **case.COMPILE))
            except InductorError as error:
                if "NotImplementedError" not in str(error):
                    raise
                pytest.skip("this torch refuses to compile the case")
        if agree(actual, expected):
            pytest.skip("this torch or processor does not have the bug")
        assert {failure.level for failure in report.failures} == {"kernel"}, str(report)
        with acccheck.checking(stages=False, fallback=[f.id for f in report.failures]):
            repaired = run(case, torch.compile(case.fn, **case.COMPILE))
        # A fallback writes values into the kernel's buffers, and cannot change their dtype.
        torch.testing.assert_close(repaired, expected, equal_nan=True, check_dtype=False)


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
