import math

import pytest
import torch

from tests.verdict.kernels import randn, verdict

KEYS = (randn(6, 24) * 1.2).long()


def other_order(keys):
    values, flipped = keys.flip(-1).sort(stable=True)
    return values, keys.size(-1) - 1 - flipped


@pytest.mark.parametrize("keys", [KEYS, KEYS.float()])
def test_an_unstable_sort_may_order_ties_as_it_likes(keys):
    assert verdict(torch.sort, [keys], *other_order(keys)).passed


def test_a_stable_sort_may_not():
    assert not verdict(lambda x: x.sort(stable=True), [KEYS], *other_order(KEYS)).passed


def test_indices_must_be_a_permutation():
    keys = torch.zeros(2, 8)
    assert not verdict(torch.sort, [keys], keys, torch.zeros(2, 8, dtype=torch.int64)).passed


def test_a_slice_of_the_indices_in_another_dtype():
    def reference(x):
        return x.sort()[1][:, :5].t().int()

    order = other_order(KEYS)[1]
    assert verdict(reference, [KEYS], order[:, :5].t().int()).passed
    assert not verdict(reference, [KEYS], order[:, -5:].t().int()).passed


def test_what_tied_indices_gather():
    def reference(keys, payload):
        return payload.gather(1, keys.sort()[1])

    payload = randn(6, 24, seed=1)
    assert verdict(reference, [KEYS, payload], payload.gather(1, other_order(KEYS)[1])).passed


@pytest.mark.parametrize(("index", "right"), [(1, True), (3, True), (2, False), (9, False)])
def test_argmax(index, right):
    x = torch.tensor([0.0, 5.0, 1.0, 5.0])
    assert verdict(torch.argmax, [x], torch.tensor(index)).passed == right


@pytest.mark.parametrize(("index", "right"), [(0, True), (1, False), (2, True)])
def test_argmax_of_values_within_rounding(index, right):
    x = torch.tensor([[0.7, 0.2, math.nextafter(0.7, 1) + 6e-8]])
    assert verdict(lambda x: x.sin().argmax(1), [x], torch.tensor([index])).passed == right


def amax_backward(recomputed, saved):
    mask = recomputed == saved[:, None]
    return mask / mask.sum(1, keepdim=True)


def test_a_recomputed_maximum_must_be_found_in_bfloat16():
    x, y = (randn(40, 30, seed=seed, dtype=torch.bfloat16) for seed in (0, 1))
    exact, saved = x.float() * y, (x * y).amax(1)

    def judged(actual):
        return verdict(lambda x, y, saved: amax_backward(x * y, saved), [x, y, saved], actual)

    assert judged(amax_backward(x * y, saved)).passed
    assert judged(amax_backward(exact, exact.amax(1))).passed
    assert not judged(amax_backward(exact, saved)).passed
    assert not judged(amax_backward(exact, saved).nan_to_num(0)).passed


def test_a_recomputed_maximum_must_be_found_where_eager_misses_it_too():
    x = randn(40, 3)
    forward = torch.nextafter(x.sin(), torch.tensor(2.0))
    inputs = [x, forward.amax(1)]

    def reference(x, saved):
        return amax_backward(x.sin(), saved)

    assert verdict(reference, inputs, amax_backward(forward, inputs[1])).passed
    failure = verdict(reference, inputs, reference(*inputs))
    assert not failure.passed
    assert failure.expected[0].isfinite().all()
