"""Compares the compiled model's results with those of the user's own code, run eagerly.

The whole-graph check takes Dynamo's graph for the truth, so only this comparison can see a fault in
tracing. A difference is put down to tracing if Dynamo's graphs, run with no backend, show it too.
"""

from __future__ import annotations

import cmath
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import is_equal, plain
from ...base.guard import swallowed
from ...base.interrupts import ignoring
from ...base.skips import Reason, SkipReason
from ...graph_check.failure import UNKNOWN_STAGE
from ...graph_check.values.store import RANDOM
from ...report.conclusion import graph_gaps
from ...report.records import FAIL, PASS, SKIP, NodeRecord
from ...report.results import Report
from ...trace.graph_recorder import Run
from ...trace.graph_trace import INPUT
from ...verdict import Mismatch
from ...verdict.decide import Criteria
from ...verdict.graph_comparison import DifferenceKind, compare
from ...verdict.metrics import flipped_zeros, relative_error, wrong_form
from .nodes import measured
from .subject import RunResult, UserModel

TRACING = "dynamo"
_STATEFUL = SkipReason(
    None, "your code gives another result each time it runs eagerly: it keeps state outside"
)
_RANDOM = SkipReason(None, RANDOM)
_INDIRECT = "agrees with Dynamo's graphs, which give the results of your eager code"
_EXPLAINED = "differs from your eager code, which the failure above explains"
# Eager ops in the same order differ only by the order of atomic adds, a few eps of their dtype.
_RERUN_EPS = 16
# A Python float may have come from a float32 tensor.
_FLOAT_TOLERANCE = _RERUN_EPS * torch.finfo(torch.float32).eps


@dataclass
class OutputFindings:
    """The results that differ from the user's code or could not be judged, by label."""

    wrong: dict[str, str] = field(default_factory=dict)  # how each label differs
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    skipped: dict[str, SkipReason] = field(default_factory=dict)
    stage: str | None = None  # to blame, unless a failure of the report is
    indirect: frozenset[str] = frozenset()  # see `_by_way_of_graphs`


