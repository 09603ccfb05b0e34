"""The staged verdict. Each stage can pass an output; only the last can fail one.

1. The output equals eager's, to a few float32 units of each element.
2. It is within the running error estimate of a float32 replay (`estimate`), or, for a whole
   model, within the pooled spread of a few jittered replays (`pooled`).
3. It is within the envelope of jittered float64 replays (`envelope`).
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..tolerance import Tolerances
from . import pooled, units
from .blame import differs_visibly, magnifying_op
from .chunks import Chunks
from .compare import Band, Fit, all_inside, has_nan, plain, same
from .direct import Direct
from .envelope import Trial, bytes_needed
from .indices import INDEXING
from .literals import drop_impossible_roundings
from .measure import wrong_form, wrong_values
from .program import SIGNATURES, signature
from .record import Reference, record
from .replay import FAILURES, Replay
from .result import Mismatch, Verdict
from .scale import scaled_outputs
from .site import Site
from .tape import Tape
from .undefined import has_undefined, undefined_elements

Comparator = Callable[[Tensor, Tensor], bool]
_Finding = tuple[Mismatch, Tensor | None]

# Enough for the float64 replays of a kernel with some 30 million elements in and out.
DEFAULT_MAX_BYTES = 4 << 30
# Stage 2 takes about a quarter of the memory of stage 3: half the width, and fewer copies.
_ESTIMATE_SAVING = 4
_PASSED = Verdict(True)


class _Undecided(Exception):
    """Why the last stage cannot run."""


class Judge:
    """Judges the launches of one site against ``reference(*inputs) -> tuple of tensors``.

    It learns which replay matches the kernel and starts with that next time. What it learns only
    saves work: a launch that the short way does not pass goes through every stage. It keeps no
    tensor, and draws no number from torch's generators.

    ``literals`` is for a kernel that is known to compute in float32 throughout: the floats in its
    source. It is then not allowed eager's 16-bit roundings of intermediate values.
    """

    def __init__(
        self,
        reference: Reference,
        tolerances: Tolerances | None = None,
        comparator: Comparator | None = None,
        max_bytes: int = DEFAULT_MAX_BYTES,
        literals: Collection[float] | None = None,
    ) -> None:
        self.reference, self.tolerances, self.comparator = reference, tolerances, comparator
        self.max_bytes, self.literals = max_bytes, literals
        self._direct: Direct | None = None  # while eager matches and may be called unwatched
        self._site = Site()
        self._pass = _PASSED
        self._chunks: dict[Hashable, Chunks] = {}
        self._is_divisible = comparator is None  # until chunks refuse a launch that is right

    def __call__(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Verdict:
        if fit := self._passes_quickly(inputs, actual):
            return self._pass if fit is Fit.INSIDE else replace(self._pass, maybe_nan=True)
        chunks = self._chunks.get(signature(inputs, False)) if self._chunks else None
        if chunks is None:
            eager, tape = self._record(inputs, actual)
            if (chunks := self._new_chunks(tape, inputs)) is None:
                return self._judge(tape, inputs, actual, eager)
            del eager
        with _plain_dispatch(), contextlib.suppress(*FAILURES):
            if passed := chunks.passes(inputs, actual):
                return passed
        eager, tape = self._record(inputs, actual)
        if (verdict := self._judge(tape, inputs, actual, eager)).passed:
            self._chunks, self._is_divisible = {}, False
        return verdict

    def expected(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        """Eager's outputs, to use in place of a wrong kernel's."""
        eager, tape = record(self.reference, inputs)
        with _plain_dispatch():
            return _repaired(tape, inputs, eager)

    def _record(
        self, inputs: Sequence[Any], actual: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Tape]:
        eager, tape = record(self.reference, inputs)
        if len(eager) != len(actual):
            raise ValueError(f"the reference gives {len(eager)} outputs for {len(actual)}")
        if self.literals is not None:
            drop_impossible_roundings(tape, self.literals)
        return eager, tape

    def _new_chunks(self, tape: Tape, inputs: Sequence[Any]) -> Chunks | None:
        def judge_of(reference: Reference) -> Judge:
            judge = Judge(reference, self.tolerances, None, self.max_bytes, self.literals)
            judge._is_divisible = False
            return judge

        if not self._is_divisible or not (chunks := Chunks.of(tape, len(inputs), judge_of)):
            return None
        self._chunks[signature(inputs, False)] = chunks
        if len(self._chunks) > SIGNATURES:
            del self._chunks[next(iter(self._chunks))]
        return chunks

    def _passes_quickly(self, inputs: Sequence[Any], actual: Sequence[Tensor]) -> Fit:
        way = self._direct or self._site
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            if self._direct:
                return self._direct.passes_eagerly(inputs, actual)
            with _plain_dispatch():
                return way.passes(inputs, actual)
        return way.passes(inputs, actual)

    def _judge(
        self, tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor], eager: Sequence[Tensor]
    ) -> Verdict:
        with _plain_dispatch():
            return self._stages(tape, inputs, [output.detach() for output in actual], eager)

    def _stages(
        self, tape: Tape, inputs: Sequence[Any], actual: list[Tensor], eager: Sequence[Tensor]
    ) -> Verdict:
        eager = _repaired(tape, inputs, eager)
        findings: list[_Finding] = [
            (wrong_form(at, got, wanted), None)
            for at, (got, wanted) in enumerate(zip(actual, eager, strict=True))
            if got.shape != wanted.shape or got.dtype != wanted.dtype
        ]
        formed = sorted(set(range(len(actual))) - {mismatch.output for mismatch, _ in findings})
        unlike = _unlike_eager(tape, actual, eager, formed)
        if unlike and has_undefined(tape):
            actual = _without_undefined(tape, inputs, actual, eager, formed)
            unlike = _unlike_eager(tape, actual, eager, unlike)
        by_user = [at for at in formed if self.comparator or self._fixed(actual[at])]
        findings += filter(None, (self._ask_user(at, actual[at], eager[at]) for at in by_user))
        unlike = [at for at in unlike if at not in by_user]

        doubted = unlike
        if doubted and pooled.is_deep(tape):
            doubted = pooled.still_doubted(tape, inputs, actual, eager, doubted)
        elif doubted and not findings and bytes_needed(tape) <= _ESTIMATE_SAVING * self.max_bytes:
            left = self._site.outside(tape, inputs, actual)
            doubted = [at for at in doubted if at in left or _has_new_nan(actual[at], eager[at])]
        try:
            findings += self._try_in_full(tape, inputs, actual, eager, doubted) if doubted else []
        except _Undecided as reason:
            if not findings:
                return Verdict(False, undecided=f"it differs from eager, and {reason}")
        if findings:
            mismatches, masks = zip(*sorted(findings, key=lambda f: f[0].output), strict=True)
            return Verdict(False, mismatches, expected=tuple(eager), masks=masks)

        if not doubted:
            self._learn(tape, inputs, actual, eager_matched=not unlike)
        visible = [at for at in unlike if differs_visibly(actual[at], eager[at])]
        blamed = magnifying_op(tape, inputs, visible) if visible else None
        self._pass = Verdict(True, ill_conditioned=blamed)
        return replace(self._pass, maybe_nan=True)

    def _try_in_full(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        actual: Sequence[Tensor],
        eager: Sequence[Tensor],
        doubted: list[int],
    ) -> list[_Finding]:
        if (needed := bytes_needed(tape)) > self.max_bytes:
            raise _Undecided(
                f"float64 replays, to tell rounding from a bug, need {needed / 2**20:,.0f} MiB, "
                f"over the limit of {self.max_bytes / 2**20:,.0f} MiB"
            )
        trial = Trial(tape, inputs, actual, eager, doubted)
        masks = trial.wrong_elements()
        if trial.unsampled:
            raise _Undecided(f"every replay with rounding noise raised {trial.unsampled}")
        for roundings in self._site.likely_roundings(tape):
            cleared = [at for at in doubted if at not in masks]
            masks |= scaled_outputs(tape, inputs, actual, roundings, cleared)
        findings: list[_Finding] = []
        for at, wrong in masks.items():
            allowance, truth = trial.envelopes[at].allowance(), trial.envelopes[at].truth
            findings.append(
                wrong_values(at, actual[at], eager[at], wrong, allowance, truth, eager[at])
            )
        return findings

    def _learn(
        self, tape: Tape, inputs: Sequence[Any], actual: Sequence[Tensor], eager_matched: bool
    ) -> None:
        """Prepare the short way for the next launch."""
        self._direct = None
        if self.comparator is not None:
            return
        if eager_matched and not self._site.needs_estimate and _may_run_unwatched(tape):
            near = [_stage_one_allowance(tape, slot) for slot in tape.outputs]
            band = functools.partial(_band, self.tolerances, near)
            self._direct = Direct(self.reference, tape, inputs, band)
        elif (
            self.tolerances is None
            and tape.reusable
            and (eager_matched or not pooled.is_deep(tape))
        ):
            self._site.prepare(tape, inputs, actual)

    def _fixed(self, output: Tensor) -> tuple[float, float] | None:
        return None if self.tolerances is None else self.tolerances.for_dtype(output.dtype)

    def _ask_user(self, at: int, actual: Tensor, eager: Tensor) -> _Finding | None:
        """The finding by the user's comparator or tolerances."""
        if self.comparator is not None:
            if self.comparator(actual, eager):
                return None
            wrong, fixed = ~same(plain(actual), plain(eager)), (0.0, 0.0)
        else:
            fixed = self._fixed(actual) or (0.0, 0.0)
            wrong = _beyond(actual, eager, *fixed)
            if not wrong.any():
                return None
        return wrong_values(at, actual, eager, wrong, fixed, None, eager)


