import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from acccheck.base.sampling import CountSampler, Novelty, TimeSampler


def chosen(sampler, calls, new=()):
    return [call for call in range(1, calls + 1) if sampler.takes(call in new)]


@pytest.mark.parametrize(("first", "period"), [(0, 1), (1, 2), (2, 16), (4, 16), (2, 256)])
def test_the_first_calls_are_chosen_and_no_gap_is_longer_than_the_period(first, period):
    sampler = CountSampler(first, period)
    calls = chosen(sampler, 200 * period)
    gaps = [b - a for a, b in itertools.pairwise([first, *calls[first:]])]
    assert calls[:first] == list(range(1, first + 1))
    assert max(gaps) <= period
    assert sum(gaps) / len(gaps) == pytest.approx(max(1, 0.75 * period), rel=0.1)
    assert sampler.calls == 200 * period


@pytest.mark.parametrize("modulus", range(2, 9))
def test_a_fault_that_comes_every_few_steps_is_met(modulus):
    later = chosen(CountSampler(2, 16), 500)[2:]
    assert {call % modulus for call in later} == set(range(modulus))


def test_a_call_that_is_new_on_one_rank_does_not_move_the_others():
    state = random.getstate()
    plain, other = chosen(CountSampler(2, 16), 300), chosen(CountSampler(2, 16), 300, new={5, 99})
    assert set(other) == {*plain, 5, 99}
    assert random.getstate() == state


def test_threads_lose_no_call():
    sampler = CountSampler(2, 16)
    with ThreadPoolExecutor(4) as pool:
        taken = sum(pool.map(lambda _: len(chosen(sampler, 2000)), range(4)))
    assert (sampler.calls, taken) == (8000, len(chosen(CountSampler(2, 16), 8000)))


def test_a_key_is_new_once_and_only_up_to_the_limit():
    novelty = Novelty(2)
    assert [novelty.is_new(key) for key in "aa"] == [True, False]
    assert not novelty.is_full
    assert [novelty.is_new(key) for key in "bcb"] == [True, False, False]
    assert novelty.is_full


@pytest.mark.parametrize("costs", [[0.5], [30], [0.1, 40, 3]])
def test_checks_take_their_share_whatever_they_cost(costs):
    sampler, cost, spent = TimeSampler(0.02), itertools.cycle(costs), 0
    for _ in range(100_000):
        sampler.earn(1)
        if sampler.affords():
            sampler.pay(paid := next(cost))
            spent += paid
    assert 0.01 < spent / 100_000 <= 0.0205


def test_a_long_wait_buys_no_burst_of_checks():
    sampler, checks = TimeSampler(0.5), 0
    sampler.earn(1000)
    while sampler.affords():
        sampler.pay(1)
        checks += 1
    assert checks == 2


def test_a_share_of_zero_affords_nothing():
    sampler = TimeSampler(0)
    sampler.earn(1000)
    assert not sampler.affords()
