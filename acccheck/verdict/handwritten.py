"""The verdict for a kernel that somebody wrote by hand, against a reference in plain PyTorch.

A generated kernel runs the very ops of its reference. A hand-written one only computes the same
function, by an algorithm of its own, and its reference may work in bfloat16 or upcast at once. So
here the reference says what to compute, and not where to round. Its own 16-bit roundings are
replaced by those that a kernel may make for inputs of these types, and `decide` does the rest:

- Any value that is computed from 16-bit data may be rounded to that type when the next op reads
  it, as flash attention rounds its probabilities. Inside one op, such as a sum or a matmul, the
  arithmetic is float32.
- Where nothing is rounded to 16 bits, the kernel's algorithm may lose a few more bits than the
  reference's does.
- It may also get a small element by cancellation, where the reference has a plain zero. So one that
  is smaller than the output's median may be off by two units of that median, or by a few float32
  units of the largest element.

An element is thus allowed every rounding at its worst. Real roundings are smaller and go both ways,
so an output as a whole must also be no further off than the envelope's own samples are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.comparing import same
from ..base.devices import default_cap, main_device
from ..base.errors import ignoring
from ..base.isolation import no_grad_or_autocast
from ..trace import ops, rules
from ..trace.ops import HALF_TYPES, OpKind
from ..trace.record import record, within
from ..trace.recorder import ThreadLocalMode
from ..trace.tape import Tape, TapeStep
from .decide import Criteria, decide, undecided
from .jitter import Jitter, Signs
from .metrics import Verdict, WrongElements, relative_error, wrong_form, wrong_values
from .replay import FAILURES, Replay

aten = torch.ops.aten

# How many times the reference's rounding error another algorithm may have: five bits. A chunked
# recurrence takes exp(a - b) of two running sums of 64 terms, where the plain one multiplies.
_OTHER_ALGORITHM = 32
# Triton has none of these, so kernels build them from exp or log, with the error of a number
# near 1 however small the result is.
_BUILT_NEAR_ONE = (aten.tanh.default, aten.expm1.default, aten.log1p.default)
# An output is judged as a whole if this many elements share its weight. Chance then moves its mean
# error by about an eighth, and a sample's errors are twice those of real roundings on average.
_ENOUGH_ELEMENTS = 32
# The pairs of samples that must all be nearer to the truth than the kernel is.
_PAIRS = 9
# Two units of float32: enough that 16 bits no longer hold a value.
_HAIR = 2.0**-22
_WIDE = (torch.float32, torch.float64)
_DOUBLE = (torch.float64, torch.complex128)
_FACTORS = ops.MATMULS | {"mul", "div"}
_COPIES = (OpKind.VIEW, OpKind.MOVE, OpKind.EMPTY)


def judge_handwritten(
    reference: Callable[..., Tensor | Sequence[Tensor]],
    inputs: Sequence[Any],
    actual: Sequence[Tensor],
    max_bytes: int | None = None,
) -> Verdict:
    """Whether rounding explains the difference between `actual` and `reference(*inputs)`.

    The reference must leave `inputs` as they are. It may call `torch.autograd.grad`, and return
    gradients. With 16-bit data, an output may have that type where the reference's is float32, and
    the other way round. A failure's `expected` has the values of a float32 run.
    """
    forms: list[Tensor] = []
    has_doubles = any(t.dtype in _DOUBLE for t in ops.tensors_in([*inputs, *actual]))

    def widened(is_chain: bool, *given: Any) -> list[Tensor]:
        with PlainAttention(), _OtherFormulas(is_chain, has_doubles):
            outputs = reference(*given)
        forms[:] = [outputs] if isinstance(outputs, Tensor) else outputs
        return [output.float() if output.dtype in HALF_TYPES else output for output in forms]

    _, tape = record(functools.partial(widened, False), inputs, of_graph=True)
    if len(forms) != len(actual):
        raise ValueError(f"the reference gives {len(forms)} outputs for {len(actual)}")
    criteria = Criteria(max_bytes=max_bytes or default_cap(main_device([*actual, *inputs])))
    halves = {value.dtype for value in tape.values}.intersection(HALF_TYPES)
    narrow = torch.bfloat16 if torch.bfloat16 in halves else torch.float16
    if halves and _chains_matmuls(tape):
        _, tape = record(functools.partial(widened, True), inputs, of_graph=True)
    alike = {torch.float32, *halves}
    formed = [
        at
        for at, (got, form) in enumerate(zip(actual, forms, strict=True))
        if got.shape == form.shape and (got.dtype == form.dtype or {got.dtype, form.dtype} <= alike)
    ]
    with no_grad_or_autocast():
        actual = [output.detach() for output in actual]
        truth, rounded = _allow_roundings(tape, inputs, narrow)
        typical = [_typical(value) for value in truth]
        judged = list(truth)
        for at in formed:
            is_inexact = tape.history(tape.outputs[at]).inexact
            # An output that is all zeros has no size of its own, and goes by the others.
            size = (typical[at] if is_inexact else 0.0) if typical[at] else max(typical)
            is_rounded = at in rounded or (bool(rounded) and not typical[at])
            judged[at] = _discounted(
                actual[at], truth[at], is_inexact, size, narrow if is_rounded else None
            )
        decision = decide(tape, inputs, judged, truth, criteria)
        masks = {at: wrong.mask for at, wrong in decision.wrong.items()}
        if decision.suspects and not masks:
            decision.actual = actual
            return Verdict(False, undecided=undecided(decision, range(len(actual)))[1])
        rest = {
            at: actual[at]
            for at in rounded
            if at in formed and at not in masks and typical[at] > torch.finfo(narrow).tiny
        }
        for at in _off_as_a_whole(tape, inputs, rest, truth, narrow):
            masks[at] = ~same(actual[at], truth[at].to(actual[at].dtype))
        wrong = [at for at in range(len(actual)) if at in masks or at not in formed]
        if not wrong:
            return Verdict(True, maybe_nan=True)
        expected = [
            value.to(actual[at].dtype if at in formed else forms[at].dtype)
            for at, value in enumerate(truth)
        ]
        mismatches = []
        for at in wrong:
            if at in masks:
                errors = relative_error(actual[at], truth[at]), relative_error(forms[at], truth[at])
                elements = WrongElements(masks[at], None, errors)
                mismatches.append(wrong_values(at, actual[at], expected[at], elements))
            else:
                mismatches.append(wrong_form(at, actual[at], expected[at]))
        return Verdict(
            False, tuple(mismatches), expected=tuple(expected), masks=tuple(map(masks.get, wrong))
        )


class PlainAttention(TorchFunctionMode):
    """Spells attention out as matmuls and a softmax, so that errors can be followed through it."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_attention = op is torch.nn.functional.scaled_dot_product_attention
        return (_attention if is_attention else op)(*args, **kwargs or {})


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, *args, **kwargs)[0]  # type: ignore[no-any-return]


