"""On dumps whose kernel is a line of Python, so that nothing compiles."""

import runpy

import pytest
import torch

from acccheck.cli import main
from acccheck.dumps import kernel_dump
from acccheck.dumps.kernel_dump import LoadedDump, write_dump
from acccheck.plan import Op, Output, Slice, Unit, Variable
from acccheck.snapshot import Snapshot
from acccheck.workflows.stress import cells, distributions, table, worker
from acccheck.workflows.stress.inputs import snapshot_for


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
    script = runpy.run_path(str(dumped.path.with_name("replay.py")))
    return {cell: worker.try_cell(dumped, script, cell, 0) for cell in cells.cells_of(dumped)}


def test_a_right_kernel_passes_everywhere_with_valid_indices(tmp_path, monkeypatch):
    found = results(lookup(tmp_path, "out.copy_(x[places].relu())"), monkeypatch)
    assert {result.status for result in found.values()} == {worker.PASSED}
    assert {1, 3, 7, 8, 9, 15, 16, 17} <= {cell.size for cell in found}
    assert not list(tmp_path.glob("data_stress*"))


def test_a_missing_tail_fails_off_the_block_edges_and_is_saved(tmp_path, monkeypatch):
    kernel = "out[: s0 // 8 * 8] = x[places].relu()[: s0 // 8 * 8]"
    found = results(lookup(tmp_path, kernel), monkeypatch)
    failed = table.failures(found)
    assert {cell.size for cell in failed} == {1, 3, 7, 9, 15, 17, 33}
    assert "the last partial block" in found[cells.StressCell("normal", "s0", 17)].detail
    assert "other shapes only" in "\n".join(table.lines(found))
    assert len(Snapshot.load(tmp_path / failed[-1].file_name).arguments["x"]) == 33


def test_a_lost_nan_fails_on_that_distribution_alone(tmp_path, monkeypatch):
    dumped = lookup(tmp_path, "out.copy_(x[places].where(x[places] > 0, 0))")
    assert {cell.distribution for cell in table.failures(results(dumped, monkeypatch))} == {"nan"}


def test_the_command_outlives_a_crash(tmp_path, capsys):
    crash = "__import__('os')._exit(9) if x.isnan().any() else out.copy_(x[places].relu())"
    lookup(tmp_path, crash, size="32")
    assert main(["stress", str(tmp_path)]) == 1
    said = capsys.readouterr().out
    assert said.count("CRASH") == 1 and "1 of 9 launches" in said and "fixed shapes" in said
    assert Snapshot.load(tmp_path / "data_stress_nan.pth").arguments["x"].isnan().any()


def test_a_seed_decides_the_values(tmp_path):
    dumped, cell = lookup(tmp_path, "pass"), cells.StressCell("wide", "s0", 9)
    first, again, other = (snapshot_for(dumped, cell, s, "cpu").arguments["x"] for s in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float8_e5m2, torch.complex64, torch.uint8, torch.bool]
)
def test_every_distribution_suits_every_dtype(dtype):
    for name in distributions.NAMES[1:]:
        drawn = distributions.draw(name, 50, dtype, torch.Generator().manual_seed(0))
        assert (drawn.shape, drawn.dtype) == ((50,), dtype)
        assert name in ("inf", "nan") or drawn.to(torch.complex128).isfinite().all()
