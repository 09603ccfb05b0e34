"""The process in which candidates are compiled, as a wrong kernel may take its process down.

It reads one request a line, as JSON, and answers with one line.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..diagnosis.patterns import describe
from ..stages.control import CONTROL
from ..tolerance import Tolerances
from ..verdict import Judge, Mismatch
from ..verdict.record import Reference
from .evaluation import namespace, needs_inductor
from .script import Aspect

# A script's tolerance is as loose as its bug allows, so that no rounding trips it once the bug is
# fixed; but no looser than these, some 100,000 units of float32 and 6 of bfloat16.
_LOOSEST, _LOOSEST_NARROW = 1e-2, 5e-2


@dataclass(frozen=True)
class Wrong:
    """An observation that differs by more than rounding, and a tolerance that tells so."""

    index: int
    summary: str
    rtol: float = 0.0  # zero for what must be exact
    atol: float = 0.0
    shape: tuple[int, ...] = ()
    position: tuple[int, ...] = ()  # of the worst element
    message: str = ""  # of assert_close
    # False if some elements that only round, as at a threshold, are beyond the tolerance too.
    clean: bool = True


class Bench:
    def __init__(self) -> None:
        self._source, self._scope = "", dict[str, Any]()

    def try_out(self, request: dict[str, Any]) -> list[Wrong]:
        blocks = torch.load(request["blocks"], weights_only=True)
        scope = self._defined(request["source"], request["device"])
        aspects = [Aspect(aspect) for aspect, _ in request["observations"]]

        def observe(function: Any, *given: Tensor) -> list[Tensor]:
            with torch.enable_grad():
                variables = scope["run"](function, *given)
            seen = (eval(text, {}, variables) for _, text in request["observations"])
            return [torch.as_tensor(0 if value is None else value).detach() for value in seen]

        actual, expected = observe(scope["compiled"], *blocks), observe(scope["fn"], *blocks)
        wrong = [
            _exactly(index, aspect, actual[index], expected[index])
            for index, aspect in enumerate(aspects)
            if aspect is not Aspect.VALUES
        ]
        chosen = [index for index, aspect in enumerate(aspects) if aspect is Aspect.VALUES]

        def reference(*given: Tensor) -> Sequence[Tensor]:
            seen = observe(scope["unrolled"], *given)
            return [seen[index] for index in chosen]

        fixed = Tolerances.parse(request["tolerance"]) if request["tolerance"] else None
        verdict = Judge(reference, fixed)(blocks, [actual[index] for index in chosen])
        precise = _in_float64(reference, blocks) if verdict.mismatches and not fixed else ()
        for mismatch, mask in zip(verdict.mismatches, verdict.masks, strict=True):
            index = chosen[mismatch.output]
            if not (precise and _equal_within(mask, actual[index], precise[mismatch.output])):
                wrong.append(_assessed(index, mismatch, mask, actual[index], expected[index]))
        return sorted(filter(None, wrong), key=lambda found: found.index)

    def _defined(self, source: str, device: str) -> dict[str, Any]:
        """Other values for the same function need no new compilation."""
        if source != self._source:
            torch.compiler.reset()
            if needs_inductor(source):
                import torch._inductor.inductor_prims as _  # noqa: F401
            self._source, self._scope = "", namespace(device)
            exec(compile(source, "<candidate>", "exec"), self._scope)
            self._source, self._scope["unrolled"] = source, _unrolled(source, device)
        return self._scope


def _unrolled(source: str, device: str) -> Any:
    """`fn` with its control flow in plain Python, where the verdict sees every op and write."""
    scope = namespace(device) | {"CONTROL": CONTROL}
    pattern = rf"torch\.ops\.higher_order\.({'|'.join(CONTROL)})\b"
    exec(compile(re.sub(pattern, r"CONTROL['\1']", source), "<reference>", "exec"), scope)
    return scope["fn"]


def _exactly(index: int, aspect: Aspect, actual: Tensor, expected: Tensor) -> Wrong | None:
    if aspect is Aspect.ALIASING:
        shares = "shares" if actual else "does not share"
        summary = f"an output {shares} memory with another tensor, unlike in eager"
        return Wrong(index, summary) if actual != expected else None
    if actual.shape != expected.shape or not expected.is_floating_point():
        return None
    flipped = (actual == 0) & (expected == 0) & (actual.signbit() != expected.signbit())
    return Wrong(index, "zeros have another sign than in eager") if flipped.any() else None


def _in_float64(reference: Reference, blocks: Sequence[Tensor]) -> Sequence[Tensor]:
    try:
        return reference(*(b.double() if b.is_floating_point() else b for b in blocks))
    except (RuntimeError, TypeError):
        return ()


def _equal_within(mask: Tensor | None, actual: Tensor, precise: Tensor) -> bool:
    """Whether the compiled function is merely more precise than eager, which is no bug.

    A backward kernel is wrong to miss the maximum that its forward saved. Cut off from that
    forward, it is one comparison of numbers that round differently, which no fix would change.
    """
    if mask is None or not (mask.shape == actual.shape == precise.shape):
        return False
    got, wanted = _wide(actual)[mask], _wide(precise.to(actual.dtype))[mask]
    return bool(torch.isclose(got, wanted, 0, 0, equal_nan=True).all())


def _assessed(
    index: int, mismatch: Mismatch, mask: Tensor | None, actual: Tensor, expected: Tensor
) -> Wrong | None:
    """None if `assert_close` cannot see it."""
    rtol, atol, clean = 0.0, 0.0, True
    if mask is not None:
        if expected.is_floating_point() or expected.is_complex():
            rtol, atol = _tolerance(actual, expected)
        mask = mask.any(-1) if mask.dim() > actual.dim() else mask
        close = torch.isclose(_wide(actual), _wide(expected), rtol, atol, equal_nan=True)
        excused = ~close & ~mask & _wide(actual).isfinite()
        limit = atol + rtol * abs(mismatch.samples[0].expected)
        clean = not (excused.any() or (rtol and limit < mismatch.atol < math.inf))
    summary = describe(mask, actual, expected)
    limits = {"rtol": rtol, "atol": atol, "equal_nan": True} if rtol else {}
    try:
        torch.testing.assert_close(actual, expected, **limits)  # type: ignore[arg-type]
    except AssertionError as error:
        position = mismatch.samples[0].position if mismatch.samples else ()
        return Wrong(index, summary, rtol, atol, tuple(actual.shape), position, str(error), clean)
    return None


def _tolerance(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    loosest = _LOOSEST if expected.element_size() >= 4 else _LOOSEST_NARROW
    actual, expected = _wide(actual), _wide(expected)
    sizes = expected[expected.isfinite()].abs()
    errors = (actual - expected).abs().nan_to_num(math.inf, math.inf)
    errors = errors.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0)
    scale = float(sizes.mean()) if sizes.any() else min(1.0, float(errors.max()))
    excess = float((errors / (expected.abs().nan_to_num(0, 0) + scale)).max())
    rtol = _rounded_down(min(loosest, excess / 2))
    return rtol, _rounded_down(rtol * scale)


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _rounded_down(number: float) -> float:
    digits, _, exponent = f"{number:.6e}".partition("e")
    return float(f"{digits[0]}e{exponent}") if exponent else 0.0


def answer(bench: Bench, request: str) -> str:
    try:
        return json.dumps(
            {"wrong": list(map(dataclasses.asdict, bench.try_out(json.loads(request))))}
        )
    except Exception as error:
        return json.dumps({"error": " ".join(f"{type(error).__name__}: {error}".split())[:200]})


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    bench = Bench()
    for line in sys.stdin:
        print(answer(bench, line), file=answers, flush=True)


if __name__ == "__main__":
    main()
