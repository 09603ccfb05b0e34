import os
import re

from acccheck.dumps import RunFolder


def test_nothing_is_made_until_it_is_needed(tmp_path):
    RunFolder(tmp_path / "root", 0)
    assert not list(tmp_path.iterdir())


def test_runs_of_one_second_and_one_process_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    paths = {RunFolder(tmp_path, 0).path() for _ in range(5)}
    assert len(paths) == 5
    assert all(re.match(rf"run_\d{{8}}_\d{{6}}_pid{os.getpid()}_rank3", p.name) for p in paths)


def test_the_root_stays_when_the_program_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = RunFolder("debug", 0)
    monkeypatch.chdir(tmp_path.parent)
    assert folder.path().parent == tmp_path / "debug"


def test_any_name_makes_a_folder_inside_the_run(tmp_path):
    folder = RunFolder(tmp_path, 0)
    made = [folder.subfolder(name) for name in ("../../up", "..", "a/b", "a b", "x" * 999)]
    assert len(set(made)) == 5
    assert all(path.resolve().parent == folder.path().resolve() for path in made)


def test_the_disk_cap_is_said_once(tmp_path, capsys):
    folder = RunFolder(tmp_path, 10)
    assert [folder.reserve(size) for size in (6, 6, 6, 4)] == [True, False, False, True]
    assert capsys.readouterr().err.count("ACCCHECK_MAX_DISK") == 1


def test_a_root_that_cannot_be_written_is_said_once_and_stops_nothing(tmp_path, capsys):
    (tmp_path / "file").touch()
    folder = RunFolder(tmp_path / "file" / "root", 0)
    for _ in range(2):
        with folder.writing():
            folder.path()
    assert capsys.readouterr().err.count("cannot write below") == 1


def test_the_blocks_of_one_process_share_the_disk_cap(tmp_path):
    assert [RunFolder(tmp_path, 10).reserve(size) for size in (6, 6, 4)] == [True, False, True]


def test_a_deleted_working_directory_is_said_and_stops_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    folder = RunFolder("debug", 0)
    with folder.writing():
        folder.path()
    assert "cannot write below debug" in capsys.readouterr().err
