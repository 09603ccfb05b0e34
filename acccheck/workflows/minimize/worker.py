"""The child process of `acccheck minimize`, which compiles and judges each candidate."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.log import one_line
from ...base.worker import serve
from ...inductor.frontend import uncompiled
from ...kernel_check.patterns import describe_mismatch
from ...tolerance import Tolerances
from ...verdict import Judge, Verdict, metrics
from ...verdict.metrics import chunks, finite_abs, flipped_zeros, greatest_error, widest
from .evaluation import defined, unrolled
from .script import Aspect, WrongOutput

# A script's tolerance is as loose as its bug allows, so that no rounding trips it once the bug is
# fixed; but no looser than these, some 100,000 eps of float32 and 6 of bfloat16.
_LOOSEST, _LOOSEST_NARROW = 1e-2, 5e-2
# Nothing larger is widened to float64 in one piece.
_MAX_WHOLE = 2**22


def answer(request: dict[str, Any]) -> list[Any] | str:
    """What was found, or else an error. Any error is the candidate's, which is then of no use."""
    try:
        compiled = _CompiledCandidate(request)
        if request["ablate"]:
            return compiled.ablation()
        found = sorted(compiled.wrong_outputs().items())
        return [(index, dataclasses.asdict(wrong)) for index, wrong in found if wrong]
    except Exception as error:
        return one_line(error)


@functools.lru_cache(maxsize=1)
def _defined(imports: str, source: str, device: str) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function for the verdict to record, and the globals of the source.

    The last source is kept, compiled, for tries on other values.
    """
    with uncompiled():  # a script of the user's may compile its model as it is imported
        defined(imports, device)
    torch.compiler.reset()
    return unrolled(source, device)["fn"], defined(source, device)


class _CompiledCandidate:
    """The worker's view of a candidate: its functions, its inputs and what to observe."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request = request
        self._blocks = torch.load(request["blocks"], weights_only=True, mmap=True)
        self._unrolled, self._scope = _defined(*request["text"])
        self._actual = self._observe(self._scope["compiled"], *self._blocks)
        self._expected = self._observe(self._scope["fn"], *self._blocks)

    def wrong_outputs(self) -> dict[int, WrongOutput | None]:
        """How the observations differ from eager's, by their indices."""
        found, unequal = {}, []
        for index, (aspect, _) in enumerate(self._request["observations"]):
            actual, expected = self._actual[index], self._expected[index]
            if Aspect[aspect] is not Aspect.VALUES:
                found[index] = _exactly(Aspect[aspect], actual, expected)
            elif actual.dtype != expected.dtype or not torch.equal(actual, expected):
                unequal.append(index)
        return (found | self._judged(unequal)) if unequal else found

    def ablation(self) -> list[list[str]]:
        """For the one observation under each backend: how far it is from eager and from float64."""
        precise, seen = self._in_float64(), {"": self._expected}
        for backend in ("eager", "aot_eager"):
            compiled = torch.compile(self._scope["fn"], backend=backend)
            seen[backend] = self._observe(compiled, *self._blocks)
        return [
            [name, _distance(value, *self._expected), _distance(value, *precise) if precise else ""]
            for name, (value,) in (seen | {"inductor": self._actual}).items()
        ]

    def _judged(self, chosen: list[int]) -> dict[int, WrongOutput | None]:
        """Gives these observations to the checker's own verdict."""
        request, is_opaque = self._request, self._request["is_opaque"]

        def reference(*blocks: Tensor) -> list[Tensor]:
            seen = self._expected if is_opaque else self._observe(self._unrolled, *blocks)
            return [seen[index] for index in chosen]

        limits = request["tolerance"]
        # The verdict cannot follow rounding through a Triton launch. Only a gross error counts.
        if is_opaque and not limits:
            scale = max(map(_mean_size, reference()))
            limits = f"rtol={_LOOSEST_NARROW},atol={_LOOSEST_NARROW * scale}"
        fixed = Tolerances.parse(limits) if limits else None
        judge = Judge(reference, fixed, max_bytes=request["max_bytes"])
        verdict = judge(self._blocks, [self._actual[index] for index in chosen])
        if verdict.undecided:
            raise RuntimeError(verdict.undecided)
        small = all(tensor.numel() <= _MAX_WHOLE for tensor in (*self._blocks, *self._expected))
        precise = self._in_float64() if verdict.mismatches and small and not fixed else ()
        found = {}
        for at, mismatch in enumerate(verdict.mismatches):
            index = chosen[mismatch.output]
            actual, expected = self._actual[index], self._expected[index]
            if not (precise and _equal_within(verdict.masks[at], actual, precise[index])):
                found[index] = _assessed(verdict, at, actual, expected, is_opaque)
        return found

    def _observe(self, function: Callable[..., Any], *blocks: Tensor) -> list[Tensor]:
        with torch.enable_grad():
            variables = self._scope["run"](function, *blocks)
        seen = (eval(text, {}, variables) for _, text in self._request["observations"])
        return [torch.as_tensor(0 if value is None else value).detach() for value in seen]

    def _in_float64(self) -> Sequence[Tensor]:
        with contextlib.suppress(RuntimeError, TypeError):
            wide = (data.double() if data.is_floating_point() else data for data in self._blocks)
            return self._observe(self._unrolled, *wide)
        return ()


