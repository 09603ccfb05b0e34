"""A session's counts and failures, with many threads at once and no compiler."""

import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from acccheck.base.skips import Reason, SkipReason
from acccheck.graph_check.schedule import PATTERNS, CallSchedule
from acccheck.report.records import REPORT_FILE, AccuracyError, Failure, KernelRecord
from acccheck.session.state import Session
from acccheck.settings import Settings

THREADS = 4


@pytest.fixture
def session(tmp_path):
    return Session(Settings().with_keywords(dir=tmp_path, on_fail="raise"))


def in_threads(work):
    """The results of `work()` in several threads, which take turns at nearly every line."""
    start = threading.Barrier(THREADS)

    def switch(frame, event, argument):
        return switch  # a trace function runs between lines, and lets another thread in

    def run():
        start.wait()
        sys.settrace(switch)
        return work()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return [future.result() for future in [pool.submit(run) for _ in range(THREADS)]]
    finally:
        sys.setswitchinterval(interval)


def add(session):
    return session.kernel(KernelRecord(name="add", backend="cpp", id="add-1", graph="g"))


def wrong(level="kernel", name="add"):
    return Failure(level, name, 1, f"{name} is wrong\n  and why", f"{name}-1", "g")


def stored_failures(session):
    stored = json.loads((session.report.folder / REPORT_FILE).read_text())
    return [failure["name"] for failure in stored["failures"]]


def test_no_count_is_lost(session):
    unsampled = SkipReason(Reason.BUDGET)

    def work():
        record = add(session)
        for _ in range(500):
            session.count_pass(record)
            session.skip(record, unsampled)
            session.count_skips([(record, unsampled, 2)])
            session.count_failed(record)
            session.repeat(wrong())
        return session.state_for(session, list)

    first, *others = in_threads(work)
    (record,), each = session.report.kernels, 500 * THREADS
    assert (record.passed, record.failed, session.failed_launches) == (each, each, each)
    assert (record.skipped, record.skips()) == (3 * each, {unsampled: 3 * each})
    assert all(state is first for state in others)


def test_publishing_logs_saves_counts_and_raises_and_a_repeat_is_not_stored(session, capsys):
    failure = wrong("graph")
    session.publish(failure)
    assert stored_failures(session) == ["add"]
    for _ in range(2):
        with pytest.raises(AccuracyError, match="add is wrong"):
            session.raise_pending()
        session.repeat(failure)
    assert (session.report.failures, session.graph("g").failed) == ([failure], 3)
    assert session.failed_launches == 0
    assert capsys.readouterr().err.count("  and why\n") == 1


def test_another_threads_failure_does_not_displace_one_that_is_being_described(session):
    record = add(session)
    with pytest.raises(KeyboardInterrupt), session.describing(wrong(), record):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(session.publish, wrong(name="mul")).result()
        assert stored_failures(session) == ["mul", "add"]
        raise KeyboardInterrupt
    assert ([f.name for f in session.report.failures], record.failed) == (["mul", "add"], 1)


def test_a_signal_handlers_exception_leaves_what_was_being_looked_into(session):
    def time_out(number, frame):
        raise TimeoutError

    record, graph = add(session), session.graph("g")
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with (
            pytest.raises(TimeoutError),
            session.suspecting(graph, SkipReason(Reason.UNDECIDED, "by 0.5")),
            session.describing(wrong(), record),
        ):
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (record.failed, graph.undecided, stored_failures(session)) == (1, 1, ["add"])


def test_findings_are_taken_once_and_a_repeat_keeps_its_first_test(session):
    session.publish(failure := wrong())
    session.skip(add(session), SkipReason(Reason.UNDECIDED, "by 0.5"))
    failures, (undecided,) = session.take_findings("first")
    assert (failures[0], undecided.details["test"]) == (failure, "first")
    assert session.take_findings("second") == ([], [])
    session.repeat(failure)
    assert session.take_findings("third") == ([failure], [])
    assert failure.details["test"] == "first"


def test_each_pattern_of_inputs_is_checked_by_one_thread():
    graph = mock.Mock(reads_beyond_views=False)
    checker = mock.Mock(graph=graph, compiler=mock.Mock(freezes=False))
    checker.name, graph.bind = "f", lambda args: {"n": args[0]}
    schedule = CallSchedule(Session(Settings(mode="check")), checker)

    def work():
        return [(n, *schedule.count_call([n])) for n in range(64, 128)]

    calls = [call for calls in in_threads(work) for call in calls]
    assert sorted(number for _, number, _ in calls) == list(range(1, 64 * THREADS + 1))
    compared = [n for n, _, is_compared in calls if is_compared]
    assert set(range(64, 64 + PATTERNS)) <= set(compared)
    assert len(compared) <= PATTERNS + 3 + len(calls) / 8
