"""A package takes half a minute to build, so most tests use a stand-in."""

import types
from unittest import mock

import pytest
import torch
import torch._inductor
from torch import nn

import acccheck
from acccheck.base.errors import InputError
from tests.harness import assert_all_checked, python


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 8), nn.LayerNorm(8)
        self.register_buffer("total", torch.zeros(16))

    def forward(self, x, *, scale):
        self.total.add_(x.sum(0))
        return self.norm(self.linear(x + self.total).relu()) * scale


X, SCALE = torch.linspace(-1, 2, 80).view(5, 16), torch.tensor([2.0])


def exported():
    torch.manual_seed(0)
    shapes = {"x": {0: torch.export.Dim("rows", max=64)}, "scale": None}
    return torch.export.export(Net(), (X,), {"scale": SCALE}, dynamic_shapes=shapes)


class AOTICompiledModel:
    """Stands for a loaded package: the program itself, with a fault in some calls."""

    def __init__(self, fault):
        module, self.calls = exported().module(), 0

        def run(inputs):
            self.calls += 1
            return [fault(module(inputs[0], scale=inputs[1]), self.calls)]

        self.loader = types.SimpleNamespace(run=run)


def refuse_one_row(result, call):
    if len(result) == 1:
        raise RuntimeError("size too small")
    return result


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda result, call: result * (1.01 if call == 3 else 1), "at its call 3"),
        (lambda result, call: result * (1.01 if len(result) > 16 else 1), "sizes [19, 16]"),
        (refuse_one_row, "the package raises RuntimeError: size too small"),
    ],
)
def test_later_calls_and_other_sizes_are_compared(fault, told):
    with mock.patch("acccheck.inductor.aoti.twin_of", side_effect=RuntimeError("left out")):
        report = acccheck.check(AOTICompiledModel(fault), X, scale=SCALE, program=exported())
    (failure,) = report.failures
    assert (failure.level, failure.name) == ("graph", "package")
    assert told in failure.message


def test_a_right_package_is_verified_and_nothing_else_changes(tmp_path):
    program, path = exported(), str(tmp_path / "net.pt2")
    state = torch.get_rng_state()
    with acccheck.checking() as report:
        torch._inductor.aoti_compile_and_package(program, package_path=path)
        package = torch._inductor.aoti_load_package(path)
        package(X, scale=SCALE)
        assert "HAS OTHER STRIDES" not in str(report)
        package(X.t().contiguous().t(), scale=SCALE)
    assert "HAS OTHER STRIDES: input 0" in str(report)
    assert_all_checked(report)
    assert report.conclusion == "verified", str(report)
    assert all("test_package.py" in k.source for k in report.kernels if k.backend != "extern")
    assert not program.state_dict["total"].any()
    assert torch.equal(state, torch.get_rng_state())

    with acccheck.checking() as report:
        torch._inductor.aoti_load_package(path)
    assert report.conclusion == "unchecked"
    assert "program=exported" in str(report)

    program.state_dict["norm.bias"].data[0] += 1
    report = acccheck.check(path, program=program)
    assert [failure.name for failure in report.failures] == ["package"]
    assert python(report.folder / report.failures[0].script).returncode == 1


def test_a_package_needs_its_program_and_its_arguments(tmp_path):
    with pytest.raises(InputError, match="program=exported"):
        acccheck.check("net.pt2", X)
    with pytest.raises(InputError, match="is missing"):
        acccheck.check(tmp_path / "net.pt2", X, program=exported())
    with pytest.raises(InputError, match="takes the keywords"):
        acccheck.check(AOTICompiledModel(None), X, program=exported())