class _OtherFormulas(ThreadLocalMode):
    """Marks the values that a kernel gets by another formula, with an error of another kind.

    Where matmuls follow each other, a kernel moves factors across them: attention scales its
    queries in place of its scores, and its backward sums over the rounded output. With `is_chain`,
    a matmul's right operand is moved by a hair, so that it may be rounded even if it is an input.

    Unless the kernel `has_doubles`, it owes no float64 accuracy, so the reference gets float32.
    """

    supports_higher_order_operators = True

    def __init__(self, is_chain: bool, has_doubles: bool) -> None:
        super().__init__()
        self._is_chain, self._has_doubles = is_chain, has_doubles

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._has_doubles and op is not aten.lift_fresh.default:
            args, kwargs = ops.map_leaves((args, kwargs), _single)
        if self._is_chain and op is aten._softmax_backward_data.default and args[0].dim() > 1:
            return _attention_backward(*args)
        if self._is_chain and ops.base_name(op) in ops.MATMULS and args[-1].is_floating_point():
            args = (*args[:-1], args[-1] * (1 + _HAIR))
        result = op(*args, **kwargs or {})
        if op not in _BUILT_NEAR_ONE or result.is_complex():
            return result
        radius = torch.full_like(result, rules.unit(result.dtype), dtype=torch.float32)
        return within(result, radius)


