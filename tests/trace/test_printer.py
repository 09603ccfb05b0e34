import math

import pytest
import torch

from acccheck.trace import printer


def nothing_special(value):
    return None


@pytest.mark.parametrize(
    "value",
    [
        [1, [True, None], "it's"],
        {"size": [2], "dtype": torch.bfloat16},
        [-0.0, math.inf, math.nan],
        complex(-0.0, math.inf),
        [torch.device("cuda:1"), torch.channels_last, torch.strided],
    ],
)
def test_a_literal_evaluates_to_its_value(value):
    scope = {"torch": torch, "inf": math.inf, "nan": math.nan}
    assert repr(eval(printer.literal(value, nothing_special), scope)) == repr(value)


def test_special_values_are_found_at_any_depth():
    x = object()
    text = printer.call("f", [(x, 1)], {"k": {"a": x}}, lambda v: "x" if v is x else None)
    assert text == "f([x, 1], k={'a': x})"


def test_an_object_that_source_cannot_name_is_refused():
    with pytest.raises(printer.Unprintable, match="of type Generator"):
        printer.literal([torch.Generator()], nothing_special)
