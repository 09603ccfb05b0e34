"""The child process of `acccheck minimize`, which compiles and judges each candidate."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...base.worker import serve
from ...inductor.frontend import uncompiled
from ...kernel_check.patterns import describe_mismatch
from ...tolerance import Tolerances
from ...trace.tape import Reference
from ...verdict import Judge, Mismatch, Verdict
from ...verdict.metrics import (
    abs_difference,
    chunks,
    finite_abs,
    flipped_zeros,
    greatest_error,
    is_inexact,
    widest,
)
from .evaluation import defined, describe, unrolled
from .script import Aspect

# A script's tolerance is as loose as its bug allows, so that no rounding trips it once the bug is
# fixed; but no looser than these, some 100,000 eps of float32 and 6 of bfloat16.
_LOOSEST, _LOOSEST_NARROW = 1e-2, 5e-2
# Nothing larger is widened to float64 in one piece.
_MAX_WHOLE = 2**22
_Observe = Callable[..., list[Tensor]]
_BACKENDS = ("eager", "aot_eager")


@dataclass(frozen=True)
class WrongOutput:
    """An observation that differs by more than rounding, and a tolerance at which that shows."""

    index: int
    summary: str
    rtol: float = 0.0  # zero for what must be exact
    atol: float = 0.0
    shape: tuple[int, ...] = ()
    position: tuple[int, ...] = ()  # of the worst element
    message: str = ""  # of assert_close
    # False if some elements that only round, as at a threshold, are beyond the tolerance too.
    clean: bool = True


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """Any error is the candidate's: a function that does not compile or run is of no use."""
    try:
        blocks = torch.load(request["blocks"], weights_only=True, mmap=True)
        scope = _defined(request["imports"], request["source"], request["device"])
        observe = functools.partial(_observe, scope, request)
        if request.get("ablate"):
            return {"rows": list(_ablation(scope, observe, blocks))}
        return {"wrong": list(map(dataclasses.asdict, _judged(scope, observe, blocks, request)))}
    except Exception as error:
        return {"error": describe(error)}


@functools.lru_cache(maxsize=1)
def _defined(imports: str, source: str, device: str) -> dict[str, Any]:
    """Executes the source. The last one is kept, compiled, for tries on other values."""
    with uncompiled():  # a script of the user's may compile its model as it is imported
        defined(imports, device)
    torch.compiler.reset()
    reference, scope = unrolled(source, device)["fn"], defined(source, device)
    scope["unrolled"] = reference
    return scope


def _judged(
    scope: dict[str, Any], observe: _Observe, blocks: list[Tensor], request: dict[str, Any]
) -> list[WrongOutput]:
    """Runs a candidate compiled and eagerly, and finds the observations that differ.

    Values are judged by the checker's own verdict. A difference counts only if
    `torch.testing.assert_close` can see it too, since that is all that `repro.py` has.
    """
    aspects = [Aspect(aspect) for aspect, _ in request["observations"]]
    actual, expected = observe(scope["compiled"], *blocks), observe(scope["fn"], *blocks)
    wrong = [
        _exactly(index, aspect, actual[index], expected[index])
        for index, aspect in enumerate(aspects)
        if aspect is not Aspect.VALUES
    ]
    chosen = [
        index
        for index, aspect in enumerate(aspects)
        if aspect is Aspect.VALUES and not _is_equal(actual[index], expected[index])
    ]

    def reference(*given: Tensor) -> Sequence[Tensor]:
        seen = observe(scope["unrolled"], *given)
        return [seen[index] for index in chosen]

    fixed = Tolerances.parse(request["tolerance"]) if request["tolerance"] else None
    judge = Judge(reference, fixed, max_bytes=request["max_bytes"])
    if request["is_opaque"] and chosen:
        # The verdict cannot follow rounding through a Triton launch. Only a gross error counts.
        results = [expected[index] for index in chosen]
        fixed = fixed or _loosest(results)
        judge = Judge(lambda *_: results, fixed, max_bytes=request["max_bytes"])
    verdict = judge(blocks, [actual[index] for index in chosen]) if chosen else Verdict(True)
    if verdict.undecided:
        raise RuntimeError(verdict.undecided)
    small = all(tensor.numel() <= _MAX_WHOLE for tensor in (*blocks, *expected))
    suspect = verdict.mismatches and small and not fixed
    precise = _in_float64(reference, blocks) if suspect else ()
    for at, (mismatch, mask) in enumerate(zip(verdict.mismatches, verdict.masks, strict=True)):
        index = chosen[mismatch.output]
        if not (precise and _equal_within(mask, actual[index], precise[mismatch.output])):
            summary = describe_mismatch(verdict, at, actual[index])
            wrong.append(_assessed(index, summary, mismatch, mask, actual[index], expected[index]))
    found = sorted(filter(None, wrong), key=lambda own: own.index)
    # Without the verdict, nothing is known of which elements only round.
    return [dataclasses.replace(own, clean=own.clean or request["is_opaque"]) for own in found]


def _ablation(
    scope: dict[str, Any], observe: _Observe, blocks: list[Tensor]
) -> Iterator[list[str]]:
    """For the one observation under each backend: how far it is from eager and from float64."""
    (eager,) = observe(scope["fn"], *blocks)
    precise = _in_float64(functools.partial(observe, scope["unrolled"]), blocks)
    functions = {name: torch.compile(scope["fn"], backend=name) for name in _BACKENDS}
    for name, function in {"": scope["fn"], **functions, "inductor": scope["compiled"]}.items():
        (value,) = observe(function, *blocks)
        yield [name, _distance(value, eager), _distance(value, *precise) if precise else ""]