def _band(tolerances: Tolerances | None, near: Sequence[float], at: int, eager: Tensor) -> Band:
    fixed = None if tolerances is None else tolerances.for_dtype(eager.dtype)
    if fixed is None:
        return Band(eager, near[at])
    # Rounding to 16 bits in the short comparison must not widen the user's tolerance.
    share = 1 - 4 * torch.finfo(plain(eager).dtype).eps
    return Band(eager, fixed[0] * share, plain(eager).new_full((), fixed[1] * share))


def _unlike_eager(
    tape: Tape, actual: Sequence[Tensor], eager: Sequence[Tensor], outputs: list[int]
) -> list[int]:
    bands = {at: Band(eager[at], _stage_one_allowance(tape, tape.outputs[at])) for at in outputs}
    return [at for at, band in bands.items() if not all_inside([actual[at]], [band])]


def _stage_one_allowance(tape: Tape, slot: int) -> float:
    """A few units for computed float32 and float64; for the rest, half a unit is equality."""
    dtype = tape.values[slot].dtype
    wide = dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
    return units.FUNCTION * units.unit(dtype) if wide and tape.history(slot).inexact else 0.0


def _has_new_nan(actual: Tensor, eager: Tensor) -> bool:
    """Some choice of 16-bit roundings may give it, but that is no excuse."""
    return has_nan([actual]) and bool((plain(actual).isnan() & ~plain(eager).isnan()).any())


