"""Runs a kernel once, forward and backward, and compares what it did with its reference."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...base.comparing import is_equal, is_finite, plain, same
from ...base.copies import copy_values, raw_bytes, span
from ...base.errors import OutOfBoundsError
from ...base.isolation import plain_modes
from ...base.launch_watch import UNWRITTEN_BYTE, LaunchWatch
from ...base.log import one_line
from ...graphs.call import Interior
from ...kernel_check.patterns import describe, describe_mismatch
from ...report.records import FailureKind
from ...trace import ops
from ...trace.recorder import PrivateDraws, ThreadLocalMode
from ...trials import call, in_order, laid_out, with_strides
from ...trials.call import INCOMING, KERNEL, REFERENCE, RESULT, PairedCall, Returned, Tensors
from ...trials.example import Numbers, Trial
from ...verdict import Mismatch, Verdict
from ...verdict.handwritten import PlainAttention, judge_handwritten

# The outcomes of a trial, as `MatchReport.trials` gives them.
PASSED, FAILED, UNDECIDED, IMPOSSIBLE = "passed", "failed", "not judged", "not tried"
REFUSED, REJECTED = "refused by the kernel", "not valid for the reference"
# About how many seconds one core takes for a load or store in the interpreter, with the arithmetic
# around it; and, with the verdict, for an op of the reference and for each element that it makes.
# The cost is counted and not timed, so that every run tries the same inputs.
_ACCESS_COST, _STEP_COST, _ELEMENT_COST = 6e-4, 2e-3, 1e-7
# A tensor that spans more bytes than this is copied without what lies between its elements.
_WIDE_SPAN = 2**28
_Values = Mapping[str, Any]  # by label


@dataclass
class TrialResult:
    """What came of one input. `reason` is a phrase for anything but a pass."""

    status: str = PASSED
    reason: str = ""
    error: Exception | None = None
    kind: FailureKind = FailureKind.HANDWRITTEN
    backward: bool | None = None
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    lines: tuple[str, ...] = ()  # the evidence for a failure
    inputs: str = ""  # the form of each tensor
    compared: list[str] = field(default_factory=list)  # the labels of the values
    gradients: list[str] = field(default_factory=list)  # the tensors whose gradients were
    unknown: list[str] = field(default_factory=list)  # other tensors that require a gradient
    has_backward: bool = False  # whether any result of the reference requires a gradient
    draws: bool = False  # whether the reference does
    watch: LaunchWatch = field(default_factory=LaunchWatch)
    cost: float = 0.0


class _Stop(BaseException):
    """Ends an attempt with the status that it has by then."""


class Attempt:
    """One input, given to the reference, then to the kernel, then to the verdict.

    The kernel gets copies in the trial's layouts, and all that it allocates starts as NaN. Whatever
    the reference leaves alone must come back unchanged: arguments, the memory between their
    elements, incoming gradients, and the results once the backward has run.
    """

    def __init__(
        self, pair: PairedCall, trial: Trial, inputs: tuple[Tensors, Numbers], seed: int
    ) -> None:
        self._pair, self._trial, self._seed = pair, trial, seed
        self._tensors, numbers = inputs
        self._asked = {name for name, tensor in pair.tensors.items() if tensor.requires_grad}
        chosen = {*trial.get("requires_grad", self._asked), *self._asked.difference(pair.arguments)}
        chosen = chosen - pair.unpaired if torch.is_grad_enabled() else set()
        wanted = [name for name in pair.tensors if name in chosen]
        self._kernel, self._reference = (pair.side(s, numbers, wanted) for s in (KERNEL, REFERENCE))
        self._gradients = {call.gradient_of(name): name for name in wanted}
        self._observer = _KernelObserver(integer=int(trial.get("call") == 2))
        self._incoming: dict[str, Tensor] = {}
        self._raw: dict[str, Tensor] = {}  # what the kernel gave, in the memory that it wrote to
        self._optional: set[str] = set()  # the gradients that need not be right
        self.result = TrialResult(watch=LaunchWatch(config=trial.get("config", 0)))

    def run(self, overwrites: Collection[str], between: Callable[[], object]) -> TrialResult:
        """`between` is called after the kernel's forward, and before its backward."""
        with contextlib.suppress(_Stop):
            self._judge(self._run_kernel(self._rehearse(), overwrites, between))
        return self.result

    def forward(self) -> list[Tensor]:
        """Only runs the kernel, and gives its results."""
        with self._running(self._copies()) as returned:
            return [t.detach() for t in returned.results.values() if isinstance(t, Tensor)]

    @contextlib.contextmanager
    def _running(self, copies: Tensors) -> Iterator[Returned]:
        with call.same_random_numbers(self._seed), self._observer, self._kernel.run(copies) as own:
            yield own

    def _rehearse(self) -> Returned:
        """The reference's forward pass, which shows what the kernel must give."""
        result = self.result
        # Spelled out, attention shows what it will cost to judge.
        with self._raising_is(REJECTED), call.same_random_numbers(self._seed), PlainAttention():
            returned, tape = self._reference.rehearse(self._tensors)
        elements = sum(value.numel for value in tape.values)
        elements *= 3 if self._gradients else 1  # a backward makes twice as many
        result.cost = len(tape.steps) * _STEP_COST + elements * _ELEMENT_COST
        result.draws = tape.random
        result.has_backward = any(map(call.requires_grad, returned.results.values()))
        held = (own.tensor for side in self._pair.held for own in side.values())
        known = set(map(id, (*returned.leaves.values(), *held)))
        leaves = (n.variable for n in _nodes_of(returned.results.values()) if call.is_leaf(n))
        result.unknown = [call.tensor_form(leaf) for leaf in leaves if id(leaf) not in known]
        return returned

    def _copies(self) -> dict[str, Tensor]:
        """Those that are the example's own keep their strides, alignment and shared memory."""
        copies = {}
        for name, tensor in self._tensors.items():
            own, (start, end) = self._pair.tensors[name], span(tensor)
            if layout := self._trial.get(f"{name}.layout"):
                copies[name] = laid_out(tensor.detach(), layout)
            elif tensor is not own:
                order = sorted(range(own.dim()), key=own.stride().__getitem__, reverse=True)
                is_usual = own.is_contiguous() or 0 in own.stride()
                copies[name] = in_order(tensor.detach(), range(own.dim()) if is_usual else order)
            elif tensor.is_cpu and end - start > max(_WIDE_SPAN, tensor.nbytes):
                copies[name] = with_strides(tensor.detach(), tensor.stride())
        rest = copy_values([None if name in copies else t for name, t in self._tensors.items()])
        return dict(zip(self._tensors, rest, strict=True)) | copies

    def _run_kernel(
        self, rehearsed: Returned, overwrites: Collection[str], between: Callable[[], object]
    ) -> dict[str, Any]:
        """Returns what is left for the verdict: results, written arguments and gradients."""
        result, exempt = self.result, {*overwrites, *self._pair.unpaired}
        written = [name for name in self._reference.written if name not in exempt]
        try:
            copies = self._copies()
        except ValueError as error:
            self._stop(IMPOSSIBLE, str(error))
        result.inputs = ", ".join(f"{name}: {call.tensor_form(t)}" for name, t in copies.items())
        padded = (n for n in copies if self._trial.get(f"{n}.layout") in ("padded", "stepped"))
        memory = {name: _memory(copies[name]).clone() for name in padded}
        with self._raising_is(REFUSED), result.watch, self._running(copies) as returned:
            due = rehearsed.values(written)
            values = self._paired(returned.values(written), due, rehearsed.echoed | returned.echoed)
            self._raw = {k: t.detach() for k, t in values.items() if isinstance(t, Tensor)}
            actual = values | {label: t.clone() for label, t in self._raw.items()}
            between()
            incoming = self._tangents(values, due)
            gradients = self._backward(returned, incoming) if incoming else {}
        result.cost += result.watch.accesses * _ACCESS_COST
        if race := result.watch.race:
            result.kind = FailureKind.RACE
            self._stop(FAILED, "it has a race", f"The kernel {race}")
        for name in copies:
            if name not in exempt and name not in written:
                self._require_intact(name, name, copies[name], self._tensors[name].detach())
        for label in () if RESULT in overwrites else self._raw:
            self._require_intact(label, RESULT, self._raw[label], actual[label])
        for label in () if INCOMING in overwrites else incoming:
            self._require_intact(label, INCOMING, incoming[label], self._incoming[label])
        # A gradient may lie in an argument's memory, which is about to be put back.
        raw = {label: t.detach() for label, t in gradients.items() if t is not None}
        self._raw |= raw
        actual |= gradients | {label: tensor.clone() for label, tensor in raw.items()}
        for name, before in memory.items():
            if not _memory(copies[name].copy_(self._tensors[name].detach())).equal(before):
                result.kind = FailureKind.STRAY_ACCESS
                what = f"it writes between the elements of {name}"
                self._stop(FAILED, what, *self._last_store(copies[name]))
        return actual

    def _paired(self, values: _Values, due: _Values, optional: set[str]) -> dict[str, Any]:
        """The kernel's values that the reference has too. Fails if their structures differ.

        A launcher may or may not return the argument that it has written to.
        """
        if (values.keys() ^ due.keys()) - optional:
            ours, theirs = (", ".join(own) or "nothing" for own in (values, due))
            self._stop(FAILED, f"it gives {ours}, not {theirs}")
        values = {label: value for label, value in values.items() if label in due}
        for label, value in values.items():
            # A number can be compared with a tensor that has no dimensions.
            is_number = not torch.is_tensor(value) and not getattr(due[label], "ndim", 0)
            if not (is_number or (torch.is_tensor(value) and torch.is_tensor(due[label]))):
                kinds = (type(own).__name__ for own in (value, due[label]))
                self._stop(FAILED, f"the type of {label} is {', not '.join(kinds)}")
        return values

    def _tangents(self, values: _Values, due: _Values) -> dict[str, Tensor]:
        """The incoming gradients for the kernel. `_incoming` keeps copies for the reference."""
        how, incoming = self._trial.get(INCOMING, ""), {}
        labels = [label for label in values if self._gradients and call.requires_grad(due[label])]
        labels = [label for label in labels if call.requires_grad(values[label])] or labels
        labels = {"first": labels[:1], "last": labels[-1:]}.get(how, labels)
        if any(getattr(values[label], "shape", None) != due[label].shape for label in labels):
            return {}
        for label in labels:
            tangent = _uneven(values[label], zlib.crc32(f"{self._seed} {label}".encode()))
            if how == "ones":  # as `.sum().backward()` makes it
                tangent = tangent.new_ones(()).expand(tangent.shape)
            self._incoming[call.incoming_of(label)] = tangent.clone()
            is_strided = how in ("padded", "transposed") and tangent.dim() > (how == "transposed")
            incoming[call.incoming_of(label)] = laid_out(tangent, how) if is_strided else tangent
        return incoming

    def _backward(self, returned: Returned, incoming: Tensors) -> dict[str, Tensor | None]:
        """The gradients that the kernel gives or owes.

        It owes those that the example asks for. One without a backward of its own may be for
        inference, though its module's parameters require gradients as all do. Autograd then follows
        only the ops around its launches, and what that gives need not be right.
        """
        self.result.backward = True
        found = returned.gradients(incoming)
        self.result.backward = None
        ends = (end for k, end in returned.results.items() if call.incoming_of(k) in incoming)
        has_backward = any(map(_is_handwritten, _nodes_of(ends)))
        is_for_training = has_backward or not self._asked.isdisjoint(self._pair.arguments)
        owed = set(map(call.gradient_of, self._asked if is_for_training else ()))
        self._optional = set() if has_backward else found.keys() - owed
        return {label: own for label, own in found.items() if label in owed or own is not None}

    def _judge(self, given: _Values) -> None:
        result, inputs = self.result, {**self._tensors, **self._incoming}
        absent = [label for label, value in given.items() if value is None]
        zeros = {label: torch.zeros_like(self._tensors[self._gradients[label]]) for label in absent}
        actual = {k: value for k, value in {**given, **zeros}.items() if isinstance(value, Tensor)}
        expected, draws = dict[str, Any](), _RandomOps()

        def reference(*tensors: Tensor) -> list[Tensor]:
            draws.draws.clear()
            named = dict(zip(inputs, tensors, strict=True))
            with draws:
                expected.update(self._reference.values(named, given))
            return [expected[label] for label in actual]

        detached = [tensor.detach() for tensor in inputs.values()]
        try:
            with call.same_random_numbers(self._seed):
                verdict = judge_handwritten(reference, detached, list(actual.values()))
        except Exception as error:
            if expected:
                raise
            result.error = error
            self._stop(REJECTED, one_line(error))
        wrong = {[*actual][own.output]: own for own in verdict.mismatches}
        unowed = self._optional.intersection(wrong, self._gradients)
        result.mismatches = {label: own for label, own in wrong.items() if label not in unowed}
        result.compared = [label for label in given if label not in unowed]
        result.gradients = [name for k, name in self._gradients.items() if k in result.compared]
        if result.mismatches:
            result.backward = result.mismatches.keys() <= self._gradients.keys()
            self._excuse(verdict, has_other_draws=draws.draws not in ([], self._observer.draws))
            first = next(iter(result.mismatches))
            self._stop(FAILED, f"{first} is wrong", *self._evidence(verdict, actual, absent))
        if verdict.undecided:
            self._stop(UNDECIDED, verdict.undecided)
        results = {label: value for label, value in given.items() if label not in self._gradients}
        for label, value in results.items():
            self._require_alike(label, value, expected[label])
        due = [plain(expected[label]) for label in results if label in actual]
        if all(value.isnan().all() for value in due):
            self._stop(REJECTED, "it gives no tensor that holds a number")

    def _require_alike(self, label: str, value: Any, expected: Any) -> None:
        """Compares what the verdict does not: Python values, and the widths of types."""
        if isinstance(value, Tensor):
            # A loss or a statistic may stay in float32. An activation may not, in the example.
            is_activation = value.dim() >= next(iter(self._tensors.values())).dim()
            if value.itemsize > expected.itemsize and is_activation and not self._trial:
                self._stop(FAILED, f"{label} is {value.dtype}, not {expected.dtype}")
        elif isinstance(value, float) and value != expected:
            why = "Only tensors can be allowed rounding"
            self._stop(UNDECIDED, f"{label} is {value} for {expected}. {why}")
        elif value != expected:
            self._stop(FAILED, f"{label} is {value!r}, not {expected!r}")

    def _excuse(self, verdict: Verdict, has_other_draws: bool) -> None:
        """Ends the attempt if the input proves to be one on which the two need not agree."""
        trial, wrong = self._trial, self.result.mismatches
        first, mismatch = next(iter(wrong.items()))
        if has_other_draws:
            why = f"{first} differs, and the kernel does not draw the reference's random numbers"
            self._stop(UNDECIDED, f"{why}. Pass them in as a tensor, or turn them off")
        if "dtype" in trial and mismatch.actual_dtype != mismatch.expected_dtype:
            self._stop(REFUSED, f"{first} is {mismatch.actual_dtype} even so")
        pairs = zip(verdict.mismatches, verdict.masks, strict=True)
        due = [verdict.expected[m.output][mask] for m, mask in pairs if mask is not None]
        is_lost = bool(due) and not any(map(is_finite, due))
        if "masked" in trial.values():  # only the logarithm of a masked probability may be infinite
            is_lost |= not all((plain(value) < math.inf).all() for value in verdict.expected)
        if is_lost and any(t is not self._pair.tensors[name] for name, t in self._tensors.items()):
            self._stop(REJECTED, "its values are not finite")
        # So far from zero, any kernel may lose the digits that the inputs themselves lack.
        if "far" in trial.values() and all((m.kernel_error or 1) < 0.01 for m in wrong.values()):
            self._stop(REJECTED, "it is ill-conditioned there")

    def _evidence(self, verdict: Verdict, actual: Tensors, absent: list[str]) -> Iterator[str]:
        """The lines of a failure that show where and how the values are wrong."""
        for label, own in self.result.mismatches.items():
            if label in absent:
                yield f"{label}: there is none"
                continue
            at = verdict.mismatches.index(own)
            yield f"{label}: {describe_mismatch(verdict, at, actual[label])}"
            examples = [
                f"{got:.6g} for {right:.6g}" + (f" at {list(place)}" if place else "")
                for place, got, right in own.samples[:3]
            ]
            if examples:
                yield f"  wrong: {own.mismatched:,} of {own.total:,}, such as {', '.join(examples)}"
                if actual[label].is_floating_point() and math.isfinite(own.kernel_error or 0):
                    usual = f"; the reference's is {own.eager_error:.1e}" if own.eager_error else ""
                    yield f"  relative RMS error: {own.kernel_error:.1e}{usual}"
        if (first := next(iter(self.result.mismatches))) in self._raw:
            yield from self._last_store(self._raw[first])
            if (read := self.result.watch.unwritten_read) and not is_finite(actual[first]):
                yield f"The kernel {read}"

    def _require_intact(self, label: str, keyword: str, now: Tensor, before: Tensor) -> None:
        if not is_equal(now, before):
            pattern = f"{label}: {describe(~same(plain(now), plain(before)), now, before)}"
            why = "Autograd cannot see that, so whatever else uses the tensor gets wrong values."
            advice = f"{why} If it is meant, pass overwrites=[{keyword!r}]."
            self._stop(FAILED, f"it overwrites {label}", pattern, *self._last_store(now), advice)

    def _last_store(self, tensor: Tensor) -> list[str]:
        store = self.result.watch.last_store(tensor)
        return [f"Last written by {store}"] if store else []

    @contextlib.contextmanager
    def _raising_is(self, status: str) -> Iterator[None]:
        try:
            yield
        except (OutOfBoundsError, torch.AcceleratorError) as error:
            self.result.kind = FailureKind.STRAY_ACCESS
            self._stop(FAILED, "it goes outside its tensors", str(error))
        except Exception as error:
            self.result.error = error
            self._stop(status, one_line(error).removesuffix(":"))

    def _stop(self, status: str, reason: str, *lines: str) -> NoReturn:
        self.result.status, self.result.reason, self.result.lines = status, reason, lines
        raise _Stop