def _observe(
    scope: dict[str, Any], request: dict[str, Any], function: Any, *given: Tensor
) -> list[Tensor]:
    with torch.enable_grad():
        variables = scope["run"](function, *given)
    seen = (eval(text, {}, variables) for _, text in request["observations"])
    return [torch.as_tensor(0 if value is None else value).detach() for value in seen]


def _distance(value: Tensor, other: Tensor) -> str:
    if value.shape != other.shape:
        return f"has the shape {list(value.shape)}"
    signs = value.is_floating_point() and value.dtype == other.dtype
    if (
        not (gap := greatest_error(value, other))
        and signs
        and flipped_zeros(value, other) is not None
    ):
        return "0, but zeros have other signs"
    return f"{gap:.3g}"


def _loosest(results: Sequence[Tensor]) -> Tolerances:
    scale = max(map(_mean_size, results))
    return Tolerances.parse(f"rtol={_LOOSEST_NARROW},atol={_LOOSEST_NARROW * scale}")


def _is_equal(actual: Tensor, expected: Tensor) -> bool:
    return actual.dtype == expected.dtype and torch.equal(actual, expected)


def _exactly(index: int, aspect: Aspect, actual: Tensor, expected: Tensor) -> WrongOutput | None:
    if not aspect.is_of_values:
        summary = (
            f"the script's test is {bool(actual)} when compiled, and {bool(expected)} in eager"
        )
        return WrongOutput(index, summary) if actual != expected else None
    if actual.shape != expected.shape or not expected.is_floating_point():
        return None
    if aspect is Aspect.FINITE:
        is_new = bool((expected.isfinite() & ~actual.isfinite()).any())
        return WrongOutput(index, "a NaN or an infinity where eager is finite") if is_new else None
    flipped = any(flipped_zeros(*pair) is not None for pair in chunks(actual, expected))
    return WrongOutput(index, "zeros have another sign than in eager") if flipped else None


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
    got, wanted = widest(actual)[mask], widest(precise.to(actual.dtype))[mask]
    return bool(torch.isclose(got, wanted, 0, 0, equal_nan=True).all())


def _assessed(
    index: int,
    summary: str,
    mismatch: Mismatch,
    mask: Tensor | None,
    actual: Tensor,
    expected: Tensor,
) -> WrongOutput | None:
    """Finds the tolerance for the script's `assert_close`; None if that cannot see the fault."""
    rtol, atol, clean, message = 0.0, 0.0, True, ""
    if mismatch.samples:  # or else the shape or the dtype is wrong
        if is_inexact(expected):
            rtol, atol = _tolerance(actual, expected)
        # Without a mask, as for a very large output, only the count tells of excused elements.
        masks = [] if mask is None else [mask.any(-1) if mask.dim() > actual.dim() else mask]
        beyond = excused = 0
        for got, wanted, *wrong in chunks(actual, expected, *masks):
            far = ~torch.isclose(widest(got), widest(wanted), rtol, atol, equal_nan=True)
            beyond += int(far.count_nonzero())
            excused += (
                int((far & ~wrong[0] & widest(got).isfinite()).count_nonzero()) if wrong else 0
            )
        if rtol and not beyond:
            return None
        limit = atol + rtol * abs(mismatch.samples[0].expected)
        rounds_too = excused if masks else beyond > mismatch.mismatched
        clean = not (rounds_too or (rtol and limit < mismatch.atol < math.inf))
    # On a large output `assert_close` takes many times its memory, and is left to the script.
    if actual.numel() <= _MAX_WHOLE and not (message := _complaint(actual, expected, rtol, atol)):
        return None
    position = mismatch.samples[0].position if mismatch.samples else ()
    return WrongOutput(index, summary, rtol, atol, tuple(actual.shape), position, message, clean)


def _complaint(actual: Tensor, expected: Tensor, rtol: float, atol: float) -> str:
    limits = {"rtol": rtol, "atol": atol, "equal_nan": True} if rtol else {}
    try:
        torch.testing.assert_close(actual, expected, **limits)  # type: ignore[arg-type]
    except AssertionError as error:
        return str(error)
    return ""


def _tolerance(actual: Tensor, expected: Tensor) -> tuple[float, float]:
    """The loosest `rtol` and `atol` that the worst element still exceeds twofold, up to a cap."""
    loosest = _LOOSEST if expected.element_size() >= 4 else _LOOSEST_NARROW

    def errors() -> Iterator[tuple[Tensor, Tensor]]:
        for got, wanted in chunks(actual, expected):
            yield abs_difference(got, wanted), finite_abs(wanted)

    scale = _mean_size(expected) or min(1.0, max(float(gaps.max()) for gaps, _ in errors()))
    excess = max(float((gaps / (sizes + scale)).max()) for gaps, sizes in errors())
    rtol = _rounded_down(min(loosest, excess / 2))
    return rtol, _rounded_down(rtol * scale)


def _mean_size(tensor: Tensor) -> float:
    """The mean magnitude of the finite elements."""
    total = count = 0.0
    for (piece,) in chunks(tensor):
        sizes = widest(piece).abs()
        total += float(sizes.nan_to_num(0, 0).sum())
        count += int(sizes.isfinite().count_nonzero())
    return total and total / count


def _rounded_down(number: float) -> float:
    digits, _, exponent = f"{number:.6e}".partition("e")
    return float(f"{digits[0]}e{exponent}") if exponent else 0.0


if __name__ == "__main__":
    serve(answer)
