"""Compares what a call of a graph returned or changed with an eager run of the graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import is_finite, plain
from ...base.interrupts import reraise_interrupt
from ...base.skips import SkipReason
from ...trace.graph_outputs import GRADIENT, INPUT, GraphOutputs
from ...trace.graph_recorder import Run
from ...trace.graph_trace import Trace, TraceStep
from .. import Judge, Mismatch, Verdict
from ..decide import Criteria
from ..metrics import (
    WrongElements,
    describe_difference,
    finite_abs,
    flipped_zeros,
    wrong_form,
    wrong_values,
)
from .screen import is_equal, is_large, screened
from .sparse import compacted

_NEAR_OVERFLOW = 2.0**120


class DifferenceKind(Enum):
    """The ways in which a value can differ, the gravest first.

    Reports and dumps store the names. Each value completes a sentence that begins with a label.
    """

    FORM = "has another shape or dtype than in eager"
    VALUES = "differs from eager by more than rounding"
    NOT_FINITE = "has a NaN or an infinity where eager is finite"
    CALL = "is passed otherwise than in eager"  # to a custom op
    ALIASING = "shares memory differently than in eager"
    HISTORY = "requires grad in eager, but not when compiled"
    ZERO_SIGN = "has zeros of another sign than in eager"


@dataclass(frozen=True)
class Difference:
    """One wrong value. Its `label` says which output, mutated input or gradient it is."""

    label: str
    kind: DifferenceKind
    # Its `output` counts the reference's labels. With ALIASING and HISTORY, no element is wrong.
    mismatch: Mismatch
    detail: str = ""

    def describe(self) -> str:
        return f"{self.label} {self.detail or self.kind.value}"


@dataclass(frozen=True)
class Finding:
    """A wrong value of an anchored comparison, with the few ops of eager that lead to it."""

    eager: Run  # its one output has the label of the difference
    arguments: dict[str, Any]  # the anchors that it starts from
    actual: Tensor
    key: Any  # of the wrong value in the log; None for an output
    value: str  # its name in eager's dataflow


@dataclass(frozen=True)
class Comparison:
    """The differences that rounding does not explain, or why the verdict could not tell."""

    differences: tuple[Difference, ...] = ()
    ill_conditioned: str | None = None
    undecided: str | None = None
    # The rest is of an anchored comparison.
    findings: tuple[Finding, ...] = ()
    step: TraceStep | None = None  # the call whose scalar argument differs
    rejection: tuple[str, TraceStep] | None = None  # what eager raised, and where
    gap: SkipReason | None = None  # why some nodes were not compared
    lacking: frozenset[int] = frozenset()  # their numbers
    total: int = 0  # of all the nodes that were to be compared

    @property
    def only_zero_signs(self) -> bool:
        return not self.rejection and all(
            difference.kind is DifferenceKind.ZERO_SIGN for difference in self.differences
        )

    @property
    def is_wrong(self) -> bool:
        return bool(self.differences or self.rejection)

    @property
    def headline(self) -> str:
        """What is wrong, for the first line of a failure."""
        if not self.differences:
            return "eager rejects the call"
        first = self.differences[0]
        return first.describe() if first.kind is DifferenceKind.CALL else first.mismatch.describe()

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(difference.label for difference in self.differences))


def merged(parts: Sequence[Comparison], **fields: Any) -> Comparison:
    """All the differences and findings of the parts, and the first of whatever else they say."""
    for name in ("ill_conditioned", "undecided", "step", "rejection", "gap", "lacking", "total"):
        if first := next(filter(None, (getattr(part, name) for part in parts)), None):
            fields.setdefault(name, first)
    differences = tuple(difference for part in parts for difference in part.differences)
    return Comparison(differences, findings=tuple(f for p in parts for f in p.findings), **fields)


def not_finite(expected: GraphOutputs, actual: GraphOutputs, labels: Iterable[str]) -> Comparison:
    """Finds the values that have a NaN or an infinity where eager has a number.

    That ruins a job even where a legal rounding is the cause. The exception is a result near the
    end of float32's range, where the order of a sum decides which elements overflow.
    """
    found = []
    for label in labels:
        got, wanted = plain(actual.values[label]), plain(expected.values[label])
        if got.shape != wanted.shape or not got.is_floating_point() or is_finite(got):
            continue
        mask = ~got.isfinite() & wanted.isfinite()
        if mask.any() and not finite_abs(wanted).max() > _NEAR_OVERFLOW:
            mismatch = wrong_values(0, got, wanted, WrongElements(mask))
            found.append(Difference(label, DifferenceKind.NOT_FINITE, mismatch))
    return Comparison(_in_order(found, list(expected.values)))


def compare_forms(reference: Run, actual: GraphOutputs, labels: Collection[str]) -> Comparison:
    """Compares shape, dtype, device and aliasing, which takes no data of the reference."""
    expected = reference.outcome.values
    shared = [label for label in expected if label in actual.values and label in labels]
    found = [
        Difference(k, DifferenceKind.FORM, wrong_form(0, actual.values[k], expected[k]))
        for k in shared
        if _form_differs(reference, actual, k)
    ] + _aliasing(reference.outcome, actual, shared)
    for label in sorted(reference.outcome.with_history & actual.detached & {*shared}):
        found.append(_not_of_values(label, DifferenceKind.HISTORY, actual, reference.outcome))
    return Comparison(_in_order(found, list(expected)))


def compare(
    reference: Run,
    arguments: Mapping[str, Any],
    actual: GraphOutputs,
    criteria: Criteria,
    labels: Collection[str] | None = None,
    *,
    screen: bool | None = None,
) -> Comparison:
    """Finds where `actual` differs from the reference run by more than rounding.

    It compares the given `labels`, or all that both sides have: shape, dtype and device first, then
    aliasing and values, and the signs of zeros if all else agrees. Of a value that depends on
    random numbers, neither the sizes nor the elements are compared. `screen` says whether the cheap
    tests of a large graph may pass a value; by default the size of the reference decides.
    """
    expected = reference.outcome.values
    shared = [k for k in expected if k in actual.values and (labels is None or k in labels)]
    found = list(compare_forms(reference, actual, shared).differences)
    forms = {d.label for d in found if d.kind is DifferenceKind.FORM}
    judged = [label for label in shared if label not in forms and label not in reference.random]
    reference, actual, rows = compacted(reference, actual, judged if criteria.automatic else ())
    expected, values = reference.outcome.values, {label: actual.values[label] for label in judged}

    suspects = {
        label: value
        for label, value in values.items()
        if (criteria.comparator and not label.startswith(INPUT))
        or not is_equal(value, expected[label])
    }
    if criteria.automatic and (is_large(reference) if screen is None else screen):
        suspects = screened(reference, arguments, suspects, criteria.max_bytes)
    verdict = _judge_values(reference, arguments, suspects, criteria)
    found += [
        Difference(list(suspects)[m.output], DifferenceKind.VALUES, m) for m in verdict.mismatches
    ]
    if criteria.automatic and not found:
        found += _zero_signs(reference, arguments, values, criteria)
    found = [
        dataclasses.replace(d, mismatch=rows[d.label].restored(d.mismatch))
        if d.label in rows
        else d
        for d in found
    ]
    return Comparison(_in_order(found, list(expected)), verdict.ill_conditioned, verdict.undecided)


def _in_order(found: list[Difference], labels: list[str]) -> tuple[Difference, ...]:
    ranked = sorted(found, key=lambda difference: list(DifferenceKind).index(difference.kind))
    return tuple(
        dataclasses.replace(
            d, mismatch=dataclasses.replace(d.mismatch, output=labels.index(d.label))
        )
        for d in ranked
    )


def _form_differs(reference: Run, actual: GraphOutputs, label: str) -> bool:
    got, wanted = actual.values[label], reference.outcome.values[label]
    if got.dtype != wanted.dtype or got.device != wanted.device:
        return True
    # A random value's size may be random too.
    is_guess = label in reference.random and reference.trace.guessed_from is not None
    return got.dim() != wanted.dim() if is_guess else got.shape != wanted.shape


def _aliasing(
    expected: GraphOutputs, actual: GraphOutputs, labels: Collection[str]
) -> list[Difference]:
    found = []
    for label, other in sorted(expected.aliases ^ actual.aliases):
        if label in labels and other in expected.values and other in actual.values:
            detail = f"shares memory with {other}, which it does not in eager"
            if (label, other) in expected.aliases:
                detail = f"does not share memory with {other}, which it does in eager"
            found.append(_not_of_values(label, DifferenceKind.ALIASING, actual, expected, detail))
    return found


def _not_of_values(
    label: str, kind: DifferenceKind, actual: GraphOutputs, expected: GraphOutputs, detail: str = ""
) -> Difference:
    form = wrong_form(0, actual.values[label], expected.values[label])
    mismatch = dataclasses.replace(form, mismatched=0, greatest_abs_diff=0.0, greatest_rel_diff=0.0)
    return Difference(label, kind, mismatch, detail)


def _judge_values(
    reference: Run, arguments: Mapping[str, Any], suspects: dict[str, Tensor], criteria: Criteria
) -> Verdict:
    if not suspects:
        return Verdict(True)
    trace = reference.trace.only(suspects)
    try:
        return _judge(trace, arguments, list(suspects.values()), criteria, lambda value: value)
    except MemoryError as error:
        reraise_interrupt(error)
        expected = reference.outcome.values
        _, text = max(describe_difference(v, expected[k], k) for k, v in suspects.items())
        return Verdict(False, undecided=f"{text}, and {error}")


def _zero_signs(
    reference: Run, arguments: Mapping[str, Any], values: dict[str, Tensor], criteria: Criteria
) -> list[Difference]:
    """Finds the zeros whose sign differs from eager's.

    Rounding can decide a sign, as in round(±1e-9), so the signs are judged like any other value.
    Gradients are left out: every masked derivative is a zero of either sign.
    """
    expected = reference.outcome.values
    masks = {
        label: mask
        for label, value in values.items()
        if not label.startswith(GRADIENT) and value.is_floating_point() and value.element_size() > 1
        if (mask := flipped_zeros(value, expected[label])) is not None
    }
    if not masks:
        return []
    trace = reference.trace.only(masks)
    signs = [_sign(expected[label]) for label in masks]
    signs = [torch.where(m, -s, s) for s, m in zip(signs, masks.values(), strict=True)]
    found = []
    for mismatch in _judge(trace, arguments, signs, criteria, _sign).mismatches:
        label = list(masks)[mismatch.output]
        mismatch = wrong_values(0, values[label], expected[label], WrongElements(masks[label]))
        found.append(Difference(label, DifferenceKind.ZERO_SIGN, mismatch))
    return found


def _sign(value: Tensor) -> Tensor:
    return torch.ones_like(plain(value)).copysign(plain(value))


def _judge(
    trace: Trace,
    arguments: Mapping[str, Any],
    actual: Sequence[Tensor],
    criteria: Criteria,
    then: Callable[[Tensor], Tensor],
) -> Verdict:
    function, inputs = trace.as_function(arguments)

    def reference(*inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(then, function(*inputs)))

    judge = Judge(reference, criteria.tolerances, criteria.comparator, max_bytes=criteria.max_bytes)
    return judge(inputs, actual)
