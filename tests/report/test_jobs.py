from pathlib import Path

from acccheck.report.merge import Job, group, placement
from acccheck.report.results import Report
from tests.report.reports import of_rank


def ranks(reports):
    return [[report.rank for report in job.reports] for job in group(reports)]


def test_jobs_that_ran_at_once_are_told_apart_by_their_launchers_variables():
    reports = [of_rank(rank, job=job) for rank in (0, 1) for job in "ab"]
    assert [{r.environment["job"] for r in job.reports} for job in group(reports)] == [{"a"}, {"b"}]


def test_the_same_command_run_three_times_is_three_jobs():
    reports = [of_rank(rank, started=start) for rank in (1, 0) for start in (900, 100, 500)]
    assert ranks(reports) == [[0, 1]] * 3
    assert [job.started for job in group(reports)] == [100, 500, 900]


def test_a_rank_that_left_no_report_is_not_borrowed_from_the_next_job():
    reports = [of_rank(0, started=100), of_rank(1, started=500), of_rank(0, started=501)]
    assert ranks(reports) == [[0], [0, 1]]


def test_further_blocks_and_children_of_a_rank_stay_in_its_job():
    child = of_rank(0, started=2000, pid=7, parent_pid=100)
    assert ranks([of_rank(0), of_rank(0), of_rank(1), child]) == [[0, 0, 0, 1]]


def test_reports_without_an_environment_go_by_their_folders_names():
    names = [(f"run_20260101_{at}_pid9_rank{n}", n) for n in (0, 1) for at in ("120000", "130000")]
    assert ranks([Report(rank=n, folder=Path(name)) for name, n in names]) == [[0, 1], [0, 1]]


def test_processes_without_a_rank_stay_apart_unless_they_are_one_test_run():
    workers = [Report(environment={"test_run": "x", "started": 5}) for _ in range(3)]
    assert [len(job.reports) for job in group([Report(), Report(), *workers])] == [1, 1, 3]


def test_missing_ranks():
    assert Job((of_rank(1),)).missing_ranks == {0, 2, 3}
    assert Job((of_rank(2, world_size=None),)).missing_ranks == {0, 1}
    assert Job((Report(environment={"world_size": 4}),)).missing_ranks == set()


def test_a_restart_is_another_job(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "16")
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")
    first = placement()
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    assert first["world_size"] == 16
    assert placement()["job"] != first["job"]
