"""The budget's arithmetic, on a clock of our own."""

from collections import Counter

import pytest

from acccheck.kernel_check.budget import FREE_CALLS, Budget


class Job:
    def __init__(self, share, costs, own=1.0, overhead=0.01):
        self.budget = Budget(share, len(costs))
        self.costs, self.own, self.overhead = list(costs), own, overhead
        self.now = self.worked = self.spent = 0.0
        self.checked = Counter()
        for _ in range(FREE_CALLS):
            assert len(self.call()) == len(costs)
        self.worked = self.spent = 0.0
        self.checked.clear()

    def call(self, sizes=()):
        chosen = list(self.budget.choose(sizes, self.now))
        spent = 0.0
        if chosen:
            self.budget.pay({n: self.costs[n] for n in chosen}, self.overhead, self.own)
            spent = self.overhead + sum(self.costs[n] for n in chosen)
        self.now += self.own + spent
        self.worked += self.own
        self.spent += spent
        self.checked.update(chosen)
        return chosen

    def run(self, calls):
        return [self.call() for _ in range(calls)]


@pytest.mark.parametrize("share", [0.005, 0.02, 0.5])
@pytest.mark.parametrize("costs", [[0.1] * 20, [0.001] * 9 + [5.0], [3.0]])
def test_the_share_is_spent_and_no_check_is_starved(share, costs):
    job = Job(share, costs)
    job.run(10_000)
    assert 0.98 * share * job.worked <= job.spent <= share * job.worked + max(costs) + 0.1
    counts = [job.checked[n] for n in range(len(costs))]
    assert min(counts) >= max(max(counts) - 1, 5)


def test_a_budget_that_covers_everything_checks_every_call():
    assert all(len(chosen) == 3 for chosen in Job(0.5, [0.1] * 3).run(100))


def test_no_call_takes_more_than_a_few_checks():
    assert max(map(len, Job(0.02, [0.02] * 100).run(1000))) <= 3


def test_a_check_that_turns_costly_is_paid_for():
    job = Job(0.02, [0.01] * 4)
    job.run(100)
    job.costs[2] = 10.0
    job.run(10_000)
    assert job.spent <= 0.02 * job.worked + 10.1


@pytest.mark.parametrize(("overhead", "left"), [(0.005, 0.015), (0.5, 0.01)])
def test_calls_with_no_check_are_paid_for_up_to_half_the_share(overhead, left):
    job = Job(0.02, [1.0] * 4)
    for _ in range(10_000):
        if not job.call():
            job.budget.pay_for_none(overhead)
    assert job.spent == pytest.approx(left * job.worked, rel=0.03)


def test_waiting_earns_nothing():
    job = Job(0.02, [1.0] * 4)
    for _ in range(1000):
        job.now += 60
        job.call()
    assert job.spent <= 0.02 * job.worked + 1.1


def test_a_graph_timed_at_large_sizes_does_not_earn_that_at_small_ones():
    job = Job(0.02, [1.0] * 4, own=100.0)
    job.own = 1.0
    job.run(1000)
    assert job.spent <= 0.02 * (job.worked + 100) + 1.1


def test_new_sizes_are_checked_whole_though_in_debt():
    job = Job(0.02, [0.5] * 4)
    assert job.run(3)[-1] == []
    assert [len(job.call((n,))) for n in (7, 7, 8, 7, 8)] == [4, 0, 4, 0, 0]


def test_new_sizes_at_every_call_keep_to_the_share():
    job = Job(0.02, [0.5] * 4)
    samples = [job.call((n,)) for n in range(20_000)]
    assert job.spent <= 0.02 * job.worked + 10 * 2
    assert {len(chosen) for chosen in samples[-1000:]} == {0, 4}


def test_sizes_that_could_not_be_afforded_stay_first_in_line():
    job = Job(0.02, [0.5] * 4)
    refused = next(n for n in range(100) if not job.call((n,)))
    assert not any(job.run(200))
    assert len(job.call((refused,))) == 4


def test_a_budget_of_nothing_stops_after_the_first_calls():
    job = Job(0.0, [0.1] * 3)
    assert not any(job.call((n % 5,)) for n in range(100))
