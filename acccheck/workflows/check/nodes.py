"""Makes the table of `check`: each node's value in generated code, compared with eager's.

Fills in the numeric columns of a row of the table.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ...base.guard import guard
from ...base.isolation import isolated
from ...graph_check.checker import GraphChecker
from ...graph_check.values import pairing
from ...graph_check.values.pairing import RELATED, is_guess, pair
from ...graph_check.values.recording import Observer, Recording
from ...graph_check.values.store import RANDOM, RESULT, SUMMED, Allowance, Node, Store, ValueEntry
from ...graphs.stage import Stage
from ...report.records import FAIL, PASS, SKIP, NodeRecord
from ...session.state import Session
from ...trace.graph_trace import NameRef, Trace, TraceStep
from ...trace.ops import is_custom
from ...verdict.graph_comparison import wider
from ...verdict.metrics import greatest_error, psnr_db, relative_error


def measured(
    row: NodeRecord, actual: Tensor, eager: Tensor, wider: Tensor | None = None
) -> NodeRecord:
    """The row with its shape, dtype and errors. Tensors of different shapes give no errors."""
    row = dataclasses.replace(
        row, shape=list(actual.shape), dtype=str(actual.dtype).removeprefix("torch.")
    )
    if actual.shape != eager.shape or actual.is_complex() != eager.is_complex():
        return row
    eager = eager.to(actual.device)
    return dataclasses.replace(
        row,
        psnr_db=psnr_db(actual, eager),
        max_error=greatest_error(actual, eager),
        wide_psnr_db=None if wider is None else psnr_db(actual, wider.to(actual.device)),
        wide_error=None if wider is None else relative_error(actual, wider.to(actual.device)),
    )


REJECTED = "the comparator rejects it"
_NO_TENSOR = "no tensor of its own goes into the outputs"
_REWRITTEN = "the compiler rewrote or removed it"
_RANK = {SKIP: 0, PASS: 1, FAIL: 2}


class NodeTable(Observer):
    """Records the values of every call of every graph, and makes a row for each node.

    The values wait on disk in `folder`, since a model's intermediates may not fit in memory. A
    node's status comes from the checks that ran; its figures only describe how accurate it is.
    """

    runs_custom_ops = True

    def __init__(self, session: Session, folder: Path) -> None:
        super().__init__(session)
        self._store = Store(folder, Allowance(session.settings.max_disk))
        self._recordings: list[Recording] = []
        # By the identity of a recording and the way of its pass, in the order in which they ran.
        self._passes: dict[tuple[int, bool], tuple[Recording, dict[int, ValueEntry]]] = {}

    def begin(self, checker: GraphChecker) -> Recording:
        build = functools.partial(self.build, checker)
        self._recordings.append(Recording(checker, build, self._store, ()))
        return self._recordings[-1]

    def ended(self, recording: Recording) -> None:
        backward = (id(recording), False) in self._passes
        truths: dict[int, ValueEntry] = {}
        self._passes[id(recording), backward] = recording, truths
        if backward in recording.eager:
            devices = recording.eager[backward][0].devices
            with guard("replaying in a wider type"):
                truths.update(isolated(lambda: self._wide_results(recording, backward), devices))

    def rows(self) -> Iterator[NodeRecord]:
        calls: Counter[str] = Counter()
        names = {}
        for recording in self._recordings:
            calls[name := recording.checker.name] += 1
            names[id(recording)] = name if calls[name] == 1 else f"{name}, call {calls[name]}"
        for (key, backward), (recording, truths) in self._passes.items():
            for row in _PassRows(self._session, recording, truths, backward).rows():
                yield dataclasses.replace(row, graph=names[key], backward=backward)

    def _wide_results(self, recording: Recording, backward: bool) -> dict[int, ValueEntry]:
        """Eager's results in the next wider type, by their positions among the pass's results."""
        call, run = recording.eager[backward]
        if any(is_custom(step.op) for step in run.trace.steps):
            return {}  # it may not check the types that it is given
        described = pairing.describe(run.trace, backward=backward)
        names = [name for name, v in described.items() if v.role == RESULT and not v.random]
        trace = _showing(run.trace, names)
        found = wider(dataclasses.replace(run, trace=trace), call.values, names, call.max_bytes)
        return {
            at: self._store.put(described[name], found[name])
            for at, name in enumerate(names)
            if name in found
        }


class _PassRows:
    """The rows of one forward or backward pass of one call of a graph."""

    def __init__(
        self,
        session: Session,
        recording: Recording,
        truths: Mapping[int, ValueEntry],
        backward: bool,
    ) -> None:
        self._session, self._store, self._backward = session, recording.store, backward
        self._catalogue = catalogue = recording.catalogue(0)
        self._eager, self._code = (
            [value for value in catalogue.stage(stage.value).values if value.backward == backward]
            for stage in (Stage.EAGER, Stage.CODE)
        )
        self._pairs = pair(self._eager, self._code)
        results = [at for at, value in enumerate(self._eager) if value.role == RESULT]
        steady = [at for at in results if not self._eager[at].random]
        self._truths = {at: truths.get(number) for number, at in enumerate(steady)}
        self._results: defaultdict[str, list[int]] = defaultdict(list)
        for at in results:
            self._results[self._eager[at].node].append(at)

    def rows(self) -> Iterator[NodeRecord]:
        nodes: Sequence[Node] = self._catalogue.nodes
        if self._backward:
            nodes = [node for node in reversed(nodes) if node.name in self._results]
        downstream: set[str] = set()
        for node in nodes:
            row = self._row(node)
            if row.status == PASS and node.name in downstream:
                row.reason += ", on inputs that a failed node has changed"
            if row.status == FAIL or node.name in downstream:
                results = self._results[node.name] + self._results[node.name + SUMMED]
                downstream.update(user for at in results for user in self._eager[at].users)
            yield row

    def _row(self, node: Node) -> NodeRecord:
        """The row of a node. If it has several results, the worst one is shown."""
        row = NodeRecord(name=node.name, op=node.op, source=node.source or None, status=SKIP)
        row.module = node.module
        rows = [self._result(row, at) for at in self._results.get(node.name, ())]
        why = next((s.missing for s in self._catalogue.stages if s.missing), "")
        row.reason = why or ("an item of a tuple" if node.op == "getitem" else _NO_TENSOR)
        row = max(rows, key=_badness, default=row)
        if reason := self._blamed(node):
            row.status, row.reason = FAIL, reason
        return row

    def _blamed(self, node: Node) -> str | None:
        for value in self._code:
            if value.node == node.name and value.passed is False and not value.view:
                return f"{value.kernel} disagrees with its slice of the graph"
        for failure in self._session.report.failures:
            place = failure.graph, failure.details.get("dynamo_node")
            if place == (self._catalogue.graph, node.name) and (
                failure.details.get("backward") == self._backward
            ):
                return f"wrong from {failure.name} on" + f": {failure.culprit}" * bool(
                    failure.culprit
                )
        return None

    def _result(self, row: NodeRecord, at: int) -> NodeRecord:
        expected = self._eager[at]
        if at not in self._pairs:
            lacking = self._catalogue.stage(Stage.CODE.value).missing
            return dataclasses.replace(row, reason=lacking or _REWRITTEN)
        actual = self._code[self._pairs[at]]
        if not actual.file or not (expected.file or expected.random):
            return dataclasses.replace(row, reason=actual.missing or expected.missing)
        row = dataclasses.replace(row, status=PASS, reason=f"{actual.kernel} passed")
        if not actual.passed:
            row.status, row.reason = SKIP, f"a view of a wrong output of {actual.kernel}"
        if expected.random:
            return dataclasses.replace(row, reason=f"{row.reason}; {RANDOM}")
        got, wanted = self._store.get(actual), self._store.get(expected)
        got = got.view(wanted.shape) if got.numel() == wanted.numel() else got
        if is_guess(expected, actual, {}) and not (
            got.shape == wanted.shape and relative_error(got, wanted) <= RELATED
        ):
            return dataclasses.replace(row, status=SKIP, reason=_REWRITTEN)
        row = measured(row, got, wanted, self._truth(at))
        comparator = self._session.settings.comparator
        if comparator and row.psnr_db is not None and not comparator(got, wanted):
            row.status, row.reason = FAIL, REJECTED
        return row

    def _truth(self, at: int) -> Tensor | None:
        truth = self._truths.get(at)
        usable = truth and truth.file and truth.shape == self._eager[at].shape
        return self._store.get(truth) if truth and usable else None


def _badness(row: NodeRecord) -> tuple[int, float, float]:
    figures = (math.inf if psnr is None else psnr for psnr in (row.psnr_db, row.wide_psnr_db))
    return _RANK[row.status], -next(figures), -next(figures)


def _showing(trace: Trace, names: Sequence[str]) -> Trace:
    """A trace whose outputs are these values, as they were before anything wrote to them."""
    changed = {trace.memory[name] for step in trace.steps for name in step.writes}
    outputs = {name: f"{name} kept" if trace.memory[name] in changed else name for name in names}
    steps, memory = [], dict(trace.memory)
    for step in trace.steps:
        steps.append(step)
        for name in step.results:
            if name and outputs.get(name, name) != name:
                steps.append(
                    TraceStep(torch.ops.aten.clone.default, (NameRef(name),), {}, (outputs[name],))
                )
                memory[outputs[name]] = -len(memory)
    return dataclasses.replace(trace, steps=tuple(steps), outputs=outputs, memory=memory)
