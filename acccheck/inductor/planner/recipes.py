"""Works out how to recover each symbolic size from the sizes and strides of tensors.

Such a formula, say `s1 = x.size(0) // 4`, is called a recipe. It cross-checks the number that the
wrapper passes, and lets a dump run at other shapes.
"""

from __future__ import annotations

from collections.abc import Iterable

import sympy
from torch.utils._sympy.printers import PythonPrinter


def as_python(expression: object) -> str:
    """A sympy expression as Python, which may use `math` and `torch`."""
    return str(PythonPrinter().doprint(sympy.sympify(expression)))


def solve_sizes(
    measures: Iterable[tuple[str, sympy.Expr]], given: Iterable[str] = ()
) -> tuple[tuple[str, str], ...]:
    """Solves what it can of equations such as `x.size(0) = 4*s1`, and never guesses.

    Earlier measures are preferred. A recipe may use the symbols before it, and those in `given`
    when nothing else helps.
    """
    equations = [(text, e) for text, e in measures if getattr(e, "free_symbols", None)]
    # A bare symbol needs no arithmetic, and cannot divide by a size of zero.
    equations.sort(key=lambda equation: not equation[1].is_Symbol)
    recipes: dict[str, str] = {}
    known: set[str] = set()
    spare = sorted(given)
    while equations:
        for measure, expression in equations:
            unknown = [symbol for symbol in expression.free_symbols if symbol.name not in known]
            if len(unknown) == 1 and (recipe := _invert(expression, unknown[0], measure)):
                recipes[unknown[0].name] = recipe
                known.add(unknown[0].name)
        remaining = [q for q in equations if any(s.name not in known for s in q[1].free_symbols)]
        if len(remaining) == len(equations):
            if not (spare := [name for name in spare if name not in known]):
                break
            known.add(spare.pop(0))
        equations = remaining
    return tuple(recipes.items())


def _invert(expression: sympy.Expr, symbol: sympy.Symbol, measure: str) -> str | None:
    """Inverts `a*symbol + b` and `a*symbol**2 + b`. Floor division and the like lose the answer."""
    offset, term = sympy.expand(expression).as_independent(symbol, as_Add=True)
    factor, power = sympy.factor_terms(term).as_independent(symbol, as_Add=False)
    if power not in (symbol, symbol**2) or not (factor.is_integer and offset.is_integer):
        return None
    text = measure
    if offset != 0:
        sign, offset = ("+", -offset) if offset.is_negative else ("-", offset)
        text = f"{text} {sign} {_grouped(offset)}"
    if factor != 1:
        text = f"{text if offset == 0 else f'({text})'} // {_grouped(factor)}"
    return text if power == symbol else f"math.isqrt({text})"


def _grouped(expression: sympy.Expr) -> str:
    return as_python(expression) if expression.is_Atom else f"({as_python(expression)})"
