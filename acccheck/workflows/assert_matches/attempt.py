"""Runs a kernel once, forward and backward, and compares what it did with its reference."""

from __future__ import annotations

import contextlib
import enum
import math
import random
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ...base.comparing import is_equal, is_finite, plain, same
from ...base.copies import copy_values, raw_bytes, span
from ...base.errors import OutOfBoundsError
from ...base.isolation import plain_modes
from ...base.launch_watch import UNWRITTEN_BYTE, LaunchWatch
from ...kernel_check.patterns import describe, describe_mismatch
from ...report.records import FailureKind
from ...trace import ops
from ...trace.recorder import PrivateDraws, ThreadLocalMode
from ...trace.tape import Tape, record
from ...trials.example import Numbers, Trial, overwritten
from ...trials.layouts import in_order, laid_out, with_strides
from ...verdict import Mismatch, Verdict
from ...verdict.handwritten import PlainAttention, judge_handwritten
from .call import KERNEL, REFERENCE, PairedCall, Returned

# What `overwrites=` calls the gradients that a backward pass is given, and the forward's results.
INCOMING, RESULT = "grad_output", "result"
# About how many seconds one core takes for a load or store in the interpreter, with the arithmetic
# round it; and, with the verdict, for an op of the reference and for each element
# that it makes. The cost is counted and not timed, so that every run tries the same inputs.
_ACCESS_COST, _STEP_COST, _ELEMENT_COST = 6e-4, 2e-3, 1e-7
# A tensor that spans more bytes than this is copied without what lies between its elements.
_WIDE_SPAN = 2**28


