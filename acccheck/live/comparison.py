"""Compares one call of the user's own kernel, Function or custom op with its reference."""

from __future__ import annotations

import contextlib
import reprlib
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves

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
from ..graphs.call import autocast, autocast_now
from ..kernel_check.patterns import describe_mismatch
from ..reference.registry import HandwrittenJudge, Registration, find
from ..report.findings import Finding, Place
from ..report.records import FailureKind, KernelRecord
from ..session import activation
from ..session.state import LaunchChoice, Session
from ..trace.record import SizeLimits, TooLarge
from ..trials import call
from ..trials.call import INCOMING, FlatCall, Tensors

_Function = TypeVar("_Function", bound=Callable[..., Any])
# A call's positional arguments and its keywords, both by name. A kernel has only keywords.
Arguments = tuple[dict[str, Any], dict[str, Any]]

_OVERWRITTEN = " (overwritten; `overwrites=` allows that)"
# A value of the real call: its label in `FlatCall.values`, its name in the log, and the tensor.
_Actual = tuple[str, str, Tensor]

_RESULT = "result {}".format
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


@untraced
def begin(key: Hashable, bind: Callable[[], Arguments], backward: bool = False) -> LiveCall | None:
    """Saves what a call is about to get. None if it is not to be checked.

    `key` is that of its registration, if it has one. With `backward`, only that pass is checked.
    """
    if not (registration := find(key)) or not (session := activation.for_call()):
        return None
    is_ours = calling_thread() is not threading.current_thread()  # as in a graph's eager run
    if session.settings.mode == "check" and not is_ours and (may_listen() or is_capturing()):
        live = LiveCall(session, registration, backward)
        with live.guarded():
            return live if live.save(*bind()) else None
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
        self._autocast = autocast_now(filter(None, [torch.accelerator.current_accelerator()]))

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
        self._flat = call.FlatArguments(positional, keywords)
        self._given = {name: x for name, x in self._flat.leaves.items() if isinstance(x, Tensor)}
        self._flat.leaves |= dict.fromkeys(self._given)  # it outlives the forward pass
        if any(value.is_meta or is_fake(value) for value in self._given.values()):
            if self._is_backward:
                self._record()  # We never see a backward that is traced, so that is a gap.
            return False
        self._device = main_device(self._given.values())
        self._admit(list(self._given.values()))
        self._copies = _copied(self._given)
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
            self._conclude(self._compare_results, _labelled(tree_leaves(result)))

    def wait_for_backward(self, result: Any, node_type: type) -> Any:
        """Returns the call's autograd node, if its backward is to be checked."""
        self._is_backward, given, self._given = True, self._given, {}
        with self.guarded():
            nodes = [x.grad_fn for x in tree_leaves(result) if isinstance(x, Tensor) and x.grad_fn]
            if not nodes:
                return None
            if node_type not in map(type, nodes):
                raise Skip(Reason.GRADIENTS, "it writes to a view in place")
            size, waiting = bytes_to_copy(list(self._copies.values())), self._allowance.waiting
            if size + sum(waiting.values()) > self._session.settings.memory_cap("cpu"):
                raise Skip(Reason.MEMORY)
            self._devices = {name: tensor.device for name, tensor in given.items()}
            self._wanted = [name for name, tensor in given.items() if tensor.requires_grad]
            if self._device.type != "cpu":
                self._copies = _copied(self._copies, "cpu")
            waiting[self] = size
            self._record()  # a gap, until a backward pass has been seen
            return next(node for node in nodes if type(node) is node_type)
        return None

    @untraced
    def copy_tangents(self, args: Sequence[Any]) -> tuple[Tensors, Tensors] | None:
        """The incoming gradients and their copies. None if this backward is not to be checked."""
        if self in self._allowance.waiting and not self._session.is_closed:
            with self.guarded():
                tangents = {call.incoming_of(k): t for k, t in _labelled(tree_leaves(args)).items()}
                self._admit(list(tangents.values()))
                return tangents, _copied(tangents)
        return None

    @untraced
    def check_gradients(self, tangents: tuple[Tensors, Tensors] | None, returned: Any) -> None:
        if tangents:
            gradients = returned if isinstance(returned, (tuple, list)) else [returned]
            by_name = dict(zip(self._order, gradients, strict=False))
            self._conclude(self._compare_gradients, *tangents, by_name)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._copies = {}
            self._allowance.waiting.pop(self, None)

    def _conclude(self, compare: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        with self.guarded(), self._allowance.paying():
            isolated(lambda: compare(*args, **kwargs), [self._device])
        self._session.checkpoint()
        if self._session.settings.on_fail == "raise" and not _is_in_wrapper():
            self._session.raise_pending()

    def _run_reference(self, tensors: Tensors) -> dict[str, Any]:
        with autocast({} if self._is_kernel else self._autocast):
            results = tree_leaves(self._flat.apply(self._registration.run, tensors))
        return {_RESULT(at): value for at, value in enumerate(results)}

    def _rehearse(self, reference: FlatCall, tensors: Tensors) -> dict[str, bool]:
        """For each result of the reference, whether it is a tensor, and so is to be compared."""
        elements = self._session.settings.memory_cap(self._device) // _BYTES_PER_ELEMENT
        try:
            limits = SizeLimits(elements, elements)
            returned, tape = reference.rehearse(tensors, limits=limits, of_graph=True)
        except (TooLarge, MemoryError, torch.OutOfMemoryError):
            raise Skip(Reason.MEMORY) from None
        except Exception as error:
            reraise_interrupt(error)
            raise Skip(Reason.NO_REFERENCE, f"the one registered raised {error!r}") from None
        if tape.random:
            raise Skip(Reason.UNKNOWN_RNG, "the reference draws random numbers")
        return {label: isinstance(x, Tensor) for label, x in returned.results.items()}

    def _compare_results(self, results: Tensors) -> None:
        reference = FlatCall(self._run_reference)
        due = self._rehearse(reference, self._copies)
        if results.keys() - due.keys():
            raise Skip(Reason.NO_REFERENCE, "it has too few results; None leaves one unchecked")
        # A kernel has no results, though its reference may be `lambda: out.copy_(...)`.
        given, written = [k for k in due if results and due[k]], reference.written
        if not (given or written):
            raise Skip(Reason.NO_REFERENCE, "the one registered writes and returns no tensor")
        if not results.keys() >= set(given):
            raise Skip(Reason.NO_REFERENCE, "the one registered returns a tensor too many")
        is_single = list(results) == [_RESULT(0)]
        actual = [(label, "the result" if is_single else label, results[label]) for label in given]
        actual += [(call.after_call(name), name, self._given[name]) for name in written]
        shared = {storage_key(self._given[name]) for name in written}
        for name, tensor in self._given.items():
            if has_memory(tensor) and storage_key(tensor) not in shared:
                actual += self._overwritten(name, name, tensor, self._copies[name])
        self._judge(reference, self._copies, actual)

    def _compare_gradients(self, tangents: Tensors, copies: Tensors, gradients: Tensors) -> None:
        inputs = {name: copy.to(self._devices[name]) for name, copy in self._copies.items()}
        reference = FlatCall(self._run_reference)
        due = {call.incoming_of(k) for k, own in self._rehearse(reference, inputs).items() if own}
        if any(label not in due and copy.any() for label, copy in copies.items()):
            raise Skip(Reason.GRADIENTS, "one arrives at a result that the reference leaves out")
        reference.wanted = [name for name in self._wanted if name in gradients]
        if not reference.wanted:
            raise Skip(Reason.GRADIENTS, "the reference takes no argument that needs one")
        labels = {call.gradient_of(name): name for name in reference.wanted}
        actual = [(k, k, _conformed(gradients[name], inputs[name])) for k, name in labels.items()]
        for label, tangent in tangents.items():
            actual += self._overwritten(label, INCOMING, tangent, copies[label])
        self._judge(reference, {**inputs, **copies}, actual)

    def _overwritten(self, name: str, keyword: str, now: Tensor, before: Tensor) -> list[_Actual]:
        """A tensor that the reference leaves alone is compared only if the call has changed it."""
        is_fine = keyword in self._registration.overwrites or is_equal(now.detach(), before)
        return [] if is_fine else [(call.after_call(name), keyword + _OVERWRITTEN, now)]

    def _judge(self, reference: FlatCall, inputs: Tensors, actual: Sequence[_Actual]) -> None:
        def expected(*tensors: Tensor) -> list[Tensor]:
            given = dict(zip(inputs, tensors, strict=True))
            values = list(reference.values(given, [label for label, _, _ in actual]).values())
            if any(value is None for value in values):
                raise Skip(Reason.GRADIENTS, "the reference's results have none")
            return values

        settings, outputs = self._session.settings, [value.detach() for _, _, value in actual]
        options = settings.tolerance, settings.comparator, settings.max_memory
        verdict = HandwrittenJudge(expected, *options)(list(inputs.values()), outputs)
        if verdict.undecided:
            raise Skip(Reason.UNDECIDED, verdict.undecided)
        if verdict.passed:
            self._session.count_pass(self._record(), verdict.ill_conditioned)
            return
        names, differences = [], []
        for at, wrong in enumerate(verdict.mismatches):
            names.append(actual[wrong.output][1])
            pattern = describe_mismatch(verdict, at, outputs[wrong.output])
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
            pairs = (self._flat.leaves | self._copies).items()
            finding = Finding(
                name=record.name,
                id=record.id,
                invocation=record.launches,
                place=Place(record.source, backward=None if self._is_kernel else self._is_backward),
                notes=[f"Arguments: {', '.join(f'{name}={_brief(x)}' for name, x in pairs)}"],
                **facts,
            )
            session.publish(finding.as_failure())


def _labelled(results: Iterable[Any]) -> dict[str, Tensor]:
    return {_RESULT(at): value for at, value in enumerate(results) if isinstance(value, Tensor)}


def _copied(tensors: Tensors, device: str | None = None) -> dict[str, Tensor]:
    return dict(zip(tensors, copy_values(list(tensors.values()), device=device), strict=True))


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
    return call.tensor_form(value) if has_memory(value) else reprlib.repr(value)
