"""Which checks the budget chooses, for a wrapper of our own on a clock of our own."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest

from acccheck.kernel_check import sampling
from acccheck.settings import Settings


class Job:
    """Each launch has one check, which costs what `costs` says."""

    def __init__(self, share, costs, own=1.0):
        self.costs, self.own = list(costs), own
        self.checks = [
            mock.Mock(skip_reason=None, replaces=False, unit=mock.Mock(steps=(n,), device="cpu"))
            for n in range(len(costs))
        ]
        record = SimpleNamespace(id="kernel")
        site = {"kernel": "kernel", "record": record, "ending": None, "standing_skip": None}
        sites = [SimpleNamespace(index=n, is_triton=False, **site) for n in range(len(costs))]
        schedule = SimpleNamespace(
            sites=sites,
            checks=self.checks,
            has_fallback=False,
            settings=Settings(mode="check", stages=False, budget=share),
            session=SimpleNamespace(count_skips=list),
        )
        self.calls = sampling.CallSampler(schedule)
        self.calls._listeners = lambda chosen, *_: [
            SimpleNamespace(needs=chosen or set(self.checks), ignores=set(), judges=True, turn=0)
        ]
        self.now = self.worked = self.spent = 0.0
        self.checked = Counter()
        assert [len(chosen) for chosen in self.run(2)] == [len(costs)] * 2
        self.worked = self.spent = 0.0
        self.checked.clear()

    def launched(self, loop, index):
        if self.checks[index] in loop._needs:
            self.now += self.costs[index]
            self.spent += self.costs[index]
            self.chosen.append(index)

    def run(self, calls, sizes=lambda call: ()):
        hooks = {"before": lambda *_: None, "after": lambda *args: self.launched(*args)}
        with (
            mock.patch.object(sampling, "perf_counter", lambda: self.now),
            mock.patch.multiple(sampling.LaunchLoop, **hooks),
        ):
            return [self.call(sizes(call)) for call in range(calls)]

    def call(self, sizes):
        self.chosen, hooks = [], self.calls.begin(sizes, [], is_paid=False)
        self.now += self.own
        self.worked += self.own
        for index in range(len(self.costs)) if hooks else ():
            hooks.before(index)
            hooks.after(index)
        self.checked.update(self.chosen)
        return self.chosen


@pytest.mark.parametrize("share", [0.005, 0.02, 0.5])
@pytest.mark.parametrize("costs", [[0.1] * 20, [0.001] * 9 + [5.0], [3.0]])
def test_the_share_is_spent_and_no_check_is_starved(share, costs):
    job = Job(share, costs)
    job.run(10_000)
    assert 0.45 * share * job.worked <= job.spent <= share * job.worked + sum(costs)
    counts = [job.checked[n] for n in range(len(costs))]
    assert min(counts) >= max(max(counts) - 1, 4)


def test_a_budget_that_covers_everything_checks_every_call():
    assert all(len(chosen) == 16 for chosen in Job(0.5, [0.02] * 16).run(100)[4:])


def test_no_call_takes_more_than_a_few_checks():
    assert max(map(len, Job(0.02, [0.02] * 80).run(1000))) == 10


def test_a_check_that_turns_costly_is_paid_for():
    job = Job(0.02, [0.01] * 4)
    job.run(100)
    job.costs[2] = 10.0
    job.run(10_000)
    assert job.spent <= 0.02 * job.worked + 10.1


def test_waiting_earns_nothing():
    job = Job(0.02, [1.0] * 4)
    for _ in range(1000):
        job.now += 60
        job.run(1)
    assert job.spent <= 0.02 * job.worked + 1.1


def test_a_graph_timed_at_large_sizes_does_not_earn_that_at_small_ones():
    job = Job(0.02, [1.0] * 4, own=100.0)
    job.own = 1.0
    job.run(1000)
    assert job.spent <= 0.02 * (job.worked + 100) + 1.1


def test_new_sizes_are_checked_whole_though_in_debt():
    job = Job(0.02, [0.5] * 4)
    assert job.run(3)[-1] == []
    assert list(map(len, job.run(5, [7, 7, 8, 7, 8].__getitem__))) == [4, 0, 4, 0, 0]


def test_new_sizes_at_every_call_keep_to_the_share():
    job = Job(0.02, [0.5] * 4)
    samples = job.run(20_000, lambda call: call)
    assert job.spent <= 0.02 * job.worked + 10 * 2
    assert {len(chosen) for chosen in samples[-1000:]} == {0, 4}


def test_sizes_that_could_not_be_afforded_stay_first_in_line():
    job = Job(0.02, [0.5] * 4)
    refused = job.run(12, lambda call: call).index([])
    assert not any(job.run(120))
    assert len(job.run(1, lambda _: refused)[0]) == 4


def test_what_the_first_sizes_cost_does_not_hold_up_later_checks():
    job = Job(0.02, [100.0] * 4)  # they prepare the fast path
    assert all(job.run(7, lambda call: call))
    job.costs, job.spent = [0.5] * 4, 0.0
    assert sum(map(bool, job.run(1000, lambda call: call + 7))) >= 10
    assert job.spent <= 0.02 * job.worked + 2 * 2


def test_a_budget_of_nothing_stops_after_the_first_calls():
    assert not any(Job(0.0, [0.1] * 3).run(100, lambda call: call % 5))
