"""A skip is a value, and its stored text reads back as the same value."""

import pickle

import pytest

from acccheck.base.skips import PARTLY_RANDOM, STAGES_OFF, UNSEEN, Reason, Skip, SkipReason


@pytest.mark.parametrize("detail", ["", "KeyError: 'x'", Reason.UNDECIDED.value])
def test_every_reason_reads_back_from_its_text(detail):
    for kind in Reason:
        reason = SkipReason(kind, detail)
        assert SkipReason.parse(str(reason)) == reason
        assert reason.is_undecided == (kind is Reason.UNDECIDED)


def test_a_text_outside_the_list_is_kept_whole():
    for gap in (STAGES_OFF, PARTLY_RANDOM, UNSEEN):
        assert SkipReason.parse(gap.text) == gap
    newer = SkipReason.parse("a newer reason: with a detail")
    assert (newer.kind, str(newer), newer.remedy) == (None, "a newer reason: with a detail", "")
    assert SkipReason.parse(STAGES_OFF.text).is_chosen and not newer.is_chosen


def test_the_first_release_stored_an_undecided_launch_as_a_lack_of_memory():
    stored = "not enough memory for the check: it differs from eager by up to 0.5"
    assert SkipReason.parse(stored).is_undecided
    assert not SkipReason.parse("not enough memory for the check").is_undecided


def test_the_exception_carries_the_value_between_processes():
    skip = pickle.loads(pickle.dumps(Skip(Reason.NO_REFERENCE, "aten.foo")))
    assert skip.reason == SkipReason(Reason.NO_REFERENCE, "aten.foo")
    assert str(skip) == "no eager reference: aten.foo"