class TrialStatus(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    REFUSED = "refused by the kernel"
    REJECTED = "not valid for the reference"
    IMPOSSIBLE = "not tried"
    UNDECIDED = "not judged"


@dataclass
class TrialResult:
    """What came of one input. `reason` is a phrase for anything but a pass."""

    status: TrialStatus = TrialStatus.PASSED
    reason: str = ""
    error: Exception | None = None
    kind: FailureKind = FailureKind.HANDWRITTEN
    backward: bool | None = None
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # the evidence for a failure
    inputs: list[str] = field(default_factory=list)  # the form of each tensor
    compared: list[str] = field(default_factory=list)  # the names of the values
    gradients: list[str] = field(default_factory=list)  # the tensors whose gradients were
    gaps: list[str] = field(default_factory=list)  # unknown tensors that require a gradient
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
        self,
        call: PairedCall,
        trial: Trial,
        inputs: tuple[Sequence[Tensor], Numbers],
        overwrites: Collection[str],
        seed: int,
    ) -> None:
        self._call, self._trial, self._overwrites, self._seed = call, trial, overwrites, seed
        self._tensors, self._numbers = inputs
        self._asked = [at for at, t in enumerate(call.tensors) if t.requires_grad]
        wanted = self._asked
        if "requires_grad" in trial:
            wanted = [at for at in wanted if at >= call.arguments]
            wanted += map(call.names.index, trial["requires_grad"])
        is_on = torch.is_grad_enabled()
        self._wanted = sorted(set(wanted).difference(call.unpaired)) if is_on else []
        self._incoming: dict[str, Tensor] = {}
        self._raw: dict[str, Tensor] = {}  # what the kernel gave, in the memory that it wrote to
        self._optional: set[str] = set()  # the results and gradients that the kernel need not give
        self._draws: tuple[list[Any], list[Any]] = [], []
        self.result = TrialResult(watch=LaunchWatch(config=trial.get("config", 0)))

    def run(self, between: Callable[[], object] | None = None) -> TrialResult:
        """`between` is called after the kernel's forward, and before its backward."""
        with contextlib.suppress(_Stop):
            with self._raising_is(TrialStatus.REJECTED):
                due, tape = self.forward_of_reference()
            elements = sum(value.numel for value in tape.values)
            elements *= 3 if self._wanted else 1  # a backward makes twice as many
            self.result.cost = len(tape.steps) * _STEP_COST + elements * _ELEMENT_COST
            self.result.draws = tape.random
            self.result.has_backward = any(getattr(v, "requires_grad", False) for v in due.values())
            actual = self._run_kernel(due, self._written(tape), between)
            self._judge(actual)
        return self.result

    def forward_of_reference(self) -> tuple[dict[str, Any], Tape]:
        """Its results. The recorder raises for a bad index where a GPU would assert."""
        results: dict[str, Any] = {}

        def forward(*tensors: Tensor) -> list[Tensor]:
            with self._reference(tensors) as (returned, leaves):
                results.update(returned.results)
                self._optional.update(_arguments_among(returned))
                known = [*leaves, *(own.tensor for pair in self._call.held for own in pair if own)]
                for node in _graph_of(returned.results.values()):
                    if hasattr(node, "variable") and not any(node.variable is t for t in known):
                        self.result.gaps.append(f"a tensor of {_form(node.variable)}")
                return [t.detach() for t in returned.tensors]

        # Spelled out, attention shows what it will cost to judge.
        with seeded(self._seed, self._tensors), PlainAttention():
            after, tape = record(forward, self._tensors)
        names = self._call.names
        return results | {
            f"{names[at]} after the call": after[at] for at in self._written(tape)
        }, tape

    def _written(self, tape: Tape) -> list[int]:
        """The tensors that the reference changes, and that the kernel must change likewise."""
        written = overwritten(tape).difference(self._call.unpaired)
        return [at for at in sorted(written) if self._call.names[at] not in self._overwrites]

    def forward_of_kernel(self) -> list[Tensor]:
        copies = self._copies()
        given, _ = self._differentiable(copies, KERNEL)
        run = self._call.run(KERNEL, given, self._numbers)
        with seeded(self._seed, copies), _Observer(), run as returned:
            return [t.detach() for t in returned.results.values() if isinstance(t, Tensor)]

    @contextlib.contextmanager
    def _reference(self, tensors: Sequence[Tensor]) -> Iterator[tuple[Returned, list[Tensor]]]:
        given, leaves = self._differentiable([t.detach().clone() for t in tensors], REFERENCE)
        with self._call.run(REFERENCE, given, self._numbers) as returned:
            yield returned, leaves

    def _differentiable(
        self, tensors: list[Tensor], side: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors to call with, and those to take the wanted gradients of."""
        call, given, leaves = self._call, list(tensors), []
        for at in self._wanted:
            if at < call.arguments:
                leaves.append(tensors[at].data.requires_grad_())
                given[at] = _NoLeaf.apply(leaves[-1])
            else:
                leaves.append(call.held[at - call.arguments][side].tensor)  # type: ignore[union-attr]
        return given, leaves

    def _copies(self) -> list[Tensor]:
        """Those that are the example's own keep their strides, alignment and shared memory."""
        copies: dict[int, Tensor] = {}
        for at, (own, tensor) in enumerate(zip(self._call.tensors, self._tensors, strict=True)):
            start, end = span(tensor)
            if layout := self._trial.get(f"{self._call.names[at]}.layout"):
                copies[at] = laid_out(tensor.detach(), layout)
            elif tensor is not own:
                order = sorted(range(own.dim()), key=own.stride().__getitem__, reverse=True)
                is_usual = own.is_contiguous() or 0 in own.stride()
                copies[at] = in_order(tensor.detach(), range(own.dim()) if is_usual else order)
            elif tensor.is_cpu and end - start > max(_WIDE_SPAN, tensor.nbytes):
                copies[at] = with_strides(tensor.detach(), tensor.stride())
        rest = copy_values([None if at in copies else t for at, t in enumerate(self._tensors)])
        return [copies.get(at, tensor) for at, tensor in enumerate(rest)]

    def _run_kernel(
        self, due: Mapping[str, Any], written: Collection[int], between: Callable[[], object] | None
    ) -> dict[str, Any]:
        """Returns what is left for the verdict: results, written arguments and gradients."""
        call, result = self._call, self.result
        try:
            copies = self._copies()
        except ValueError as error:
            self._stop(TrialStatus.IMPOSSIBLE, str(error))
        result.inputs = [f"{name}: {_form(t)}" for name, t in zip(call.names, copies, strict=True)]
        memory = [raw_bytes(t, 0, t.untyped_storage().nbytes()) for t in copies]
        gaps = {
            at: memory[at].clone()
            for at, name in enumerate(call.names)
            if self._trial.get(f"{name}.layout") in ("padded", "stepped")
        }
        untouched = {
            name: (copies[at], self._tensors[at])
            for at, name in enumerate(call.names)
            if at not in written and at not in call.unpaired
        }
        observer = _Observer(self._draws[KERNEL], is_second=self._trial.get("call") == 2)
        with self._raising_is(TrialStatus.REFUSED), seeded(self._seed, copies), observer:
            given, leaves = self._differentiable(copies, KERNEL)
            threads = torch.autograd.set_multithreading_enabled(False)
            with threads, result.watch, call.run(KERNEL, given, self._numbers) as returned:
                results = returned.results | {
                    f"{call.names[at]} after the call": returned.tensors[at].detach()
                    for at in written
                }
                self._optional.update(_arguments_among(returned))
                if (results.keys() ^ due.keys()) - self._optional:
                    ours, theirs = (", ".join(own) or "nothing" for own in (results, due))
                    self._stop(TrialStatus.FAILED, f"it gives {ours}, not {theirs}")
                results = {name: value for name, value in results.items() if name in due}
                self._raw = {n: t.detach() for n, t in results.items() if isinstance(t, Tensor)}
                actual = results | {name: t.clone() for name, t in self._raw.items()}
                if RESULT not in self._overwrites:
                    untouched |= {name: (t, actual[name]) for name, t in self._raw.items()}
                if between:
                    between()
                gradients, incoming = self._backward(results, due, leaves)
        result.cost += result.watch.accesses * _ACCESS_COST
        if race := result.watch.race:
            result.kind = FailureKind.RACE
            self._stop(TrialStatus.FAILED, "it has a race", [f"The kernel {race}"])
        if INCOMING not in self._overwrites:
            for name, tensor in incoming.items():
                untouched[f"the incoming gradient of {name}"] = tensor, self._incoming[name]
        for name, (now, before) in untouched.items():
            if name not in self._overwrites and not is_equal(now, before.detach()):
                keyword = name if name in call.names else RESULT if name in actual else INCOMING
                self._overwrote(name, now, before.detach(), keyword)
        # A gradient may lie in an argument's memory, which is about to be put back.
        raw = {name: t.detach() for name, t in gradients.items() if t is not None}
        self._raw |= raw
        actual |= gradients | {name: tensor.clone() for name, tensor in raw.items()}
        for at, before in gaps.items():
            copies[at].copy_(self._tensors[at].detach())
            if not torch.equal(memory[at], before):
                result.kind = FailureKind.STRAY_ACCESS
                what = f"it writes between the elements of {call.names[at]}"
                self._stop(TrialStatus.FAILED, what, self._last_store(copies[at]))
        return actual

    def _backward(
        self, results: Mapping[str, Any], due: Mapping[str, Any], leaves: Sequence[Tensor]
    ) -> tuple[dict[str, Tensor | None], dict[str, Tensor]]:
        """The gradients by name, and the incoming ones as the kernel has left them."""
        names = [name for name in results if getattr(due[name], "requires_grad", False)]
        if not (names and leaves):
            return {}, {}
        how = self._trial.get(INCOMING, "")
        names = [name for name in names if getattr(results[name], "requires_grad", False)] or names
        incoming = {}
        for name in names[:1] if how == "first" else names[-1:] if how == "last" else names:
            output = results[name]
            if not isinstance(output, Tensor) or output.shape != due[name].shape:
                return {}, {}
            values = _uneven(output, zlib.crc32(f"{self._seed} {name}".encode()))
            if how == "ones":  # as `.sum().backward()` makes it
                values = output.new_ones(()).expand(output.shape)
            self._incoming[name] = values.clone()
            is_strided = how in ("padded", "transposed") and output.dim() > (how == "transposed")
            incoming[name] = laid_out(values, how) if is_strided else values
        outputs = [results[name] for name in incoming]
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if outputs[0].requires_grad:
            self.result.backward = True
            found = torch.autograd.grad(outputs, leaves, [*incoming.values()], allow_unused=True)
            self.result.backward = None
        # A kernel owes the gradients that the example asks for. One without a backward of its own
        # may be for inference, though its module's parameters require gradients as all do. Autograd
        # then follows only the ops round its launches, and what that gives need not be right.
        has_backward = any(map(_is_handwritten, _graph_of(outputs)))
        is_for_training = has_backward or any(at < self._call.arguments for at in self._asked)
        gradients = {}
        for at, gradient in zip(self._wanted, found, strict=True):
            name, is_owed = (
                _gradient_of(self._call.names[at]),
                is_for_training and at in self._asked,
            )
            if is_owed or gradient is not None:
                gradients[name] = gradient
            if not (is_owed or has_backward):
                self._optional.add(name)
        return gradients, incoming

    def _expected(self, tensors: Sequence[Tensor], incoming: Sequence[Tensor]) -> dict[str, Any]:
        names = self._call.names
        self._draws[REFERENCE].clear()
        with _RandomOps(self._draws[REFERENCE]), self._reference(tensors) as (returned, leaves):
            values = dict(returned.results)
            after = zip(names, returned.tensors, strict=True)
            values |= {f"{name} after the call": tensor.detach() for name, tensor in after}
            if incoming:
                outputs = [values[name] for name in self._incoming]
                with torch.autograd.set_multithreading_enabled(False):
                    found = torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True)
                pairs = zip(self._wanted, found, strict=True)
                values |= {_gradient_of(names[at]): gradient for at, gradient in pairs}
        return values

    def _judge(self, actual: dict[str, Any]) -> None:
        result, count = self.result, len(self._tensors)
        gradients = {_gradient_of(name): at for at, name in enumerate(self._call.names)}
        absent = [name for name, value in actual.items() if value is None]
        actual |= {name: torch.zeros_like(self._tensors[gradients[name]]) for name in absent}
        names = [name for name, value in actual.items() if isinstance(value, Tensor)]
        expected: dict[str, Any] = {}

        def reference(*inputs: Tensor) -> list[Tensor]:
            expected.update(self._expected(inputs[:count], inputs[count:]))
            return [expected[name] for name in names]

        inputs = [tensor.detach() for tensor in (*self._tensors, *self._incoming.values())]
        with seeded(self._seed, inputs):
            try:
                verdict = judge_handwritten(reference, inputs, [actual[name] for name in names])
            except Exception as error:
                if expected:
                    raise
                self._stop(TrialStatus.REJECTED, _text(error), error=error)
        wrong = {names[own.output]: own for own in verdict.mismatches}
        unowed = self._optional.intersection(wrong, gradients)
        result.mismatches = {name: own for name, own in wrong.items() if name not in unowed}
        result.compared = [name for name in actual if name not in unowed]
        result.gradients = [
            self._call.names[gradients[n]] for n in result.compared if n in gradients
        ]
        if result.mismatches:
            result.backward = result.mismatches.keys() <= gradients.keys()
            self._explain(verdict, actual, absent)
        if verdict.undecided:
            self._stop(TrialStatus.UNDECIDED, verdict.undecided)
        for name, value in actual.items():
            if isinstance(value, Tensor):
                # A loss or a statistic may stay in float32. An activation may not, in the example.
                is_wider = value.itemsize > expected[name].itemsize and not self._trial
                if is_wider and name not in gradients and value.dim() >= self._tensors[0].dim():
                    what = f"{name} is {value.dtype}, not {expected[name].dtype}"
                    self._stop(TrialStatus.FAILED, what)
            elif isinstance(value, float) and value != expected[name]:
                why = (
                    f"{name} is {value} for {expected[name]}. Only tensors can be allowed rounding"
                )
                self._stop(TrialStatus.UNDECIDED, why)
            elif value != expected[name]:
                self._stop(TrialStatus.FAILED, f"{name} is {value!r}, not {expected[name]!r}")
        values = [plain(expected[name]) for name in names if name not in gradients]
        if not any(bool((value == value).any()) for value in values):
            self._stop(TrialStatus.REJECTED, "it gives no tensor that holds a number")

    def _explain(self, verdict: Verdict, actual: Mapping[str, Any], absent: list[str]) -> None:
        """Fails, unless the input proves to be one on which the two need not agree."""
        result, trial = self.result, self._trial
        wrong = result.mismatches
        first, mismatch = next(iter(wrong.items()))
        if self._draws[KERNEL] != self._draws[REFERENCE] and self._draws[REFERENCE]:
            why = f"{first} differs, and the kernel does not draw the reference's random numbers"
            self._stop(TrialStatus.UNDECIDED, f"{why}. Pass them in as a tensor, or turn them off")
        if "dtype" in trial and mismatch.actual_dtype != mismatch.expected_dtype:
            self._stop(TrialStatus.REFUSED, f"{first} is {mismatch.actual_dtype} even so")
        own_values = all(a is b for a, b in zip(self._tensors, self._call.tensors, strict=True))
        pairs = zip(verdict.mismatches, verdict.masks, strict=True)
        due = [verdict.expected[m.output][mask] for m, mask in pairs if mask is not None]
        is_lost = bool(due) and not any(map(is_finite, due))
        if "masked" in trial.values():  # only the logarithm of a masked probability may be infinite
            is_lost |= not all((plain(value) < math.inf).all() for value in verdict.expected)
        if is_lost and not own_values:
            self._stop(TrialStatus.REJECTED, "its values are not finite")
        # So far from zero, any kernel may lose the digits that the inputs themselves lack.
        if "far" in trial.values() and all((m.kernel_error or 1) < 0.01 for m in wrong.values()):
            self._stop(TrialStatus.REJECTED, "it is ill-conditioned there")
        lines = []
        for name, own in wrong.items():
            at = verdict.mismatches.index(own)
            pattern = (
                "there is none" if name in absent else describe_mismatch(verdict, at, actual[name])
            )
            lines.append(f"{name}: {pattern}")
            if own.samples and name not in absent:
                values = ", ".join(
                    f"{got:.6g} for {right:.6g}" + (f" at {list(place)}" if place else "")
                    for place, got, right in own.samples[:3]
                )
                lines.append(f"  wrong: {own.mismatched:,} of {own.total:,}, such as {values}")
                if actual[name].is_floating_point() and math.isfinite(own.kernel_error or 0):
                    usual = f"; the reference's is {own.eager_error:.1e}" if own.eager_error else ""
                    lines.append(f"  relative RMS error: {own.kernel_error:.1e}{usual}")
        if first in self._raw:
            lines += self._last_store(self._raw[first])
            if (read := result.watch.unwritten_read) and not is_finite(actual[first]):
                lines.append(f"The kernel {read}")
        self._stop(TrialStatus.FAILED, f"{first} is wrong", lines)

    def _overwrote(self, name: str, now: Tensor, before: Tensor, keyword: str) -> None:
        pattern = describe(~same(plain(now), plain(before)), now, before)
        lines = [
            f"{name}: {pattern}",
            *self._last_store(now),
            f"Autograd cannot see that, so whatever else uses the tensor gets wrong values. If it "
            f"is meant, pass overwrites=[{keyword!r}].",
        ]
        self._stop(TrialStatus.FAILED, f"it overwrites {name}", lines)

    def _last_store(self, tensor: Tensor) -> list[str]:
        store = self.result.watch.last_store(tensor)
        return [f"Last written by {store}"] if store else []

    @contextlib.contextmanager
    def _raising_is(self, status: TrialStatus) -> Iterator[None]:
        try:
            yield
        except (OutOfBoundsError, torch.AcceleratorError) as error:
            self.result.kind = FailureKind.STRAY_ACCESS
            self._stop(TrialStatus.FAILED, "it goes outside its tensors", [str(error)], error)
        except Exception as error:
            self._stop(status, _text(error), error=error)

    def _stop(
        self,
        status: TrialStatus,
        reason: str,
        lines: Sequence[str] = (),
        error: Exception | None = None,
    ) -> None:
        result = self.result
        result.status, result.reason, result.lines, result.error = status, reason, [*lines], error
        raise _Stop


