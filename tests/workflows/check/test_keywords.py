import functools

import pytest

from acccheck.base.errors import InputError
from acccheck.workflows.check.subject import split


def plain(x, scale=1):
    pass


def clashing(x, mode="train", comparator=None):
    pass


def open_ended(x, **kwargs):
    pass


def test_keywords_go_to_whoever_can_take_them():
    options, rest = split(plain, {"scale": 2, "dynamic": True, "compile": {"fullgraph": True}})
    assert (options.compile, rest) == ({"dynamic": True, "fullgraph": True}, {"scale": 2})
    options, rest = split(clashing, {"mode": "eval", "compile": {"mode": "default"}})
    assert (options.compile, rest) == ({"mode": "default"}, {"mode": "eval"})


def test_a_partial_settles_a_clash():
    options, rest = split(functools.partial(clashing, comparator=min), {"comparator": max})
    assert (options.comparator, rest) == (max, {})


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (clashing, {"comparator": max}, "both acccheck.check and the model"),
        (open_ended, {"dynamic": True}, "torch.compile or for the model"),
        (plain, {"dynamic": True, "compile": {"dynamic": False}}, "given twice"),
        (plain, {"compile": True}, "takes a dict"),
        (plain, {"earlier": [1]}, "a tuple of arguments"),
    ],
)
def test_a_keyword_that_is_unclear_is_an_error(function, keywords, message):
    with pytest.raises(InputError, match=message):
        split(function, keywords)
