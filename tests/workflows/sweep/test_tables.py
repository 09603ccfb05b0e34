import csv
import io

import pytest

from acccheck.workflows.sweep import Cell, CellResult, Status, as_csv, as_table

CELLS = [
    Cell(op, dtype, layout)
    for op in ("abs", "gelu")
    for dtype in ("float32", "bool")
    for layout in ("contiguous", "dynamic")
]
NOT_RUN = CellResult(Status.NOT_RUN)


@pytest.mark.parametrize(
    ("detail", "written"),
    [
        ("=1+1", "'=1+1"),
        ("  @SUM(A1)", "'  @SUM(A1)"),
        ("-1", "'-1"),
        ("\t+1", "\\t+1"),
        ('a,"b"\r\n=c', 'a,"b"\\r\\n=c'),
    ],
)
def test_csv_cells_stay_text(detail, written):
    text = as_csv({CELLS[0]: CellResult(Status.ERROR, detail), CELLS[1]: NOT_RUN})
    assert list(csv.reader(io.StringIO(text))) == [
        ["op", "dtype", "layout", "status", "detail", "evidence"],
        ["abs", "float32", "contiguous", "error", written, ""],
        ["abs", "float32", "dynamic", "not run", "", ""],
    ]


def test_the_table_has_a_mark_for_each_cell_and_a_line_for_each_finding():
    outcomes = dict.fromkeys(CELLS[:5], CellResult(Status.PASS))
    outcomes[CELLS[5]] = CellResult(Status.FAIL, "wrong", "evidence/gelu")
    outcomes[CELLS[6]] = CellResult(Status.UNSUPPORTED, "no bool")
    outcomes[CELLS[7]] = NOT_RUN
    lines = as_table(outcomes).splitlines()
    assert lines[:3] == ["op    float32  bool", "abs   ..       ..", "gelu  .F       -?"]
    assert lines[-5:] == [
        "FAIL gelu float32 dynamic",
        "    wrong",
        "    see evidence/gelu",
        "",
        "8 cells: 5 pass, 1 fail, 1 unsupported, 1 not run",
    ]
    assert "abs" not in as_table(outcomes, findings_only=True)


def test_one_cause_is_told_once():
    text = as_table(dict.fromkeys(CELLS, CellResult(Status.ERROR, "no compiler")))
    assert "abs float32 dynamic, abs bool contiguous and 5 more\n    no compiler\n" in text
    assert text.count("no compiler") == 1
