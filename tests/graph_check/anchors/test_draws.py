"""Which logged draw each of eager's draws gets."""

import torch

from acccheck.graph_check.anchors.effects import DrawPairing
from acccheck.graphs.value_log import DrawLog, LoggedDraw
from acccheck.trace.graph_trace import Effect, Form, Origin

FORM = Form.of(torch.empty(2, 3))


def effect(seed, node):
    return Effect("rand", (), {}, (str(seed),), seed, Origin(node, "model.py:1"), seed=seed)


def paired(eagers, logged, is_final=True):
    """For each of eager's draws the position of its partner. A draw is given by its node."""
    log, effects = DrawLog(), [effect(seed, node) for seed, node in enumerate(eagers)]
    for seed, node in enumerate(logged):
        origin = node and f"model.py:1 {node}"
        log.add_generated(LoggedDraw("rand", (6,), None, False, origin, seed=(seed,)))
    pairs = DrawPairing(log, effects, {e.results[0]: FORM for e in effects}).pairs(
        is_final=is_final
    )
    return [pairs[e.seed].index if e.seed in pairs else None for e in effects]


def test_draws_are_paired_by_origin_whatever_their_order():
    assert paired("abc", "cab") == [1, 2, 0]
    assert paired("abc", "ac") == [0, None, 1]


def test_draws_of_one_origin_and_those_that_lost_theirs_are_paired_in_order():
    assert paired("aabc", ["", "a", "a", ""]) == [1, 2, 0, 3]


def test_a_group_of_another_length_is_paired_only_while_it_may_grow():
    assert paired("aab", "ab") == [None, None, 1]
    assert paired("aab", "ab", is_final=False) == [0, None, 1]
    assert paired("ab", "aab") == [None, 2]


def test_numbers_follow_the_strides_that_the_compiler_traced():
    numbers = torch.arange(6.0)
    for shape, wanted in (((2, 3), numbers.view(2, 3)), ((3, 2), numbers.view(3, 2).T)):
        draw = LoggedDraw("rand", shape, lambda shape=shape: numbers.view(shape), False, index=0)
        for form in (FORM, Form.of(torch.empty(3, 2).T)):
            (served,) = draw.results_for(effect(0, "a"), {"0": form})
            assert torch.equal(served, wanted) and Form.of(served) == form