class EagerComparison:
    """Decides whether a compiled run differs from the eager run, and what is to blame.

    Equal results cost no further run. Otherwise the model is run again as far as needed: with its
    ops recorded, to tell rounding from a bug; with Dynamo alone, to blame tracing; and eagerly once
    more, to excuse code that gives another result each time.
    """

    def __init__(
        self, subject: UserModel, eager: RunResult, actual: RunResult, criteria: Criteria
    ) -> None:
        self._subject, self._eager, self._actual, self._criteria = subject, eager, actual, criteria
        self._labels = [label for label in eager.outcome.values if label in actual.outcome.values]

    def findings(self, report: Report) -> OutputFindings:
        found = self._judged(self._actual)
        unsure = found.skipped or _other_facts(self._eager, self._actual)
        if not (found.wrong or unsure):
            return found
        traced = None
        with ignoring(Exception):  # a nested compile region has no backward without a backend
            traced = self._subject.traced()
        if traced is None:
            return self._explained(found, report)
        differing = _differing(self._eager, traced)
        if differing:
            unsteady = _differing(self._eager, self._subject.eager())
            found.skipped |= dict.fromkeys(unsteady, _STATEFUL)
            found.wrong = {k: v for k, v in found.wrong.items() if k not in unsteady}
            if wrong := self._wrongly_traced(traced, differing, found):
                mismatches = {k: v for k, v in found.mismatches.items() if k in wrong}
                return OutputFindings(found.wrong | wrong, mismatches, found.skipped, TRACING)
        return self._by_way_of_graphs(self._after_right_tracing(found, report), differing, report)

    def _by_way_of_graphs(
        self, found: OutputFindings, differing: Mapping[str, str], report: Report
    ) -> OutputFindings:
        """Passes what depends on draws or effects, which no direct comparison can judge.

        Dynamo's graphs have given the very results of the user's code, and the whole-graph check
        has compared the compiled call with those graphs in full.
        """
        if report.failures or any(graph_gaps(report)):
            return found
        indirect = frozenset(
            label
            for label, reason in found.skipped.items()
            if label not in differing and (reason == _RANDOM or reason.kind is Reason.GRAPH_EFFECTS)
        )
        skipped = {k: v for k, v in found.skipped.items() if k not in indirect}
        return dataclasses.replace(found, skipped=skipped, indirect=indirect)

    def rows(self, found: OutputFindings) -> Iterator[NodeRecord]:
        """One for each result and gradient, and each input that ends otherwise than in eager."""
        expected, actual = self._eager.outcome.values, self._actual.outcome.values
        for label in dict.fromkeys([*self._labels, *found.wrong]):
            status, reason = PASS, "agrees with your eager code"
            if label in found.wrong:
                status, reason = FAIL, found.wrong[label]
            elif label in found.skipped:
                status, reason = SKIP, found.skipped[label].text
            elif label in found.indirect:
                reason = _INDIRECT
            row = NodeRecord(name=label, status=status, reason=reason)
            if label not in self._labels or label in found.indirect:
                yield row
            elif status == FAIL or not (label.startswith(INPUT) and self._is_same(label)):
                yield row if reason == RANDOM else measured(row, actual[label], expected[label])

    def _is_same(self, label: str) -> bool:
        return is_same(self._actual.outcome.values[label], self._eager.outcome.values[label])

    @cached_property
    def reference(self) -> Run | SkipReason:
        """An eager run with its ops recorded, or the reason why there is none."""
        try:
            run = self._subject.recorded(self._criteria.max_bytes)
        except Exception as error:
            return swallowed("recording the eager run", error)
        return SkipReason(Reason.NO_REFERENCE, run.error) if run.error else run

    def _judged(self, seen: RunResult) -> OutputFindings:
        expected, values = self._eager.outcome, seen.outcome.values
        unequal = [
            k for k in self._labels if k in values and not is_same(values[k], expected.values[k])
        ]
        if not (unequal or self._criteria.comparator or seen.outcome.aliases != expected.aliases):
            return OutputFindings()
        if isinstance(reference := self.reference, SkipReason):
            return OutputFindings(skipped=dict.fromkeys(unequal, reference))
        try:
            found = compare(reference, {}, seen.outcome, self._criteria, self._labels)
        except Exception as error:
            reason = swallowed("comparing with the eager run", error)
            return OutputFindings(skipped=dict.fromkeys(unequal, reason))
        # Kernels choose between zeros as they like; a graph that changes one has its own failure.
        differences = [
            d
            for d in (*found.differences, *found.not_finite)
            if d.kind is not DifferenceKind.ZERO_SIGN or seen is not self._actual
        ]
        skipped = dict.fromkeys(unequal, SkipReason(Reason.UNDECIDED, found.undecided or ""))
        return OutputFindings(
            {d.label: d.detail or d.kind.value for d in reversed(differences)},
            {d.label: d.mismatch for d in reversed(differences)},
            (skipped if found.undecided else {}) | dict.fromkeys(reference.random, _RANDOM),
        )

    def _wrongly_traced(
        self, traced: RunResult, differing: Mapping[str, str], found: OutputFindings
    ) -> dict[str, str]:
        """What Dynamo alone gets wrong. It rewrites some ops, so rounding is excused."""
        judged, facts = self._judged(traced), _other_facts(self._eager, traced)
        return {
            label: judged.wrong.get(label, how)
            for label, how in differing.items()
            if found.skipped.get(label) != _STATEFUL
            if label in judged.wrong
            or label in judged.skipped
            or label in facts
            or label not in self._labels
            or label not in traced.outcome.values
        }

    def _after_right_tracing(self, found: OutputFindings, report: Report) -> OutputFindings:
        # The whole-graph check knows how the compiler's decompositions round, and passed them.
        is_finite = DifferenceKind.NOT_FINITE.value not in found.wrong.values()
        is_passed = not (report.failures or any(graph.skipped for graph in report.graphs))
        if is_finite and is_passed and self._criteria.automatic:
            return OutputFindings(skipped=found.skipped)
        return self._explained(found, report)

    def _explained(self, found: OutputFindings, report: Report) -> OutputFindings:
        if report.failures or not found.wrong:
            return dataclasses.replace(found, wrong=dict.fromkeys(found.wrong, _EXPLAINED))
        return dataclasses.replace(found, stage=UNKNOWN_STAGE)

    def mismatch(self, found: OutputFindings, label: str) -> Mismatch | None:
        if label in found.mismatches or label not in self._labels:
            return found.mismatches.get(label)
        got, wanted = self._actual.outcome.values[label], self._eager.outcome.values[label]
        return None if _has_form(got, wanted) else wrong_form(0, got, wanted)


def _differing(eager: RunResult, other: RunResult) -> dict[str, str]:
    """How two runs of the same eager ops, from the same random state, differ."""
    found = _other_facts(eager, other)
    for label, expected in eager.outcome.values.items():
        value = other.outcome.values.get(label, expected)
        if not _has_form(value, expected):
            found[label] = DifferenceKind.FORM.value
        elif not _is_near(value, expected) or flipped_zeros(value, expected) is not None:
            found[label] = DifferenceKind.VALUES.value
    for label, _ in eager.outcome.aliases ^ other.outcome.aliases:
        found.setdefault(label, DifferenceKind.ALIASING.value)
    return found


def _other_facts(eager: RunResult, other: RunResult) -> dict[str, str]:
    return {
        label: f"is {other.facts[label]!r:.100}, and {expected!r:.100} in eager"
        for label, expected in eager.facts.items()
        if label in other.facts and not _agree(other.facts[label], expected)
    }


def _agree(a: Any, b: Any) -> bool:
    if type(a) is type(b) and isinstance(a, (float, complex)):
        return cmath.isclose(a, b, rel_tol=_FLOAT_TOLERANCE) or (cmath.isnan(a) and cmath.isnan(b))
    return bool(a == b) and isinstance(a, float) == isinstance(b, float)


def _has_form(actual: Tensor, expected: Tensor) -> bool:
    return all(getattr(actual, a) == getattr(expected, a) for a in ("shape", "dtype", "device"))


def is_same(actual: Tensor, expected: Tensor) -> bool:
    return _has_form(actual, expected) and is_equal(actual, expected)


def _is_near(actual: Tensor, expected: Tensor) -> bool:
    if is_equal(actual, expected) or expected.is_cpu or not plain(expected).is_floating_point():
        return is_equal(actual, expected)
    return relative_error(actual, expected) <= _RERUN_EPS * torch.finfo(expected.dtype).eps
