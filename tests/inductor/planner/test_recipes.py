import math

import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._sympy.functions import FloorDiv, Mod

from acccheck.inductor.planner.recipes import solve_sizes

s0, s1, s2 = SYMBOLS = sympy.symbols("s0 s1 s2", integer=True, positive=True)

factors, offsets, symbols = st.integers(1, 9), st.integers(-2, 9), st.sampled_from(SYMBOLS)
sizes = st.one_of(
    symbols,
    st.builds(lambda a, s, b: a * s + b, factors, symbols, offsets),
    st.builds(lambda a, s, t: a * s * t, factors, symbols, symbols),
    st.builds(lambda s, t, b: s * t + s + b, symbols, symbols, offsets),
    st.builds(lambda s, t: s + t, symbols, symbols),
    st.builds(lambda s, a: FloorDiv(s, a + 1), symbols, factors),
    st.builds(lambda s, a: Mod(s, a + 1) + s, symbols, factors),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(sizes, max_size=4), st.tuples(*[st.integers(3, 5000)] * 3))
def test_a_recipe_gives_the_true_size_or_there_is_none(expressions, values):
    truth = dict(zip(SYMBOLS, values, strict=True))
    names = {f"size{i}": int(expression.subs(truth)) for i, expression in enumerate(expressions)}
    recipes = solve_sizes(zip(names, expressions, strict=True))
    for symbol, recipe in recipes:
        names[symbol] = eval(recipe, {"math": math}, names)
        assert names[symbol] == values[int(symbol[1])]
    assert {str(e) for e in expressions if e.is_Symbol} <= dict(recipes).keys()


def test_recipes_read_as_a_person_would_write_them():
    measures = [("a.size(0)", 4 * s1), ("b.size(0)", s1 * s2 - 1), ("c.size(1)", s0)]
    assert solve_sizes(measures) == (
        ("s0", "c.size(1)"),
        ("s1", "a.size(0) // 4"),
        ("s2", "(b.size(0) + 1) // s1"),
    )


def test_what_loses_information_is_never_guessed():
    assert solve_sizes([("a.size(0)", FloorDiv(s0, 2)), ("a.size(1)", s1 * s2)]) == ()


def test_a_number_of_the_wrapper_helps_out():
    assert solve_sizes([("a.size(0)", s1 * s2)], given=["s1"]) == (("s2", "a.size(0) // s1"),)