def _beyond(actual: Tensor, eager: Tensor, rtol: float, atol: float) -> Tensor:
    actual, eager = plain(actual), plain(eager)
    if actual.element_size() < 4:
        actual, eager = actual.float(), eager.float()
    return ~torch.isclose(actual, eager, rtol, atol, equal_nan=True)


def _repaired(tape: Tape, inputs: Sequence[Any], eager: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Eager's outputs, except that eager too can miss a maximum that a kernel saved."""
    if any(step.rematch for step in tape.steps):
        return tuple(Replay(tape, inputs, None).run())
    return tuple(eager)


def _without_undefined(
    tape: Tape,
    inputs: Sequence[Any],
    actual: list[Tensor],
    eager: Sequence[Tensor],
    formed: list[int],
) -> list[Tensor]:
    """The kernel's outputs, with eager's values wherever none is defined."""
    return [
        actual[at] if mask is None or at not in formed else torch.where(mask, eager[at], actual[at])
        for at, mask in enumerate(undefined_elements(tape, inputs))
    ]


def _may_run_unwatched(tape: Tape) -> bool:
    return not tape.random and not any(
        step.rematch
        or (step.name in INDEXING and tape.values[step.results[0]].device.type != "cpu")
        for step in tape.steps
    )


@contextlib.contextmanager
def _plain_dispatch() -> Iterator[None]:
    """A tape has been through autograd and autocast already."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield
