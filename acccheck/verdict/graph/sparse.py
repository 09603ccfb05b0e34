"""Sparse values, such as an embedding's gradient, in a form that the verdict can judge.

One sparse tensor can be stored in many ways: in several layouts, in any order, and with several
entries for one position, which stand for their sum. Its dense form may be far too large to make.
So both sides are summed into one row for each position at which either has an entry. For the
reference that sum is a step of the trace, so that the verdict allows for its rounding.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ...trace.graph_outputs import GraphOutputs
from ...trace.graph_recorder import Run
from ...trace.graph_trace import NameRef, TraceStep
from .. import Mismatch


@dataclass(frozen=True)
class SparseRows:
    """Which position of a sparse tensor each row of its compact form stands for."""

    like: Tensor  # eager's value, in COO layout
    positions: Tensor  # in the flattened sparse dimensions, sorted

    def restored(self, mismatch: Mismatch) -> Mismatch:
        """A mismatch of the compact form, with the shape and positions that the user knows."""
        shape, dtype = tuple(self.like.shape), str(self.like.dtype)
        samples = tuple(
            sample._replace(position=(*self._index(sample.position[0]), *sample.position[1:]))
            for sample in mismatch.samples
        )
        return dataclasses.replace(
            mismatch,
            actual_shape=shape,
            expected_shape=shape,
            actual_dtype=dtype,
            expected_dtype=dtype,
            samples=samples,
        )

    def _index(self, row: int) -> list[int]:
        sizes = self.like.shape[: self.like.sparse_dim()]
        return [int(index) for index in torch.unravel_index(self.positions[row], sizes)]


def compacted(
    reference: Run, actual: GraphOutputs, labels: Collection[str]
) -> tuple[Run, GraphOutputs, dict[str, SparseRows]]:
    """Both sides, with the compact form of each of these values that is sparse in eager."""
    rows = {}
    for label in labels:
        wanted, got = reference.outcome.values[label], actual.values[label]
        if wanted.layout in (torch.strided, torch._mkldnn):  # type: ignore[attr-defined]
            continue
        wanted, got = _coo(wanted), _coo(got)
        if got.sparse_dim() != wanted.sparse_dim():
            got = got.to_dense().to_sparse(wanted.sparse_dim())
        positions = torch.cat([_positions(wanted), _positions(got)]).unique()
        rows[label] = SparseRows(wanted, positions)
        reference = _with_compact_output(reference, label, positions)
        actual = _with_value(actual, label, _compact(got, positions))
    return reference, actual, rows


def _with_compact_output(run: Run, label: str, positions: Tensor) -> Run:
    trace, name, constant = run.trace, f"compact {label}", f"positions of {label}"
    step = TraceStep(_compact, (NameRef(trace.outputs[label]), NameRef(constant)), {}, (name,))
    unused = max(trace.memory.values()) + 1
    trace = dataclasses.replace(
        trace,
        steps=(*trace.steps, step),
        outputs=trace.outputs | {label: name},
        memory=trace.memory | {name: unused, constant: unused + 1},
        constants=trace.constants | {constant: positions},
    )
    outcome = _with_value(run.outcome, label, _compact(run.outcome.values[label], positions))
    return dataclasses.replace(run, trace=trace, outcome=outcome)


def _with_value(outcome: GraphOutputs, label: str, value: Tensor) -> GraphOutputs:
    return dataclasses.replace(outcome, values=outcome.values | {label: value})


def _compact(tensor: Tensor, positions: Tensor) -> Tensor:
    """A row for each position, with the sum of its entries. 16-bit ones are summed in float32."""
    tensor = _coo(tensor)
    entries = tensor._values()
    if entries.is_floating_point() and entries.element_size() < 4:
        entries = entries.float()
    # In a replay, rounding noise can move an entry to a position that has no row.
    rows = torch.searchsorted(positions, _positions(tensor)).clamp(max=len(positions) - 1)
    return entries.new_zeros((len(positions), *entries.shape[1:])).index_add(0, rows, entries)


def _coo(tensor: Tensor) -> Tensor:
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor if tensor.is_sparse else tensor.to_sparse()


def _positions(tensor: Tensor) -> Tensor:
    indices = tensor._indices()
    flat = indices.new_zeros(indices.shape[1])
    for size, index in zip(tensor.shape, indices, strict=False):
        flat = flat * size + index
    return flat
