"""Compares one call of the user's own kernel, Function or custom op with its reference."""

from __future__ import annotations

import contextlib
import reprlib
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_unflatten

from ..base import launch_watch
from ..base.comparing import is_equal
from ..base.copies import bytes_to_copy, copy_values, has_memory, storage_key
from ..base.devices import is_capturing, main_device
from ..base.errors import OutOfBoundsError, calling_thread, reraise_interrupt
from ..base.guard import swallowed
from ..base.isolation import isolated, unobserved
from ..base.sampling import TimeSampler
from ..base.skips import Reason, Skip
from ..graph_check.beside import may_listen
from ..kernel_check.patterns import describe_mismatch
from ..reference.registry import HandwrittenJudge, Registration
from ..report.findings import Finding, Place
from ..report.records import FailureKind, KernelRecord
from ..session import activation
from ..session.state import LaunchChoice, Session
from ..trace.tape import Reference, SizeLimits, TooLarge, record

_Function = TypeVar("_Function", bound=Callable[..., Any])
# A call's positional arguments and its keywords, both by name. A kernel has only keywords.
Arguments = tuple[dict[str, Any], dict[str, Any]]

_INCOMING = "grad_output"
_OVERWRITTEN = " (overwritten; `overwrites=` allows that)"
# The verdict keeps a float64 replay of the reference's tensors, and their bounds beside it.
_BYTES_PER_ELEMENT = 16


def untraced(function: _Function, *, with_callees: bool = True) -> _Function:
    """After a graph break, Dynamo would try to compile whichever Python function is called next."""
    skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    strategy = eval_frame._FrameExecStrategy(skip, skip if with_callees else default)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


