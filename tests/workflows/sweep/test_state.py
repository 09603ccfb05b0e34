import pytest

from acccheck.base.errors import InputError
from acccheck.workflows.sweep import Cell, CellResult, Status, SweepState, set_aside

SETUP = {"torch": "2.13"}
FIRST = {Cell("abs", "bool", "strided"): CellResult(Status.FAIL, "two\nlines é", "evidence/a")}
SECOND = {Cell("neg", "bool", "strided"): CellResult(Status.PASS)}


def test_a_file_cut_off_in_its_last_batch_loses_that_batch_alone(tmp_path):
    path = tmp_path / "state.jsonl"
    state = SweepState(path, SETUP)
    state.record(FIRST)
    before = path.stat().st_size
    state.record(SECOND)
    whole = path.read_bytes()
    for length in range(before, len(whole)):
        path.write_bytes(whole[:length])
        resumed = SweepState(path, SETUP)
        assert resumed.outcomes == FIRST
        resumed.record(SECOND)
        assert SweepState(path, SETUP).outcomes == FIRST | SECOND


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe\n", "not valid JSON"),
        (b"[]\n", "is not a sweep of acccheck"),
        (b'{"format": 1}\n', "damaged.*setup"),
        (b'{"format": 2}\n', "has format 2; upgrade acccheck"),
        (b'{"format": 1, "setup": {"torch": "2.11"}}\n', "torch was '2.11' and is now '2.13'"),
        (b'{"format": 1, "setup": {"torch": "2.13"}}\n[["abs"]]\n', "line 2 of .* is damaged"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_explained_and_kept(tmp_path, content, message):
    path = tmp_path / "state.jsonl"
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"{message}.*--restart"):
        SweepState(path, SETUP)
    assert path.read_bytes() == content


def test_restarting_overwrites_nothing(tmp_path):
    path = tmp_path / "state.jsonl"
    for text in ("first", "second"):
        path.write_text(text)
        set_aside(path)
    set_aside(path)
    assert [old.read_text() for old in sorted(tmp_path.iterdir())] == ["first", "second"]
