"""Compares what a call of a graph returned or changed with an eager run of the graph.

`compare` looks at forms, aliasing, values and the signs of zeros. Values go to the same `Judge` as
a kernel's do, by way of `judge_trace`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ..base.comparing import is_equal, is_finite, plain
from ..base.copies import copy_values
from ..base.devices import main_device
from ..base.errors import ignoring, reraise_interrupt
from ..base.skips import SkipReason
from ..trace import rules
from ..trace.graph_recorder import Run, bytes_of
from ..trace.graph_trace import GRADIENT, INPUT, GraphOutputs, NameRef, Trace, TraceStep
from ..trace.ops import is_library, leaves, map_leaves
from ..trace.record import SizeLimits, TooLarge, record
from . import Judge, Mismatch, Verdict
from .decide import Criteria
from .metrics import WrongElements, describe_difference, flipped_zeros, wrong_form, wrong_values
from .replay import FAILURES, Replay


@dataclass(frozen=True)
class SparseRows:
    """Which position of a sparse tensor each row of its compact form stands for.

    One sparse tensor, such as an embedding's gradient, can be stored in many ways: in several
    layouts, in any order, and with several entries for one position, which stand for their sum. Its
    dense form may be far too large to make. So both sides are summed into one row for each position
    at which either has an entry. For the reference that sum is a step of the trace, so that the
    verdict allows for its rounding.
    """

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


def _compacted(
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
        reference = dataclasses.replace(
            reference,
            trace=_followed_by(reference.trace, label, _compact, positions),
            outcome=_with_value(reference.outcome, label, _compact(wanted, positions)),
        )
        actual = _with_value(actual, label, _compact(got, positions))
    return reference, actual, rows


def _followed_by(trace: Trace, label: str, function: Callable[..., Tensor], *more: Tensor) -> Trace:
    """The trace with `function(output, *more)` in place of one output."""
    name, unused = f"{function.__name__} of {label}", max(trace.memory.values()) + 1
    constants = {f"operand {at} of {name}": tensor for at, tensor in enumerate(more)}
    args = tuple(map(NameRef, (trace.outputs[label], *constants)))
    return dataclasses.replace(
        trace,
        steps=(*trace.steps, TraceStep(function, args, {}, (name,))),
        outputs=trace.outputs | {label: name},
        memory=trace.memory | {own: at for at, own in enumerate((name, *constants), unused)},
        constants=trace.constants | constants,
    )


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


# 256 terms of this size can overflow float32 in one order and not in another.
_NEAR_OVERFLOW = 2.0**120
# A training step has about a hundred kinds of segment, however many layers the model has.
_JUDGES = 2048


class DifferenceKind(Enum):
    """The ways in which a value can differ, the gravest first.

    Reports and dumps store the names. Each value completes a sentence that begins with a label.
    """

    FORM = "has another shape or dtype than in eager"
    VALUES = "differs from eager by more than rounding"
    NOT_FINITE = "has a NaN or an infinity where eager is finite"
    CALL = "is passed differently from eager"  # to a custom op
    ALIASING = "shares memory differently than in eager"
    IDENTITY = "is the very same tensor as another output, where eager gives a view"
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
class Excerpt:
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
    # The values with a NaN or an infinity where eager has a number, whatever the verdict on them.
    not_finite: tuple[Difference, ...] = ()
    # The rest is of an anchored comparison.
    excerpts: tuple[Excerpt, ...] = ()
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
    """All the differences and excerpts of the parts, and the first of whatever else they say."""
    for name in ("ill_conditioned", "undecided", "step", "rejection", "gap", "lacking", "total"):
        if first := next(filter(None, (getattr(part, name) for part in parts)), None):
            fields.setdefault(name, first)
    fields.setdefault("not_finite", tuple(own for part in parts for own in part.not_finite))
    differences = tuple(difference for part in parts for difference in part.differences)
    return Comparison(differences, excerpts=tuple(f for p in parts for f in p.excerpts), **fields)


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
) -> Comparison:
    """Finds where `actual` differs from the reference run by more than rounding.

    It compares the given `labels`, or all that both sides have: shape, dtype and device first, then
    aliasing and values, and the signs of zeros if all else agrees. Of a value that depends on
    random numbers, neither the sizes nor the elements are compared.
    """
    expected = reference.outcome.values
    shared = [k for k in expected if k in actual.values and (labels is None or k in labels)]
    found = list(compare_forms(reference, actual, shared).differences)
    forms = {d.label for d in found if d.kind is DifferenceKind.FORM}
    judged = [label for label in shared if label not in forms and label not in reference.random]
    reference, actual, rows = _compacted(reference, actual, judged if criteria.automatic else ())
    expected, values = reference.outcome.values, {label: actual.values[label] for label in judged}

    suspects = {
        label: value
        for label, value in values.items()
        if (criteria.comparator and not label.startswith(INPUT))
        or not is_equal(value, expected[label])
    }
    verdict = _judge_values(reference, arguments, suspects, criteria)
    found += [
        Difference(list(suspects)[m.output], DifferenceKind.VALUES, m) for m in verdict.mismatches
    ]
    not_finite = _in_order(_not_finite(reference, arguments, suspects), list(expected))
    if criteria.automatic and not found:
        found += _zero_signs(reference, arguments, values, criteria)
    found = [
        dataclasses.replace(d, mismatch=rows[d.label].restored(d.mismatch))
        if d.label in rows
        else d
        for d in found
    ]
    differences = _in_order(found, list(expected))
    return Comparison(differences, verdict.ill_conditioned, verdict.undecided, not_finite)


def newly_not_finite(actual: Tensor, expected: Tensor) -> Tensor | None:
    """Which `plain` elements are a NaN or an infinity where eager has a number. None if none is.

    Next to the end of float32's range, the order of a sum decides which elements overflow.
    """
    if is_finite(actual := plain(actual)):
        return None
    mask = ~actual.isfinite() & (plain(expected).double().abs() < _NEAR_OVERFLOW)
    return mask if mask.any() else None


def _not_finite(
    reference: Run, arguments: Mapping[str, Any], values: Mapping[str, Tensor]
) -> list[Difference]:
    """A NaN or an infinity that eager lacks ruins a job, even where a legal rounding caused it."""
    found = []
    for label, value in values.items():
        got, wanted = plain(value), plain(reference.outcome.values[label])
        if (mask := newly_not_finite(got, wanted)) is None:
            continue
        for infinity in _filled_in(_part_of(reference.trace, [label]), arguments, wanted):
            mask &= got != infinity
        if mask.any():
            mismatch = wrong_values(0, got, wanted, WrongElements(mask))
            found.append(Difference(label, DifferenceKind.NOT_FINITE, mismatch))
    return found


def _filled_in(trace: Trace, arguments: Mapping[str, Any], eager: Tensor) -> list[float]:
    """The infinities that the program itself puts behind a threshold or a tie, as a sampler does.

    Rounding may move an element across that threshold, and its infinity is then no overflow.
    """
    literals = [leaf for step in trace.steps for leaf in leaves((step.args, step.kwargs))]
    own = [end for end in (math.inf, -math.inf) if end in literals or (eager == end).any()]
    tape = record(*trace.as_function(arguments))[1] if own else None
    return own if tape and tape.may_jump(tape.outputs[0]) else []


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
    # `resize_` or `t_` of one then changes both. Torch does not keep `x.detach()` apart from `x`.
    for label, other in sorted(actual.identical - expected.identical):
        if label in labels and not expected.views.isdisjoint((label, other)):
            detail = f"is the very same tensor as {other}, where eager gives a view of it"
            found.append(_not_of_values(label, DifferenceKind.IDENTITY, actual, expected, detail))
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
    trace, actual = _part_of(reference.trace, suspects), list(suspects.values())
    try:
        verdict = judge_trace(trace, arguments, actual, criteria)
    except MemoryError as error:
        reraise_interrupt(error)
        expected = reference.outcome.values
        _, text = max(describe_difference(v, expected[k], k) for k, v in suspects.items())
        verdict = Verdict(False, undecided=f"{text}, and {error}")
    if verdict.undecided and criteria.sampling and main_device(actual).type != "cpu":
        on_host = _judged_on_host(trace, arguments, actual, criteria)
        return verdict if on_host is None else on_host
    return verdict


def _judged_on_host(
    trace: Trace, arguments: Mapping[str, Any], actual: Sequence[Tensor], criteria: Criteria
) -> Verdict | None:
    """For a verdict that has no room on a device which the job has nearly filled.

    The device's libraries may round more coarsely than the host's, as with TF32. So where the trace
    calls one, only a pass counts.
    """

    def on_host(leaf: Any) -> Any:
        if isinstance(leaf, torch.device):
            return torch.device("cpu")
        return leaf.cpu() if isinstance(leaf, Tensor) else leaf

    tensors = [*(arguments[name] for name in trace.inputs), *actual]
    if criteria.host_bytes <= max(criteria.max_bytes, 2 * bytes_of(tensors)):
        return None
    trace = trace.with_stand_ins()
    steps = tuple(
        dataclasses.replace(
            s, args=map_leaves(s.args, on_host), kwargs=map_leaves(s.kwargs, on_host)
        )
        for s in trace.steps
    )
    trace = Trace(
        trace.inputs, steps, trace.outputs, trace.memory, map_leaves(trace.constants, on_host)
    )
    copies = copy_values([arguments[name] for name in trace.inputs], device="cpu", margin=None)
    criteria = dataclasses.replace(criteria, max_bytes=criteria.host_bytes)
    with ignoring(MemoryError, RuntimeError):  # an op may have no kernel for the CPU
        inputs = dict(zip(trace.inputs, copies, strict=True))
        verdict = judge_trace(trace, inputs, list(map(on_host, actual)), criteria)
        if verdict.passed or not (verdict.undecided or any(is_library(s.op) for s in steps)):
            return verdict
    return None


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
    trace, signs, found = reference.trace.only(masks), [], []
    for label, mask in masks.items():
        trace, sign = _followed_by(trace, label, _sign), _sign(expected[label])
        signs.append(torch.where(mask, -sign, sign))
    for mismatch in judge_trace(trace, arguments, signs, criteria).mismatches:
        label = list(masks)[mismatch.output]
        mismatch = wrong_values(0, values[label], expected[label], WrongElements(masks[label]))
        found.append(Difference(label, DifferenceKind.ZERO_SIGN, mismatch))
    return found


def _sign(value: Tensor) -> Tensor:
    return torch.ones_like(plain(value)).copysign(plain(value))


def judge_trace(
    trace: Trace, arguments: Mapping[str, Any], actual: Sequence[Tensor], criteria: Criteria
) -> Verdict:
    """The verdict on the outputs of a trace.

    Every value that the whole-graph check accepts without being equal to eager's comes by here.
    """
    trace = trace.with_stand_ins() if trace.effects else trace
    if criteria.automatic:
        if _Structure not in trace.derived:
            trace.derived[_Structure] = _Structure.of(trace)
        judge = _shared_judge(trace.derived[_Structure])
    else:
        judge = Judge(_function_of(trace), criteria.tolerances, criteria.comparator, of_graph=True)
    inputs = [*(arguments[name] for name in trace.inputs), *trace.constants.values()]
    return judge.under(criteria, inputs, actual)


@dataclass(frozen=True)
class _Structure:
    """A trace apart from its names, so that the layers of a model share their judges."""

    text: str
    function: Callable[..., Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, trace: Trace) -> _Structure:
        results = (name for step in trace.steps for name in step.results)
        numbers = {name: at for at, name in enumerate((*trace.inputs, *trace.constants, *results))}

        def numbered(leaf: Any) -> Any:
            return NameRef(str(numbers[leaf.name])) if type(leaf) is NameRef else leaf

        steps = [(s.op, map_leaves((s.args, s.kwargs), numbered)) for s in trace.steps]
        ends = [[numbers[name] for name in own] for own in (trace.outputs.values(), trace.written)]
        text = repr((steps, ends[0], sorted(ends[1]), len(numbers), rules.precision_flags()))
        return cls(text, _function_of(trace))


@functools.lru_cache(maxsize=_JUDGES)
def _shared_judge(structure: _Structure) -> Judge:
    return Judge(structure.function, of_graph=True)


def _function_of(trace: Trace) -> Callable[..., Any]:
    """It takes the trace's inputs and then its constants, and holds no tensor."""
    return trace.as_function(dict.fromkeys(trace.inputs))[0]


def _part_of(trace: Trace, labels: Collection[str]) -> Trace:
    if trace.constants:  # a cache would keep them
        return trace.only(labels)
    key = _part_of, *labels
    return trace.derived.get(key) or trace.derived.setdefault(key, trace.only(labels))  # type: ignore[no-any-return]


def wider(
    reference: Run, arguments: Mapping[str, Any], labels: list[str], max_bytes: int
) -> dict[str, Tensor]:
    """One replay in the next wider type, if there is room for it."""
    function, inputs = reference.trace.only(labels).as_function(arguments)
    try:
        # An op holds its operands and its result, and each takes four bytes or more an element.
        _, tape = record(function, inputs, SizeLimits(tensor=max_bytes / 16))
    except TooLarge:
        return {}
    narrow = any(v.dtype in (torch.float16, torch.bfloat16) for v in tape.values)
    wide = torch.float32 if narrow else torch.float64
    if tape.peak_elements() * wide.itemsize > max_bytes:
        return {}
    with ignoring(*FAILURES):
        return dict(zip(labels, Replay(tape, inputs, wide).run(), strict=True))
    return {}
