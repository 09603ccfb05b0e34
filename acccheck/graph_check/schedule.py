"""Which calls of a graph are compared with eager, and which of those wait for a backward."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ..base.devices import main_device
from ..base.isolation import unobserved
from ..base.locks import fork_safe_lock
from ..base.sampling import CountSampler, Novelty, TimeSampler
from ..base.skips import Reason, SkipReason
from ..graphs.call import GraphCall
from ..graphs.graph import GraphCopy
from ..report.records import Failure, GraphRecord
from ..session.state import Session
from ..settings import EVERY_CALL
from .comparing import CompiledGraph, EagerRuns, placement_of


class WaitingCall(Protocol):
    def abandon(self) -> None:
        """Frees its copies. Its backward pass then goes uncompared."""

    def look_at_merged(self) -> None:
        """Reports the outputs that came out as one object, if that has done harm by now."""


class WaitingCalls:
    """Keeps the memory that comparisons hold while the job runs within one allowance.

    A compared call keeps copies of its inputs and of some of its values until its backward pass.
    With a model that is compiled block by block, many would wait at once, just as the job's own
    memory reaches its peak. So only the latest call of each graph waits, and what all of them hold
    is taken off the allowance of the next comparison. They are held weakly: each belongs to its
    autograd node, and is freed with it.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._lock = session, fork_safe_lock()
        # For each call, the oldest first: its graph, and the bytes that it holds.
        self._calls: MutableMapping[WaitingCall, tuple[object, int]] = weakref.WeakKeyDictionary()
        # Those that wait to see what becomes of an output. Each belongs to that output.
        self.watching: weakref.WeakSet[WaitingCall] = weakref.WeakSet()
        session.on_close(self.look_at_merged)

    def look_at_merged(self) -> None:
        for call in list(self.watching):
            call.look_at_merged()

    @classmethod
    def of(cls, session: Session) -> WaitingCalls:
        return session.state_for(cls, lambda: cls(session))

    def capture(self, graph: GraphCopy, inputs: Mapping[str, Any]) -> GraphCall:
        """Copies the inputs of a call of this graph, within what is left of the allowance."""
        return GraphCall.capture(inputs, self.allowance(inputs), whole=graph.reads_beyond_views)

    def allowance(self, inputs: Mapping[str, Any]) -> int:
        """The bytes that a comparison may take now. Old calls give way until it is half the cap."""
        cap = self._session.settings.memory_cap(main_device(inputs.values()), held=True)
        with self._lock:
            calls = list(self._calls.items())
            held = sum(size for _, (_, size) in calls)
            for call, (_, size) in calls:
                if held > cap // 2 and self.take(call):
                    call.abandon()
                    held -= size
        return cap - held

    def make_way_for(self, graph: object) -> None:
        """Before a call of this graph is compared. ACCCHECK_STAGES=all lets every call wait."""
        if self._session.settings.stages == EVERY_CALL:
            return
        for call in self.calls_of(graph):
            if self.take(call):
                call.abandon()

    def add(self, call: WaitingCall, graph: object, size: int) -> None:
        with self._lock:
            self._calls[call] = graph, size

    def take(self, call: WaitingCall) -> bool:
        """Whether the call was still waiting. From here on no other thread abandons it."""
        with self._lock:
            return self._calls.pop(call, None) is not None

    def calls_of(self, graph: object) -> list[Any]:
        with self._lock:
            return [call for call, (own, _) in self._calls.items() if own is graph]


# A warm-up on zeros proves little, and an optimizer's state is still empty at its first call.
FIRST_CALLS, PERIOD = 3, 16
# Of each kind of novelty. A decoding loop has a new size at every call.
PATTERNS = 32
# Under a budget, so many calls are scanned for NaNs whatever it costs.
_SCANNED_CALLS = 16
# The parts of ACCCHECK_BUDGET that comparisons and scans may take. The kernels have the rest.
_COMPARING, _SCANNING = 1 / 4, 1 / 4
_OVER_BUDGET = SkipReason(Reason.BUDGET)
_RARE_OUTPUT = SkipReason(
    None,
    "only calls that were not compared had a gradient for that output. Set ACCCHECK_STAGES=all",
)


# The outputs that have a gradient in a backward pass, and whether its call has had one before.
BackwardKind = tuple[frozenset[str], bool]


