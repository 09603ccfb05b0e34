"""Compares the compiled model's results with those of the user's own code, run eagerly.

The whole-graph check takes Dynamo's graph for the truth, so only this comparison can see a fault in
tracing. A difference is put down to tracing if Dynamo's graphs, run with no backend, show it too.
"""

from __future__ import annotations

import cmath
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...base.comparing import is_equal, plain
from ...base.devices import main_device
from ...base.errors import ignoring
from ...base.guard import swallowed
from ...base.skips import Reason, SkipReason
from ...graph_check.failure import UNKNOWN_STAGE
from ...graph_check.values import RANDOM
from ...inductor import frontend
from ...report.conclusion import graph_gaps
from ...report.findings import Finding, Place
from ...report.records import FAIL, PASS, SKIP, FailureKind, NodeRecord
from ...session.state import Session
from ...trace.graph_recorder import Run
from ...trace.graph_trace import INPUT
from ...verdict.decide import Criteria
from ...verdict.graph_comparison import Difference, DifferenceKind, compare
from ...verdict.metrics import flipped_zeros, relative_error
from .nodes import measured
from .subject import RunResult, UserModel, has_form

TRACING = "dynamo"
_TRACING_NOTES = (
    "Dynamo's graphs differ from your code before any backend sees them",
    'To see it without acccheck: torch.compile(model, backend="eager")',
)
_UNKNOWN_NOTES = ("No check of a graph or a kernel shows the cause",)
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