def _distance(value: Tensor, other: Tensor) -> str:
    if value.shape != other.shape:
        return f"has the shape {list(value.shape)}"
    gap = greatest_error(value, other)
    signs = value.is_floating_point() and value.dtype == other.dtype
    if not gap and signs and flipped_zeros(value, other) is not None:
        return "0, but zeros have other signs"
    return f"{gap:.3g}"


def _exactly(aspect: Aspect, actual: Tensor, expected: Tensor) -> WrongOutput | None:
    if not aspect.is_of_values:
        words = f"the script's test is {bool(actual)} when compiled, and {bool(expected)} in eager"
        return WrongOutput(words) if actual != expected else None
    if actual.shape != expected.shape or not expected.is_floating_point():
        return None
    if aspect is Aspect.FINITE:
        is_new = bool((expected.isfinite() & ~actual.isfinite()).any())
        return WrongOutput("a NaN or an infinity where eager is finite") if is_new else None
    flipped = any(flipped_zeros(*pair) is not None for pair in chunks(actual, expected))
    return WrongOutput("zeros have another sign than in eager") if flipped else None


def _equal_within(mask: Tensor | None, actual: Tensor, precise: Tensor) -> bool:
    """Whether the compiled function is merely more precise than eager, which is no bug.

    A backward kernel is wrong to miss the maximum that its forward saved. Cut off from that
    forward, it is one comparison of numbers that round differently, which no fix would change.
    """
    if mask is None or not (mask.shape == actual.shape == precise.shape):
        return False
    got, wanted = widest(actual)[mask], widest(precise.to(actual.dtype))[mask]
    return bool(torch.isclose(got, wanted, 0, 0, equal_nan=True).all())


def _assessed(
    verdict: Verdict, at: int, actual: Tensor, expected: Tensor, is_opaque: bool
) -> WrongOutput | None:
    """Finds a tolerance at which the script shows one of the verdict's mismatches.

    A difference counts only if `torch.testing.assert_close` can see it too, since that is all that
    `repro.py` has. If it cannot, the result is None.
    """
    mismatch, mask = verdict.mismatches[at], verdict.masks[at]
    rtol, atol, clean, message = 0.0, 0.0, True, ""
    if mismatch.samples:  # or else the shape or the dtype is wrong
        if metrics.is_inexact(expected):
            rtol, atol = _tolerance(actual, expected)
        # Without a mask, as for a very large output, only the count tells of excused elements.
        masks = [] if mask is None else [mask.any(-1) if mask.dim() > actual.dim() else mask]
        beyond, has_excused = 0, False
        for got, wanted, *wrong in chunks(actual, expected, *masks):
            far = ~torch.isclose(widest(got), widest(wanted), rtol, atol, equal_nan=True)
            beyond += int(far.count_nonzero())
            has_excused |= bool(wrong and (far & ~wrong[0] & widest(got).isfinite()).any())
        if rtol and not beyond:
            return None
        limit = atol + rtol * abs(mismatch.samples[0].expected)
        rounds_too = has_excused if masks else beyond > mismatch.mismatched
        # Through a Triton launch, nothing is known of which elements only round.
        clean = is_opaque or not (rounds_too or (rtol and limit < mismatch.atol < math.inf))
    # On a large output `assert_close` takes many times its memory, and is left to the script.
    if actual.numel() <= _MAX_WHOLE:
        limits: dict[str, Any] = {"rtol": rtol, "atol": atol, "equal_nan": True} if rtol else {}
        try:
            torch.testing.assert_close(actual, expected, **limits)
            return None
        except AssertionError as error:
            message = str(error)
    summary = describe_mismatch(verdict, at, actual)
    position = mismatch.samples[0].position if mismatch.samples else ()
    return WrongOutput(summary, rtol, atol, tuple(actual.shape), position, message, clean)


def _tolerance(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The loosest `rtol` and `atol` that the worst element still exceeds twofold, up to a cap."""
    loosest = _LOOSEST if expected.element_size() >= 4 else _LOOSEST_NARROW
    scale = _mean_size(expected) or min(1.0, greatest_error(actual, expected))
    pairs = chunks(actual, expected)
    errors = (metrics.abs_difference(got, due) / (finite_abs(due) + scale) for got, due in pairs)
    rtol = _rounded_down(min(loosest, max(float(part.max()) for part in errors) / 2))
    return rtol, _rounded_down(rtol * scale)


def _mean_size(tensor: Tensor) -> float:
    """The mean magnitude of the finite elements."""
    total = sum(float(finite_abs(part).sum()) for (part,) in chunks(tensor))
    return total and total / sum(int(widest(part).isfinite().sum()) for (part,) in chunks(tensor))


def _rounded_down(number: float) -> float:
    digits, _, exponent = f"{number:.6e}".partition("e")
    return float(f"{digits[0]}e{exponent}") if exponent else 0.0


if __name__ == "__main__":
    serve(answer)
