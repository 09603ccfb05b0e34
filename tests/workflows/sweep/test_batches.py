import pytest

from acccheck.workflows.sweep import Cell, CellResult, Status
from acccheck.workflows.sweep.driver import batched, resolve

BATCH = [Cell(f"op{n}", "float32", "contiguous") for n in range(16)]


def resolved(trouble, refused=()):
    """The ops that are not a pass, and the attempts made. `trouble` maps op sets to a status."""
    attempts = []

    def attempt(cells):
        ops = {cell.op for cell in cells}
        attempts.append(ops)
        status = next((s for needed, s in trouble.items() if set(needed) <= ops), Status.PASS)
        refusals = {c: CellResult(Status.UNSUPPORTED, "no") for c in cells if c.op in refused}
        return dict.fromkeys(cells, CellResult(status, "why")) | refusals

    outcomes = resolve(BATCH, attempt)
    assert set(outcomes) == set(BATCH)
    return {c.op: o for c, o in outcomes.items() if o.status is not Status.PASS}, attempts


def test_a_batch_holds_one_dtype_and_layout():
    cells = [Cell(op, dtype, "strided") for op in "abc" for dtype in ("bool", "int8")]
    names = [[f"{cell.op} {cell.dtype}" for cell in batch] for batch in batched(cells, 2)]
    assert names == [["a bool", "b bool"], ["c bool"], ["a int8", "b int8"], ["c int8"]]


def test_a_clean_batch_is_compiled_once():
    found, attempts = resolved({}, refused=["op3"])
    assert found == {"op3": CellResult(Status.UNSUPPORTED, "no")}
    assert len(attempts) == 1


def test_each_trouble_goes_to_its_own_op():
    trouble = {("op2",): Status.CRASH, ("op3",): Status.FAIL, ("op15",): Status.SKIP}
    found, _ = resolved(trouble)
    assert found == {op: CellResult(status, "why") for (op,), status in trouble.items()}


@pytest.mark.parametrize("status", [Status.FAIL, Status.CRASH, Status.UNPLANNED])
def test_trouble_that_needs_two_ops_stays_with_the_smallest_graph_that_shows_it(status):
    found, _ = resolved({("op4", "op6"): status})
    together = CellResult(status, "only in one graph of op4, op5, op6, op7: why")
    assert found == dict.fromkeys(["op4", "op5", "op6", "op7"], together)