class _RandomOps(ThreadLocalMode):
    """Lists the random ops that run. Two runs with the same list have drawn the same numbers."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.draws: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.execute(op, args, kwargs or {})
        if ops.draws(op, args, kwargs or {}):
            self.draws.append((ops.base_name(op), [t.numel() for t in ops.tensors_in(result)]))
        return result

    def execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)


class _KernelObserver(_RandomOps):
    """Fills what a kernel allocates, and serves it the random numbers that the recorder would.

    Integers may be indices, and either filling may be their right value. So they start as
    `integer`, which is 0, and 1 in the second call.
    """

    def __init__(self, integer: int) -> None:
        super().__init__()
        self._private, self._integer = PrivateDraws(), integer

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled function is to run as compiled

    def execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        tensors = list(ops.tensors_in([*args, *kwargs.values()]))
        if ops.is_custom(op) and tensors:
            with self:  # a custom op allocates too
                below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python)
                device = max(tensors, key=lambda tensor: not tensor.is_cpu)
                return op.redispatch(torch._C._dispatch_keys(device) & below, *args, **kwargs)
        result = self._private.run(op, args, kwargs)
        if ops.is_uninitialized(op) and result.layout == torch.strided and not result.is_meta:
            if result.is_floating_point() or result.is_complex():
                result.untyped_storage().fill_(UNWRITTEN_BYTE)
            else:
                result.fill_(self._integer)
        return result


def _uneven(like: Tensor, seed: int) -> Tensor:
    """An incoming gradient, mostly positive. It is never near zero, where it would hide a fault."""
    with plain_modes():  # the draw is not the kernel's
        sizes, signs = torch.rand(2, *like.shape, generator=torch.Generator().manual_seed(seed))
    values = (0.3 + 0.6 * sizes) * torch.where(signs < 0.6, 1, -1)
    return values.to(like.device, like.dtype)


def _memory(tensor: Tensor) -> Tensor:
    return raw_bytes(tensor, 0, tensor.untyped_storage().nbytes())


def _nodes_of(results: Iterable[Any]) -> list[Any]:
    return call.autograd_nodes(getattr(result, "grad_fn", None) for result in results)


def _is_handwritten(node: Any) -> bool:
    """Whether someone wrote this backward. Without one, autograd passes a launch by."""
    if isinstance(node, BackwardCFunction):
        return node._forward_cls is not Interior  # type: ignore[attr-defined]
    return type(node).__name__ == "CppFunction"