class EagerComparison:
    """Decides whether a compiled run differs from the eager run, and what is to blame.

    Equal results cost no further run. Otherwise the model is run again as far as needed: with its
    ops recorded, to tell rounding from a bug; with Dynamo alone, to blame tracing; and eagerly once
    more, to excuse code that gives another result each time.
    """

    def __init__(
        self, session: Session, model: UserModel, eager: RunResult, actual: RunResult
    ) -> None:
        self._session, self._model, self._eager, self._actual = session, model, eager, actual
        self._labels = [label for label in eager.outcome.values if label in actual.outcome.values]
        settings = session.settings
        cap = settings.memory_cap(main_device(eager.outcome.values.values()))
        self.criteria = Criteria(settings.tolerance, settings.comparator, cap)
        self._differences, self._skipped = self._judged(actual)
        # How each wrong result differs, by label.
        self.wrong = {label: d.detail or d.kind.value for label, d in self._differences.items()}
        self._indirect: set[str] = set()  # the labels that pass by way of Dynamo's graphs

    def publish(self) -> None:
        """Adds a row for each result to the session's report, with any failure and gap."""
        session, name = self._session, self._model.name
        is_doubtful = self.wrong or self._skipped or _other_facts(self._eager, self._actual)
        stage = self._guilty_stage() if is_doubtful else None
        session.report.nodes += self._rows()
        for reason in dict.fromkeys(self._skipped.values()):
            if reason.is_undecided:
                session.skip(session.graph(name), reason)
            else:
                session.note(name, f"has results that were not compared with your code: {reason}")
                gap = SkipReason(None, f"some results were not compared with your code: {reason}")
                session.expect(name, gap)
        if stage:
            labels = [label for label in self.wrong if label in self._differences]
            differences = [f"{label} {how}" for label, how in self.wrong.items()]
            finding = Finding(
                kind=FailureKind.GRAPH,
                name=stage,
                graph=name,
                what="" if labels else differences[0],
                mismatches=[self._differences[label].mismatch for label in labels],
                labels=labels,
                differences=differences,
                place=Place(self._model.source),
                culprit="Dynamo tracing" if stage == TRACING else None,
                notes=_TRACING_NOTES if stage == TRACING else _UNKNOWN_NOTES,
            )
            session.publish(finding.as_failure())

    @cached_property
    def reference(self) -> Run | SkipReason:
        """An eager run with its ops recorded, or the reason why there is none."""
        try:
            run = self._model.recorded(self.criteria.max_bytes)
        except Exception as error:
            return swallowed("recording the eager run", error)
        return SkipReason(Reason.NO_REFERENCE, run.error) if run.error else run

    def _judged(self, run: RunResult) -> tuple[dict[str, Difference], dict[str, SkipReason]]:
        """The verdict on a run: its gravest difference for each label, and what has no verdict."""
        unequal = run.unlike(self._eager)
        has_other_aliases = run.outcome.aliases != self._eager.outcome.aliases
        if not (unequal or has_other_aliases or self.criteria.comparator):
            return {}, {}
        if isinstance(reference := self.reference, SkipReason):
            return {}, dict.fromkeys(unequal, reference)
        try:
            found = compare(reference, {}, run.outcome, self.criteria, self._labels)
        except Exception as error:
            return {}, dict.fromkeys(unequal, swallowed("comparing with the eager run", error))
        differences: dict[str, Difference] = {}
        for own in (*found.differences, *found.not_finite):
            # Kernels choose between zeros as they like; a graph that changes one fails by itself.
            if own.kind is not DifferenceKind.ZERO_SIGN or run is not self._actual:
                differences.setdefault(own.label, own)
        undecided = SkipReason(Reason.UNDECIDED, found.undecided or "")
        skipped = dict.fromkeys(unequal if found.undecided else (), undecided)
        return differences, skipped | dict.fromkeys(reference.random, _RANDOM)

    def _guilty_stage(self) -> str | None:
        """Looks into the differences. None if they are harmless, or come of a known failure."""
        report, traced = self._session.report, None
        # A nested compile region has no backward without a backend.
        with ignoring(Exception), frontend.graphs_only():
            traced = self._model.compiled()
        if traced:
            differing = _differing(self._eager, traced)
            if differing and self._is_wrongly_traced(traced, differing):
                return TRACING
            if not report.failures:
                self._pass_by_way_of_graphs(differing)
        if report.failures:
            self.wrong = dict.fromkeys(self.wrong, _EXPLAINED)
        return UNKNOWN_STAGE if self.wrong and not report.failures else None

    def _is_wrongly_traced(self, traced: RunResult, differing: dict[str, str]) -> bool:
        """Dynamo rewrites some ops, so rounding is excused. So is code that does not repeat."""
        unsteady = _differing(self._eager, self._model.eager())
        self._skipped |= dict.fromkeys(unsteady, _STATEFUL)
        differences, skipped = self._judged(traced)
        judged = set(self._labels).intersection(traced.outcome.values) - skipped.keys()
        rounded = judged - differences.keys() - _other_facts(self._eager, traced).keys()
        wrong = {k: how for k, how in differing.items() if k not in rounded and k not in unsteady}
        wrong |= {k: d.detail or d.kind.value for k, d in differences.items() if k in wrong}
        self.wrong = {k: how for k, how in self.wrong.items() if k not in unsteady} | wrong
        return bool(wrong)

    def _pass_by_way_of_graphs(self, differing: dict[str, str]) -> None:
        """For a call that is traced rightly, and that has agreed with Dynamo's graphs.

        The whole-graph check knows how the compiler's decompositions round. It also follows draws
        and effects, which no direct comparison can judge.
        """
        report, kinds = self._session.report, {own.kind for own in self._differences.values()}
        is_skipped = any(graph.skipped for graph in report.graphs)
        if self.criteria.automatic and not (is_skipped or DifferenceKind.NOT_FINITE in kinds):
            self.wrong = {}
        for label, why in () if any(graph_gaps(report)) else list(self._skipped.items()):
            if label not in differing and (why == _RANDOM or why.kind is Reason.GRAPH_EFFECTS):
                self._indirect.add(label)
                del self._skipped[label]

    def _rows(self) -> Iterator[NodeRecord]:
        """One for each result and gradient, and each input that ends differently than in eager."""
        expected, actual = self._eager.outcome.values, self._actual.outcome.values
        unequal = set(self._actual.unlike(self._eager))
        for label in dict.fromkeys([*self._labels, *self.wrong]):
            row = NodeRecord(name=label, status=PASS, reason="agrees with your eager code")
            if label in self.wrong:
                row.status, row.reason = FAIL, self.wrong[label]
            elif label in self._skipped:
                row.status, row.reason = SKIP, self._skipped[label].text
            elif label in self._indirect:
                row.reason = _INDIRECT
            is_random = row.status == SKIP and self._skipped[label] == _RANDOM
            if label not in self._labels or label in self._indirect or is_random:
                yield row
            elif row.status == FAIL or label in unequal or not label.startswith(INPUT):
                yield measured(row, actual[label], expected[label])


def _differing(eager: RunResult, other: RunResult) -> dict[str, str]:
    """How two runs of the same eager ops, from the same random state, differ."""
    found = _other_facts(eager, other)
    for label, expected in eager.outcome.values.items():
        if not _repeats(other.outcome.values.get(label, expected), expected):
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


def _repeats(actual: Tensor, expected: Tensor) -> bool:
    """Whether the same eager ops may have given both. Only a GPU adds in a varying order."""
    if not has_form(actual, expected) or flipped_zeros(actual, expected) is not None:
        return False
    if expected.is_cpu or not plain(expected).is_floating_point():
        return is_equal(actual, expected)
    return relative_error(actual, expected) <= _RERUN_EPS * torch.finfo(expected.dtype).eps