class _Allowance:
    """The time and the memory that all the live checks of one session share."""

    def __init__(self, budget: float | None) -> None:
        self.waiting: weakref.WeakKeyDictionary[LiveCall, int] = weakref.WeakKeyDictionary()
        self._sampler, self._since = TimeSampler(budget or 0.0), time.perf_counter()

    def affords(self) -> bool:
        now = time.perf_counter()
        self._sampler.earn(now - self._since)
        self._since = now
        return self._sampler.affords()

    @contextlib.contextmanager
    def paying(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._since = time.perf_counter()
            self._sampler.pay(self._since - started)


def begin(
    registration: Registration | None, bind: Callable[[], Arguments], *, backward_only: bool = False
) -> LiveCall | None:
    """Saves what a call is about to get. None if it is not to be checked."""
    session = registration and activation.for_call()
    is_ours = calling_thread() is not threading.current_thread()  # as in a graph's eager run
    if not (registration and session) or session.settings.mode != "check" or is_ours:
        return None
    if not (may_listen() or is_capturing()):
        return None
    call = LiveCall(session, registration, backward_only)
    with call.guarded():
        return call if call.save(*bind()) else None
    return None


class LiveCall:
    """One call that has a registered reference, from before its forward until after its backward.

    The reference runs on copies of the arguments, on a thread of our own. It is compared in what
    it returns, in the arguments that it takes, and in their gradients. Until the backward, the
    copies wait in the host's memory, and only the call's autograd node holds them.
    """

    def __init__(self, session: Session, registration: Registration, is_backward: bool) -> None:
        self._session, self._registration, self._is_backward = session, registration, is_backward
        self._allowance = session.state_for(LiveCall, lambda: _Allowance(session.settings.budget))
        self._watch: launch_watch.LaunchWatch | None = None
        self._autocast: dict[str, Any] = {}
        for kind in ("cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")):
            if torch.is_autocast_enabled(kind):
                self._autocast[kind] = torch.get_autocast_dtype(kind)

    def _record(self) -> KernelRecord:
        name = self._registration.name + (" (backward)" if self._is_backward else "")
        return self._session.own_kernel(name, self._registration.source)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """For our work, which the job's modes must not see. An exception in it becomes a skip."""
        try:
            with unobserved():
                yield
        except Exception as error:
            reason = swallowed(f"checking {self._registration.name}", error)
            self._session.skip(self._record(), reason)

    def save(self, positional: dict[str, Any], keywords: dict[str, Any]) -> bool:
        """Copies the arguments that the reference takes. False if the call is only being traced."""
        self._is_kernel, self._order = not positional, list(positional)
        names, arguments = self._registration.parameters(), positional | keywords
        if self._is_kernel or (names is not None and set(names) <= set(arguments)):
            positional, keywords = {}, self._registration.taken(arguments)
        elif names is not None:
            positional = dict(list(positional.items())[: len(names)])
        paths, self._spec = tree_flatten_with_path((positional, keywords))
        self._names = [f"{path[1].key}{keystr(path[2:])}" for path, _ in paths]  # type: ignore[attr-defined]
        self._given = [value for _, value in paths]
        tensors = [value for value in self._given if isinstance(value, Tensor)]
        if any(value.is_meta or is_fake(value) for value in tensors):
            if self._is_backward:
                self._record()  # We never see a backward that is traced, so that is a gap.
            return False
        self._device = main_device(tensors)
        self._admit(tensors)
        self._copies = copy_values(self._given)
        return True

    def _admit(self, tensors: Sequence[Tensor]) -> None:
        settings = self._session.settings
        if not settings.kernels.matches(self._registration.name):
            raise Skip(Reason.FILTERED)
        if is_capturing():
            raise Skip(Reason.CAPTURE)
        is_due = settings.budget is None or not self._record().checked or self._allowance.affords()
        if not is_due or self._session.context().launches is LaunchChoice.NONE:
            raise Skip(Reason.BUDGET)
        if not all(map(_is_plain, tensors)):
            raise Skip(Reason.NO_REFERENCE, "a tensor is of a subclass, or under vmap")
        if 2 * bytes_to_copy(tensors) > settings.memory_cap(self._device):
            raise Skip(Reason.MEMORY)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Has the interpreter look for races, unless another checker has asked it already."""
        self._watch = None if launch_watch.current() else launch_watch.LaunchWatch()
        try:
            with self._watch or contextlib.nullcontext():
                yield
        except OutOfBoundsError as error:
            with self.guarded():
                self._fail(kind=FailureKind.STRAY_ACCESS, what=str(error))
            raise

    @untraced
    def check_results(self, result: Any) -> None:
        if self._watch and self._watch.race:
            self._conclude(self._fail, kind=FailureKind.RACE, what=str(self._watch.race))
        else:
            self._conclude(self._compare_results, tree_leaves(result))

    def wait_for_backward(self, result: Any, node_type: type) -> Any:
        """Returns the call's autograd node, if its backward is to be checked."""
        self._is_backward, given, self._given = True, self._given, []
        with self.guarded():
            tensors = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
            nodes = [value.grad_fn for value in tensors if type(value.grad_fn) is node_type]
            if not any(value.grad_fn for value in tensors):
                return None
            if not nodes:
                raise Skip(Reason.GRADIENTS, "it writes to a view in place")
            size, waiting = bytes_to_copy(self._copies), self._allowance.waiting
            if size + sum(waiting.values()) > self._session.settings.memory_cap("cpu"):
                raise Skip(Reason.MEMORY)
            self._devices = [getattr(value, "device", None) for value in given]
            self._wanted = [at for at, x in enumerate(given) if getattr(x, "requires_grad", False)]
            if self._device.type != "cpu":
                self._copies = copy_values(self._copies, device="cpu")
            waiting[self] = size
            self._record()  # a gap, until a backward pass has been seen
            return nodes[0]
        return None

    @untraced
    def copy_tangents(self, args: Sequence[Any]) -> tuple[list[Any], list[Any]] | None:
        """The incoming gradients and their copies. None if this backward is not to be checked."""
        if self._copies and not self._session.is_closed:
            with self.guarded():
                tangents = tree_leaves(args)
                self._admit([tangent for tangent in tangents if tangent is not None])
                return tangents, copy_values(tangents)
        return None

    @untraced
    def check_gradients(self, tangents: tuple[list[Any], list[Any]] | None, returned: Any) -> None:
        if tangents:
            gradients = returned if isinstance(returned, (tuple, list)) else [returned]
            by_name = dict(zip(self._order, gradients, strict=False))
            self._conclude(self._compare_gradients, *tangents, by_name)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._copies = []
            self._allowance.waiting.pop(self, None)

    def _conclude(self, compare: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with self.guarded(), self._allowance.paying():
            isolated(lambda: compare(*args, **kwargs), [self._device])
        self._session.checkpoint()
        if self._session.settings.on_fail == "raise" and not _is_in_wrapper():
            self._session.raise_pending()

    def _run(self, values: Sequence[Any], written: Collection[int] = ()) -> tuple[Any, Any]:
        """The reference's results, and its arguments afterwards. It gets clones of `written`."""
        values = [value.clone() if at in written else value for at, value in enumerate(values)]
        positional, keywords = tree_unflatten(values, self._spec)
        with contextlib.ExitStack() as stack:
            for kind, dtype in () if self._is_kernel else self._autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            result = self._registration.run(*positional.values(), **keywords)
        return tree_leaves(result), values

    def _rehearse(self, values: Sequence[Any], count: int) -> tuple[list[int], list[int]]:
        """Which of the `count` results the reference gives, and which arguments it writes."""
        scratch, results = copy_values(values), []
        versions = {at: x._version for at, x in enumerate(scratch) if isinstance(x, Tensor)}

        def run(*given: Any) -> list[Tensor]:
            results.extend(self._run(given)[0])
            return []

        elements = self._session.settings.memory_cap(self._device) // _BYTES_PER_ELEMENT
        try:
            _, tape = record(run, scratch, SizeLimits(elements, elements), of_graph=True)
        except TooLarge:
            raise Skip(Reason.MEMORY) from None
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            reraise_interrupt(error)
            raise Skip(Reason.NO_REFERENCE, f"the one registered raised {error!r}") from None
        if tape.random:
            raise Skip(Reason.UNKNOWN_RNG, "the reference draws random numbers")
        if len(results) < count:
            raise Skip(Reason.NO_REFERENCE, "it has too few results; None leaves one unchecked")
        given = [at for at, value in enumerate(results) if isinstance(value, Tensor)]
        return given, [at for at in versions if scratch[at]._version != versions[at]]

    def _compare_results(self, results: list[Any]) -> None:
        count = max((at + 1 for at, x in enumerate(results) if isinstance(x, Tensor)), default=0)
        given, written = self._rehearse(self._copies, count)
        given = given if count else []  # as when a kernel's reference is `lambda: out.copy_(...)`
        if not (given or written):
            raise Skip(Reason.NO_REFERENCE, "the one registered writes and returns no tensor")
        if not all(at < count and isinstance(results[at], Tensor) for at in given):
            raise Skip(Reason.NO_REFERENCE, "the one registered returns a tensor too many")
        shared = {storage_key(self._given[at]) for at in written}
        changed = [
            at
            for at, value in enumerate(self._given)
            if has_memory(value) and storage_key(value) not in shared
            if self._names[at] not in self._registration.overwrites
            if not is_equal(value.detach(), self._copies[at])
        ]

        def reference(*values: Any) -> list[Tensor]:
            expected, values = self._run(values, written)
            return [expected[at] for at in given] + [values[at] for at in written + changed]

        labels = ["the result" if count == 1 else f"result {at}" for at in given]
        labels += [self._names[at] for at in written]
        labels += [self._names[at] + _OVERWRITTEN for at in changed]
        actual = [results[at] for at in given] + [self._given[at] for at in written + changed]
        self._judge(reference, self._copies, actual, labels)

    def _compare_gradients(
        self, tangents: list[Any], copies: list[Any], gradients: dict[str, Any]
    ) -> None:
        pairs = zip(self._copies, self._devices, strict=True)
        inputs = [
            value.to(device) if isinstance(value, Tensor) else value for value, device in pairs
        ]
        given, written = self._rehearse(inputs, 0)
        arrived = [at for at, tangent in enumerate(copies) if tangent is not None]
        if any(copies[at].any() for at in arrived if at not in given):
            raise Skip(Reason.GRADIENTS, "one arrives at a result that the reference leaves out")
        wanted = [at for at in self._wanted if self._names[at] in gradients]
        if not wanted:
            raise Skip(Reason.GRADIENTS, "the reference takes no argument that needs one")
        may_change = _INCOMING in self._registration.overwrites
        changed = [at for at in arrived if not (may_change or is_equal(tangents[at], copies[at]))]

        def reference(*values: Any) -> list[Tensor]:
            leaves, incoming = list(values[: len(inputs)]), values[len(inputs) :]
            with torch.enable_grad():
                for at in wanted:
                    leaves[at] = leaves[at].detach().requires_grad_()
                results = self._run(leaves, written)[0]
            ends = [at for at in arrived if at in given and results[at].requires_grad]
            if not ends:
                raise Skip(Reason.GRADIENTS, "the reference's results have none")
            found = torch.autograd.grad(
                [results[at] for at in ends],
                [leaves[at] for at in wanted],
                [incoming[at] for at in ends],
                materialize_grads=True,
            )
            return [*found, *(incoming[at] for at in changed)]

        actual = [_conformed(gradients[self._names[at]], inputs[at]) for at in wanted]
        labels = [f"the gradient of {self._names[at]}" for at in wanted]
        labels += [_INCOMING + _OVERWRITTEN] * len(changed)
        actual += [tangents[at] for at in changed]
        self._judge(reference, [*inputs, *copies], actual, labels)

    def _judge(
        self, reference: Reference, inputs: list[Any], actual: list[Tensor], labels: list[str]
    ) -> None:
        settings, actual = self._session.settings, [value.detach() for value in actual]
        judge = HandwrittenJudge(
            reference, settings.tolerance, settings.comparator, settings.max_memory
        )
        verdict = judge(inputs, actual)
        if verdict.undecided:
            raise Skip(Reason.UNDECIDED, verdict.undecided)
        if verdict.passed:
            self._session.count_pass(self._record(), verdict.ill_conditioned)
            return
        names, differences = [], []
        for at, wrong in enumerate(verdict.mismatches):
            names.append(labels[wrong.output])
            pattern = describe_mismatch(verdict, at, actual[wrong.output])
            differences.append(f"Wrong in {names[-1]}: {pattern}.")
        kind, mismatches = FailureKind.HANDWRITTEN, verdict.mismatches
        self._fail(kind=kind, mismatches=mismatches, labels=names, differences=differences)

    def _fail(self, **facts: Any) -> None:
        session, record = self._session, self._record()
        with session.investigating():
            session.count_failed(record)
            if earlier := [each for each in session.report.failures if each.id == record.id]:
                session.repeat(earlier[0])
                return
            pairs = zip(self._names, self._copies, strict=True)
            finding = Finding(
                name=record.name,
                id=record.id,
                invocation=record.launches,
                place=Place(record.source, backward=None if self._is_kernel else self._is_backward),
                notes=[f"Arguments: {', '.join(f'{name}={_brief(x)}' for name, x in pairs)}"],
                **facts,
            )
            session.publish(finding.as_failure())


def _is_in_wrapper() -> bool:
    """A compiled graph raises once it has returned, or other ranks would hang in a collective."""
    return any("_acccheck_enter" in frame.f_globals for frame, _ in traceback.walk_stack(None))


def _is_plain(tensor: Tensor) -> bool:
    functorch = torch._C._functorch
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (
        functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor)
    )


def _conformed(gradient: Tensor | None, argument: Tensor) -> Tensor:
    """The gradient as autograd will pass it on."""
    if gradient is None:
        return torch.zeros_like(argument)
    return gradient.detach().sum_to_size(argument.shape).to(argument.dtype)


def _brief(value: Any) -> str:
    if not has_memory(value):
        return reprlib.repr(value)
    strides = "" if value.is_contiguous() else f" with strides {value.stride()}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