@dataclass
class PassHistory:
    """What the calls so far have shown of one graph's forward pass, or of its backward pass."""

    name: str  # of the record that it gets if no wrapper stands for it
    wrapper: GraphRecord | None = None  # its record in the report
    lacking: frozenset[int] | None = None  # the nodes that no call has compared, if any was
    total: int = 0  # of the nodes that were to be compared
    is_widened: bool = False  # whether it has been compared in a wider type
    last_scan: Hashable = None  # which of its results were not finite


class CallSchedule:
    """Chooses which calls of one graph are compared with eager, and keeps what they have shown.

    The first calls are compared, and then at least one in `PERIOD`. So is a call that is new, since
    a compiled graph may be right for one and wrong for another: by its sizes and scalars, by how
    its inputs overlap, or by frozen weights that have changed. A backward pass is new by which
    outputs have a gradient. That shows only when it is too late to compare the call, so the next
    calls are compared until one of them has such a backward.

    Under ACCCHECK_BUDGET, each call after the first waits until the graph's own time has paid.

    All the threads that call the graph share its schedule.
    """

    def __init__(self, session: Session, subject: CompiledGraph) -> None:
        self.session, self.subject, self.record = session, subject, session.graph(subject.name)
        self.eager, self.waiting = EagerRuns(subject), WaitingCalls.of(session)
        self.forward = PassHistory(subject.name)
        self.backward = PassHistory(f"backward-{subject.name}")
        self.closed = False  # every later call would be skipped for the same reason
        self.has_failed = False
        self.wants_next_call = False
        self.failures: dict[Hashable, Failure] = {}  # under `Session.investigating`
        self._lock = fork_safe_lock()
        self._calls = CountSampler(FIRST_CALLS, PERIOD)
        budget = session.settings.budget or 0.0
        self._comparing, self._scanning = (TimeSampler(budget * s) for s in (_COMPARING, _SCANNING))
        # The seconds that calls must take before either is afforded, and those taken since `earn`.
        self._pause = self.unearned = 0.0
        self._scalars, self._magnitudes, self._overlaps = (Novelty(PATTERNS) for _ in range(3))
        self._scalar_names: list[str] | None = None
        self._frozen: Hashable = None
        # The kinds of backward pass that have happened, and for each that has not been compared
        # its call's place in the step, and the number of calls that may still be spent on it.
        self._kinds = Novelty(PATTERNS)
        self._wanted: dict[Hashable, tuple[int, int]] = {}
        self._step_start, self._step_has_ended = 1, False  # a backward pass ends a step
        # The outputs that have had a gradient, and those that had one in a compared pass.
        self._used: set[str] = set()
        self._covered: set[str] | None = None
        self._gaps: dict[str, GraphRecord] = {}

    def count_call(self, args: Sequence[Any]) -> tuple[int, bool]:
        """Gives the call's number, and whether to compare it."""
        number, settings = self.session.count_call(self.record), self.session.settings
        if self.closed:
            return number, False
        if self._step_has_ended:
            self._step_start, self._step_has_ended = number, False
        is_due = self._calls.takes() or settings.stages == EVERY_CALL
        is_first = self._calls.calls == 1
        if settings.budget is not None and not (is_first or self._comparing.affords()):
            return number, self._covered is None and self._wants_backward(number)
        is_new = self._is_new(self.subject.graph.bind(args))
        is_due = is_due or self.wants_next_call or self._wants_backward(number)
        self.wants_next_call = False
        return number, is_new or (is_due and not self.has_failed)

    def takes_a_scan(self) -> bool:
        if self.closed or self.has_failed:
            return False
        is_free = self.session.settings.budget is None or self._calls.calls <= _SCANNED_CALLS
        return is_free or self._scanning.affords()

    def earn(self, seconds: float) -> None:
        """For a call that was not compared."""
        samplers = self._comparing, self._scanning
        for sampler in samplers:
            sampler.earn(seconds + self.unearned)
        self.unearned = 0.0
        if self.session.settings.budget is not None and self._calls.calls > _SCANNED_CALLS:
            self._pause = min(sampler.seconds_to_earn() for sampler in samplers)

    def passes_over(self, session: Session | None) -> bool:
        """Counts a call of which the budget affords no check at all, if this is one.

        Most calls under a budget end here, so it must be quick. The caller adds the call's time to
        `unearned`.
        """
        if self.unearned >= self._pause or session is not self.session or self._wanted:
            return False
        context = session.context()
        # Inside another pass, a call needs a context of its own. Checkpointing's is not counted.
        if context.started or context.is_twin or torch._C._current_graph_task_id() != -1:
            return False
        session.count_call(self.record)
        return True

    def pay_for_comparison(self, number: int, seconds: float) -> None:
        if number > 1:
            self._comparing.pay(seconds)

    def pay_for_scan(self, seconds: float) -> None:
        if self._calls.calls > _SCANNED_CALLS:
            self._scanning.pay(seconds)

    def count_backward(self, number: int, kind: BackwardKind, is_compared: bool) -> None:
        """Notes a backward pass of this call.

        An output that has had one only in passes that were not compared is a gap in the run.
        """
        outputs, _ = kind
        with self._lock:
            if self._kinds.is_new(kind):
                self._wanted[kind] = number - self._step_start, PERIOD
            self._step_has_ended = True
            self._used |= outputs
            if is_compared:
                self._wanted.pop(kind, None)
                self._covered = (self._covered or set()) | outputs
            if self._covered is None or self.has_failed:
                return  # the backward's wrapper says that it has not been compared
            for label in self._covered & self._gaps.keys():
                # It keeps its own name: as a part of the graph, it would pass for the forward.
                self.session.cover(self._gaps.pop(label), "", None)
            for label in sorted(self._used - self._covered - self._gaps.keys()):
                name = f"the backward of {self.record.name} from {label}"
                gap = _RARE_OUTPUT if self.session.settings.budget is None else _OVER_BUDGET
                self._gaps[label] = self.session.expect(name, gap)

    def add_coverage(self, history: PassHistory, lacking: frozenset[int], total: int) -> float:
        """Takes the nodes that one call left out, and gives the share that calls have covered.

        While that share grows, the next call is compared too.
        """
        with self._lock:
            before = history.lacking
            if before is not None and history.total == total:
                lacking &= before
            self.wants_next_call |= 0 < len(lacking) < (total if before is None else len(before))
            history.lacking, history.total = lacking, total
            return 1 - len(lacking) / max(total, 1)

    def cover(self, history: PassHistory, gap: SkipReason | None, share: float = 0.0) -> None:
        """Tells the report whether a pass now counts as compared with eager."""
        if gap and not history.wrapper:
            history.wrapper = self.session.graph(history.name)
        if history.wrapper:
            self.session.cover(history.wrapper, self.subject.name, gap, share)

    def _wants_backward(self, number: int) -> bool:
        """Where blocks share a graph, only the one at that place may have such a backward."""
        if not (wanted := self._wanted):
            return False
        with self._lock:
            places = {place for place, _ in wanted.values()}
            if number - self._step_start not in places and self.waiting.calls_of(self):
                return False
            self._wanted = {k: (place, left - 1) for k, (place, left) in wanted.items() if left > 1}
        return True

    def _is_new(self, inputs: Mapping[str, Any]) -> bool:
        if self._scalar_names is None:
            self._scalar_names = [name for name, value in inputs.items() if _is_scalar(value)]
        is_new = False
        if not self._magnitudes.is_full:
            scalars = [_scalar(inputs[name]) for name in self._scalar_names]
            is_new |= self._scalars.is_new(repr(scalars))
            sizes = (value.bit_length() for value in scalars if isinstance(value, int))
            is_new |= self._magnitudes.is_new(tuple(sizes))
        by_offset = self.subject.graph.reads_beyond_views
        # Overlap matters only if some input is written, which the first call has yet to show.
        may_matter = by_offset or self.eager.written or self._calls.calls == 1
        if may_matter and not self._overlaps.is_full:
            is_new |= self._overlaps.is_new(placement_of(inputs, by_offset))
        if self.subject.compiler.freezes:
            known, self._frozen = self._frozen, _versions(inputs)
            is_new |= known != self._frozen and not self.has_failed
        return is_new


def _versions(inputs: Mapping[str, Any]) -> Hashable:
    parameters = (value for value in inputs.values() if isinstance(value, torch.nn.Parameter))
    return tuple(0 if value.is_inference() else value._version for value in parameters)


def _is_scalar(value: Any) -> bool:
    """Dynamo passes sizes and ints as they are, and a float as a float64 tensor on the CPU."""
    if type(value) is not Tensor:
        return isinstance(value, (int, float))
    return value.is_cpu and not value.dim() and value.dtype == torch.float64


def _scalar(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    with unobserved():
        return value.item()