class _NoLeaf(torch.autograd.Function):
    """The same memory as a tensor that is no leaf, so that a function may write to it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _RandomOps(ThreadLocalMode):
    """Lists the random ops that run. Two runs with the same list have drawn the same numbers."""

    supports_higher_order_operators = True

    def __init__(self, draws: list[Any] | None = None) -> None:
        super().__init__()
        self.draws = [] if draws is None else draws

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.call(op, args, kwargs or {})
        if ops.draws(op, args, kwargs or {}):
            self.draws.append((ops.base_name(op), [t.numel() for t in ops.tensors_in(result)]))
        return result

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)


class _Observer(_RandomOps):
    """Fills what a kernel allocates, and serves it the random numbers that the recorder would.

    Integers may be indices, and either filling may be their right value. So they start as 0, and as
    1 in the second call.
    """

    def __init__(self, draws: list[Any] | None = None, is_second: bool = False) -> None:
        super().__init__(draws)
        self._private, self._integer = PrivateDraws(), int(is_second)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a compiled function is to run as compiled

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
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


@contextlib.contextmanager
def seeded(seed: int, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Seeds the generators that these tensors' kernels may use, and puts them back afterwards."""
    generators = [torch.default_generator]
    for device in {tensor.device for tensor in tensors if not tensor.is_cpu}:
        generators.append(torch.get_device_module(device).default_generators[device.index])
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