def _attention_backward(grad: Tensor, shares: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """A softmax's backward, whose sum over a row has the rounding error of a typical term.

    Flash attention takes that sum from its rounded output, so the error is there even where the
    terms cancel. Adding a typical term and taking it away again gives the sum such a rounding.
    """
    grad, shares = grad.float(), shares.float()
    typical = grad.abs().mean((-2, -1), keepdim=True)
    total = (grad * shares).sum(dim, keepdim=True) + typical - typical
    return (shares * (grad - total)).to(dtype)


def _single(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype == torch.float64:
        return value.float()
    return torch.float32 if value is torch.float64 else value


def _chains_matmuls(tape: Tape) -> bool:
    matmuls = [step for step in tape.steps if step.name in ops.MATMULS]
    bits = sum(1 << step.index for step in matmuls)
    return any(tape.history(slot).steps & bits for step in matmuls for slot in step.reads)


def _allow_roundings(
    tape: Tape, inputs: Sequence[Any], narrow: torch.dtype
) -> tuple[list[Tensor], list[int]]:
    """Gives the tape a kernel's rounding points in place of the reference's own.

    Returns the outputs of a float32 run, and the positions of those that a rounding reaches.
    """
    # Attention that was not spelled out keeps a library op's allowance for its operands.
    tape.in_float32 = not any(ops.takes(step.op, "is_causal") for step in tape.steps)
    # A cast to float8 may still saturate.
    points = {at: dtype for at, dtype in tape.rounding_points.items() if dtype not in HALF_TYPES}
    # The storages that come from 16-bit data, that 16 bits may not hold, and that a point reaches.
    from_halves = {value.storage for value in tape.values if value.dtype in HALF_TYPES}
    computed: set[int] = set()
    reached: set[int] = set()
    replay = Replay(tape, inputs, torch.float32)
    for step, operands, results in replay.steps():
        read = {slot: tape.values[slot].storage for slot in step.reads}
        made = {tape.values[slot].storage for slot in step.results}
        has_halves = not from_halves.isdisjoint(read.values())
        for slot, storage in read.items() if has_halves else ():
            operand, is_narrow = operands[slot].to_dense(), storage in computed
            if storage not in from_halves:
                # A float32 factor of 16-bit data, such as a weight, is often cast to its type.
                is_narrow = step.name in _FACTORS and not (operand.to(narrow) == operand).all()
            if is_narrow and _may_round(step, operand, results[0].to_dense(), narrow):
                points[step.index, slot] = narrow
                reached |= made
        for storages in (from_halves, computed, reached):
            if not storages.isdisjoint(read.values()):
                storages |= made
        if step.may_round:
            computed |= made
    for slot in tape.outputs:
        # A formula such as silu is one op in the reference, and several in a kernel.
        last = [step for step in tape.ancestors(slot) if step.kind not in ops.EXACT_KINDS][-1:]
        storage = tape.values[slot].storage
        if last and last[0].kind is OpKind.FORMULA and storage in from_halves:
            points[len(tape.steps), slot] = narrow
            reached.add(storage)
    tape.rounding_points = points
    values = [tape.values[slot] for slot in tape.outputs]
    truth = [own.to(value.dtype) for own, value in zip(replay.outputs(), values, strict=True)]
    return truth, [at for at, value in enumerate(values) if value.storage in reached]


def _may_round(step: TapeStep, operand: Tensor, result: Tensor, narrow: torch.dtype) -> bool:
    """Whether rounding this operand is one more rounding, and one that a careful kernel makes."""
    is_copy = step.kind in _COPIES or step.kind is OpKind.BOUNDED
    if is_copy or not operand.is_floating_point() or operand.element_size() == 1:
        return False
    if step.kind is OpKind.CAST and result.element_size() > 1 and result.is_floating_point():
        return False
    if (operand.to(narrow).isinf() & operand.isfinite()).any():
        return False
    if step.name in ("mul", "div") and operand.shape == result.shape and not result.is_complex():
        # A factor that is a power of two, such as a weight of one, only passes the value on.
        before, after = (own.float().frexp().mantissa.abs() for own in (operand, result))
        return not torch.allclose(before, after, 2 * _HAIR, 0)
    return True


def _typical(values: Tensor) -> float:
    """The median magnitude of the floats that are not zero, which no outlier moves."""
    sizes = rules.finite(values).abs() if values.dtype in _WIDE else values.new_zeros(0)
    return float(sizes[sizes != 0].median()) if sizes.numel() and sizes.any() else 0.0


def _discounted(
    actual: Tensor, truth: Tensor, is_inexact: bool, typical: float, narrow: torch.dtype | None
) -> Tensor:
    """An output without the part of its error that another algorithm explains.

    `narrow` is the type of the roundings that reach it, if any do.
    """
    value = _before_rounding(actual, truth)
    if value.dtype not in _WIDE:
        return value
    error = value - truth
    unit = torch.finfo(narrow).eps if narrow else _OTHER_ALGORITHM * rules.unit(value.dtype)
    # Below its least normal number, float16 rounds in even steps.
    size = max(typical, torch.finfo(narrow).tiny) if narrow else typical
    # Where most elements are nearly zero, as after a saturated softmax, the largest ones cancel.
    peak = float(rules.finite(truth).abs().max()) if truth.numel() else 0.0
    reach = 2 * max(unit * size, rules.FUNCTION * rules.unit(value.dtype) * peak)
    cancels = (truth.abs() < size) & (error.abs() <= reach)
    if is_inexact and not narrow:
        value = (truth + error / _OTHER_ALGORITHM).where(error.isfinite(), value)
    return truth.where(cancels, value)


def _before_rounding(actual: Tensor, truth: Tensor) -> Tensor:
    """Of the float32 values that round to a 16-bit output, those nearest to the truth."""
    if actual.dtype not in HALF_TYPES:
        return actual
    due = truth.to(actual.dtype)
    midpoints = (actual.float() + actual.nextafter(due).float()) / 2
    return truth.where(same(actual, due), midpoints.where(due.isfinite(), actual))


def _off_as_a_whole(
    tape: Tape,
    inputs: Sequence[Any],
    actual: dict[int, Tensor],
    truth: Sequence[Tensor],
    narrow: torch.dtype,
) -> list[int]:
    """The outputs whose mean error, or whose common factor, is beyond that of every sample.

    A factor of half a unit is allowed besides: the kernel may round a constant of its own.
    """

    def errors(at: int, values: Tensor) -> Tensor:
        error = rules.finite(values.to(actual[at].dtype).float() - truth[at])
        weight = rules.finite(truth[at]).abs().sum()
        return torch.stack([error.abs().sum(), (error * truth[at].sign()).nansum().abs()]) / weight

    excess = {}
    for at, output in actual.items():
        sizes = rules.finite(truth[at]).abs()
        shares = sizes / sizes.max()
        if shares.sum() ** 2 >= _ENOUGH_ELEMENTS * shares.square().sum():
            excess[at] = errors(at, output)
            excess[at][1] -= torch.finfo(narrow).eps / 2
    signs = Signs(tape)
    for number in range(2 * _PAIRS):
        if not excess:
            break
        jitter = Jitter(tape, inputs, torch.float32, signs, number // 2, (-1) ** number)
        with ignoring(*FAILURES):
            sample = jitter.run()
            for at, own in list(excess.items()):
                own[own <= errors(at, sample[at])] = 0
                if not own.any():
                    del excess[at]
    return list(excess)
