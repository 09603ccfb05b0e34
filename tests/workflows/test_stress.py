"""On dumps whose kernel is a line of Python, so that nothing compiles."""

import torch

from acccheck.cli import main
from acccheck.dumps import kernel_dump
from acccheck.dumps.kernel_dump import LoadedDump, write_dump
from acccheck.plan import Op, Output, Slice, Unit, Variable
from acccheck.snapshot import Snapshot
from acccheck.workflows.stress import FAILED, PASSED, Stress, StressCell


def lookup(folder, kernel, size="s0"):
    """A launch that should give `x[places].relu()`."""
    ops = (
        Op("found", "aten.index.Tensor(x, [places])", "aten.index.Tensor", ("x", "places")),
        Op("relu", "aten.relu.default(found)", "aten.relu.default", ("found",)),
    )
    forms = {"x": "torch.float32", "places": "torch.int64", "out": "torch.float32"}
    unit = Unit(
        steps=(0,),
        slice=Slice(("x", "places"), (), ops, ("relu",)),
        variables=tuple(
            Variable(name, 0, at, dtype=dtype, size=(size,), stride=("1",), fresh=name == "out")
            for at, (name, dtype) in enumerate(forms.items())
        ),
        recipes=(("s0", "x.size(0)"),) if size == "s0" else (),
        inputs=("x", "places"),
        outputs=(Output("out", ()),),
        launch=("memory.poison(out)", kernel),
    )
    write_dump(folder, kernel_dump.KernelDump("kernel", "id", "graph", unit, ()))
    places = torch.randint(32, (32,))
    arguments = {"x": torch.randn(32), "places": places, "out": torch.empty(32)}
    Snapshot("kernel", 1, arguments).save(folder / "data.pth")
    return LoadedDump.read(folder, None)


def results(dumped, monkeypatch):
    monkeypatch.syspath_prepend(dumped.path.parent)
    stress = Stress(dumped)
    return {cell: stress.answer(cell) for cell in stress.cells()}


def failures(found):
    return [cell for cell, result in found.items() if result.status == FAILED]


def test_a_right_kernel_passes_everywhere_with_valid_indices(tmp_path, monkeypatch):
    found = results(lookup(tmp_path, "out.copy_(x[places].relu())"), monkeypatch)
    assert {result.status for result in found.values()} == {PASSED}
    assert {1, 3, 7, 8, 9, 15, 16, 17} <= {cell.size for cell in found}
    assert not list(tmp_path.glob("data_stress*"))


def test_a_missing_tail_fails_off_the_block_edges_and_is_saved(tmp_path, monkeypatch, capsys):
    kernel = "out[: s0 // 8 * 8] = x[places].relu()[: s0 // 8 * 8]"
    found = results(lookup(tmp_path, kernel), monkeypatch)
    failed = failures(found)
    assert {cell.size for cell in failed} == {1, 3, 7, 9, 15, 17, 33}
    assert "the last partial block" in found[StressCell("normal", "s0", 17)].detail
    monkeypatch.setattr(Stress, "results", lambda _: iter(found.items()))
    assert main(["stress", str(tmp_path)]) == 1
    assert "other shapes only" in capsys.readouterr().out
    assert len(Snapshot.load(tmp_path / failed[-1].file_name).arguments["x"]) == 33


def test_a_lost_nan_fails_on_that_distribution_alone(tmp_path, monkeypatch):
    dumped = lookup(tmp_path, "out.copy_(x[places].where(x[places] > 0, 0))")
    assert {cell.distribution for cell in failures(results(dumped, monkeypatch))} == {"nan"}


def test_the_command_outlives_a_crash(tmp_path, capsys):
    crash = "__import__('os')._exit(9) if x.isnan().any() else out.copy_(x[places].relu())"
    lookup(tmp_path, crash, size="32")
    assert main(["stress", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert said.count("CRASH") == 1 and "1 of 9 launches" in said and "fixed shapes" in said
    assert Snapshot.load(tmp_path / "data_stress_nan.pth").arguments["x"].isnan().any()


def test_a_seed_decides_the_values(tmp_path):
    dumped, cell = lookup(tmp_path, "pass"), StressCell("wide", "s0", 9)
    first, again, other = (
        Stress(dumped, s).snapshot(cell, "cpu").arguments["x"] for s in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
