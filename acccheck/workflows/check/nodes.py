"""Makes the table of `check`: each node's value in generated code, compared with eager's."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from ...graph_check.comparing import CompiledGraph
from ...graph_check.values import RANDOM, RESULT, SUMMED, WIDE, Node, Store
from ...graph_check.values.pairing import RELATED, is_guess, pair
from ...graph_check.values.recording import Recording, RecordingObserver
from ...graphs.stage import Stage
from ...report.records import FAIL, PASS, SKIP, NodeRecord
from ...session.state import PassContext, Session
from ...verdict.metrics import greatest_error, psnr_db, relative_error

_NO_TENSOR = "no tensor of its own goes into the outputs"
_REWRITTEN = "the compiler rewrote or removed it"


def measured(
    row: NodeRecord, actual: Tensor, eager: Tensor, wider: Tensor | None = None
) -> NodeRecord:
    """The row with its shape, dtype and errors. Tensors of different shapes give no errors."""
    row = replace(row, shape=list(actual.shape), dtype=str(actual.dtype).removeprefix("torch."))
    if actual.shape == eager.shape and actual.is_complex() == eager.is_complex():
        eager = eager.to(actual.device)
        row.psnr_db, row.max_error = psnr_db(actual, eager), greatest_error(actual, eager)
        if wider is not None and wider.shape == actual.shape:
            row.wide_psnr_db, row.wide_error = psnr_db(actual, wider), relative_error(actual, wider)
    return row


class NodeTable(RecordingObserver):
    """Records the values of every call of every graph, and makes a row for each node.

    The values wait on disk in `folder`, since a model's intermediates may not fit in memory. A
    node's status comes from the checks that ran; its figures only describe how accurate it is.
    """

    def __init__(self, session: Session, folder: Path) -> None:
        super().__init__(session)
        self.passes: list[tuple[_CheckedCall, bool]] = []  # in the order in which they ran
        self.rejected: list[NodeRecord] = []  # the rows that the user's comparator has failed
        self._store = Store(folder, self.reserve)
        self._calls: Counter[str] = Counter()

    def listener(self, graph: CompiledGraph) -> Recording:
        self._calls[graph.name] += 1
        return _CheckedCall(self, graph, self._store, self._calls[graph.name])

    def rows(self) -> Iterator[NodeRecord]:
        for call, backward in self.passes:
            yield from _PassRows(call, backward, self.rejected).rows()


class _CheckedCall(Recording):
    runs_custom_ops = True
    _observer: NodeTable

    def end(self, context: PassContext, has_raised: bool) -> None:
        if context.recording is self and not has_raised:
            self._observer.passes.append((self, context.is_backward))


class _PassRows:
    """The rows of one forward or backward pass of one call of a graph."""

    def __init__(self, call: _CheckedCall, backward: bool, rejected: list[NodeRecord]) -> None:
        self._call, self._backward, self._rejected = call, backward, rejected
        self._title = call.graph.name + f", call {call.number}" * (call.number > 1)
        self._catalogue = catalogue = call.catalogue()
        self._eager, self._code, wide = (
            [value for value in catalogue.stage(stage).values if value.backward == backward]
            for stage in (Stage.EAGER.value, Stage.CODE.value, WIDE)
        )
        self._actual = {a: self._code[b] for a, b in pair(self._eager, self._code).items()}
        self._wide = {a: wide[b] for a, b in pair(self._eager, wide).items() if wide[b].file}
        self._results: defaultdict[str, list[int]] = defaultdict(list)
        for at, value in enumerate(self._eager):
            if value.role == RESULT:
                self._results[value.node].append(at)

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
        row.module, row.graph, row.backward = node.module, self._title, self._backward
        rows = [self._result(row, at) for at in self._results.get(node.name, ())]
        why = next((s.missing for s in self._catalogue.stages if s.missing and s.stage != WIDE), "")
        row.reason = why or ("an item of a tuple" if node.op == "getitem" else _NO_TENSOR)
        row, blame = max(rows, key=_badness, default=row), self._blamed(node)
        return replace(row, status=FAIL, reason=blame) if blame else row

    def _blamed(self, node: Node) -> str | None:
        for value in self._code:
            if value.node == node.name and value.passed is False and not value.view:
                return f"{value.kernel} disagrees with its slice of the graph"
        for failure in self._call.session.report.failures:
            place = failure.graph, failure.details.get("dynamo_node"), failure.backward
            if place == (self._catalogue.graph, node.name, self._backward):
                return ": ".join(filter(None, (f"wrong from {failure.name} on", failure.culprit)))
        return None

    def _result(self, row: NodeRecord, at: int) -> NodeRecord:
        expected, store = self._eager[at], self._call.store
        if (actual := self._actual.get(at)) is None:
            lacking = self._catalogue.stage(Stage.CODE.value).missing
            return replace(row, reason=lacking or _REWRITTEN)
        if not actual.file or not (expected.file or expected.random):
            return replace(row, reason=actual.missing or expected.missing)
        row = replace(row, status=PASS, reason=f"{actual.kernel} passed")
        if not actual.passed:
            row.status, row.reason = SKIP, f"a view of a wrong output of {actual.kernel}"
        if expected.random:
            return replace(row, reason=f"{row.reason}; {RANDOM}")
        got, wanted = store.get(actual), store.get(expected)
        got = got.view(wanted.shape) if got.numel() == wanted.numel() else got
        is_unsure = is_guess(expected, actual, expected.node)
        if is_unsure and not (got.shape == wanted.shape and relative_error(got, wanted) <= RELATED):
            return replace(row, status=SKIP, reason=_REWRITTEN)
        row = measured(row, got, wanted, store.get(self._wide[at]) if at in self._wide else None)
        comparator = self._call.session.settings.comparator
        if comparator and row.psnr_db is not None and not comparator(got, wanted):
            row.status, row.reason = FAIL, "the comparator rejects it"
            self._rejected.append(row)
        return row


def _badness(row: NodeRecord) -> tuple[int, float, float]:
    figures = (math.inf if psnr is None else psnr for psnr in (row.psnr_db, row.wide_psnr_db))
    return (SKIP, PASS, FAIL).index(row.status), -next(figures), -next(figures)