def _gradient_of(name: str) -> str:
    return f"the gradient of {name}"


def _arguments_among(returned: Returned) -> list[str]:
    """A launcher may or may not return the argument that it has written to."""
    results = returned.results.items()
    return [name for name, value in results if any(value is own for own in returned.tensors)]


def _uneven(like: Tensor, seed: int) -> Tensor:
    """An incoming gradient, mostly positive. It is never near zero, where it would hide a fault."""
    with plain_modes():  # the draw is not the kernel's
        sizes, signs = torch.rand(2, *like.shape, generator=torch.Generator().manual_seed(seed))
    values = (0.3 + 0.6 * sizes) * torch.where(signs < 0.6, 1, -1)
    return values.to(like.device, like.dtype)


def _graph_of(outputs: Iterable[Any]) -> set[Any]:
    """The nodes of autograd's graph behind these results."""
    pending: list[Any] = [getattr(output, "grad_fn", None) for output in outputs]
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += (following for following, _ in node.next_functions)
    return nodes


def _is_handwritten(node: Any) -> bool:
    """Whether someone wrote this backward. Without one, autograd passes a launch by."""
    if isinstance(node, BackwardCFunction):
        return node._forward_cls is not _NoLeaf  # type: ignore[attr-defined]
    return type(node).__name__ == "CppFunction"


def _form(tensor: Tensor) -> str:
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{strides}"


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(": ")[:200]
