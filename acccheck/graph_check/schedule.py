"""Which calls of a graph are checked, and how much of the graph they have covered."""

from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Set
from typing import Any

import torch
from torch import Tensor

from ..base.isolation import unobserved
from ..base.locks import fork_safe_lock
from ..report.records import Failure, GraphRecord
from ..settings import Settings
from ..trace.graph_outputs import sharing_storage

# Of each kind. A decoding loop has a new size at every call, and must not be checked for ever.
PATTERNS = 8
# Calls whose inputs are kept for a backward pass, until one of them has one.
BACKWARD_ATTEMPTS = 16
# A scan for NaNs takes some 100 microseconds. Under a budget, it comes at each of the first calls,
# and then at most once in so many seconds.
_SCANNED_CALLS, _SCAN_PERIOD = 200, 0.02


class CallSchedule:
    """Chooses which calls of one graph get the whole-graph check, which costs an eager run.

    The first call does. So does one with new values of the scalar inputs, with inputs that overlap
    in a new way, or with frozen weights that have changed, since a compiled graph may be right for
    one and wrong for another. A warm-up on zeros proves little, and a fault may need a late
    position, so calls 2, 4, 8 and so on are checked too, as far as ACCCHECK_BUDGET allows. So is
    the next call while the share of the graph that has been compared still grows.

    Until a backward pass has been seen, the inputs of a few more calls of a small graph are kept in
    case one has it.

    All the threads that call the graph share it.
    """

    def __init__(self) -> None:
        self.closed = False  # no later call is to be checked
        self.has_failed = False
        self.widened: set[str] = set()  # the passes that have been compared in float32
        self.written: frozenset[str] = frozenset()  # overlap matters only if some input is written
        self.backward_attempts = 0  # left
        self.failures: dict[Hashable, Failure] = {}  # under `Session.investigating`
        self.wrappers: dict[str, GraphRecord] = {}  # forward and backward
        self.drawing_devices: set[torch.device] | None = None  # where the graph draws numbers
        self.undefined: frozenset[str] = frozenset()  # outputs that may hold anything
        self._oddities: Counter[Hashable] = Counter()
        self._lock = fork_safe_lock()
        self.calls = 0
        self._spare: Callable[[], Any] = lambda: None
        self._scalars: set[Hashable] = set()
        self._overlaps: set[Hashable] = set()
        self._scalar_names: list[str] | None = None
        self._frozen: Hashable = None
        self._next_periodic = 2
        self._is_growing = False
        self._lacking: dict[str, tuple[frozenset[int], int]] = {}  # by way: nodes, out of how many
        # In seconds: the unchecked calls, the checks after the first, and the latest check.
        self._earned = self._spent = self._cost = 0.0
        self._paying = 0
        self._next_scan = 0.0

    def count_call(self) -> int:
        with self._lock:
            self.calls += 1
            return self.calls

    def count_oddity(self, pattern: Hashable) -> int:
        """How often the results have had this pattern of NaNs and infinities, now included."""
        with self._lock:
            self._oddities[pattern] += 1
            return self._oddities[pattern]

    def takes_a_scan(self, settings: Settings) -> bool:
        if settings.budget is None or self.calls < _SCANNED_CALLS:
            return True
        if is_due := (now := time.perf_counter()) >= self._next_scan:
            self._next_scan = now + _SCAN_PERIOD
        return is_due

    def may_be_due(self, invocation: int, checker: Any, settings: Settings) -> bool:
        """False for most calls, without a look at their inputs."""
        return (
            self.backward_attempts > 0
            or self._is_later(invocation, settings)
            or checker.compiler.freezes
            or any(self._open_patterns(checker.graph.reads_beyond_views))
        )

    def _is_later(self, invocation: int, settings: Settings) -> bool:
        if self.has_failed or not (self._is_growing or invocation >= self._next_periodic):
            return False
        return settings.budget is None or settings.budget * self._earned >= self._spent + self._cost

    def _open_patterns(self, by_offset: bool) -> tuple[bool, bool]:
        """Whether a call may yet be new by its scalars, and by how its inputs overlap."""
        if self._scalar_names is None:
            return True, True
        return (
            bool(self._scalar_names) and len(self._scalars) < PATTERNS,
            (by_offset or bool(self.written)) and len(self._overlaps) < PATTERNS,
        )

    def is_due(
        self, invocation: int, inputs: Mapping[str, Any], checker: Any, settings: Settings
    ) -> bool:
        is_new = self._is_new(inputs, by_offset=checker.graph.reads_beyond_views)
        with self._lock:
            if checker.compiler.freezes:
                known, self._frozen = self._frozen, _versions(inputs)
                is_new |= known != self._frozen and not self.has_failed
            if not (is_new or self._is_later(invocation, settings)):
                return False
            self._is_growing = False
            if invocation >= self._next_periodic:
                self._next_periodic = 1 << invocation.bit_length()
            return True

    def earn(self, seconds: float) -> None:
        self._earned += seconds  # a race loses a little credit, and costs no lock at every call

    def pay(self, invocation: int, seconds: float) -> None:
        """For the forward or the backward pass of a checked call."""
        with self._lock:
            self._cost = seconds + (self._cost if invocation == self._paying else 0)
            self._paying = invocation
            self._spent += seconds if invocation > 1 else 0

    def lacking(self, way: str) -> frozenset[int] | None:
        """The nodes that no call has compared; None before the first."""
        return self._lacking[way][0] if way in self._lacking else None

    def add_coverage(self, way: str, lacking: frozenset[int], total: int) -> float:
        """Takes the nodes that one call left out, and gives the share that calls have covered."""
        with self._lock:
            before, count = self._lacking.get(way, (None, total))
            if before is not None and count == total:
                lacking &= before
            self._is_growing |= 0 < len(lacking) < (total if before is None else len(before))
            self._lacking[way] = lacking, total
            return 1 - len(lacking) / max(total, 1)

    def _is_new(self, inputs: Mapping[str, Any], *, by_offset: bool) -> bool:
        """Whether these inputs have a pattern that is to be checked. It then counts as seen.

        `by_offset` is for a graph that can tell where in its storage an input starts.
        """
        with self._lock:
            scalars, overlaps = self._open_patterns(by_offset)
            if self._scalar_names is None:
                self._scalar_names = [name for name, value in inputs.items() if _is_scalar(value)]
            names = self._scalar_names
            new = scalars and _add(self._scalars, tuple(_scalar_text(inputs[n]) for n in names))
            new |= overlaps and _add(self._overlaps, _overlap_pattern(inputs, by_offset))
            if new:
                self.backward_attempts = BACKWARD_ATTEMPTS
            return new

    def add_written(self, names: Set[str]) -> None:
        with self._lock:
            self.written = self.written.union(names)

    def start_waiting(self, spare: object | None) -> Any:
        """Counts a check that waits for a backward pass.

        One that was kept for nothing else is given as `spare`, and is held weakly. The earlier
        spare that it displaces is returned, if that is still alive.
        """
        with self._lock:
            self.backward_attempts = max(0, self.backward_attempts - 1)
            if spare is None:
                return None
            earlier, self._spare = self._spare(), weakref.ref(spare)
            return earlier

    def stop_waiting(self, *, for_good: bool = False) -> None:
        """Keeps no more inputs for a backward pass and, `for_good`, checks no later call."""
        with self._lock:
            self.backward_attempts = 0
            self.closed |= for_good


def _add(seen: set[Hashable], pattern: Hashable) -> bool:
    count = len(seen)
    seen.add(pattern)
    return len(seen) > count


def _versions(inputs: Mapping[str, Any]) -> Hashable:
    parameters = (value for value in inputs.values() if isinstance(value, torch.nn.Parameter))
    return tuple(0 if value.is_inference() else value._version for value in parameters)


def _is_scalar(value: Any) -> bool:
    """Dynamo passes sizes and ints as they are, and a float as a float64 tensor on the CPU."""
    if type(value) is not Tensor:
        return isinstance(value, (int, float))
    return value.is_cpu and not value.dim() and value.dtype == torch.float64


def _scalar_text(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    with unobserved():
        return repr(value.item())


def _overlap_pattern(inputs: Mapping[str, Any], by_offset: bool) -> Hashable:
    with torch._C.DisableTorchFunction():
        plain = {
            name: value
            for name, value in inputs.items()
            if type(value) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(value)
        }
        offsets = tuple(value.storage_offset() for value in plain.values()) if by_offset else ()
        # This runs on every call of a graph that writes to an input, and nearly always ends here.
        if len({value.untyped_storage().data_ptr() for value in plain.values()}) == len(plain):
            return offsets
        return offsets, tuple(
            tuple((name, plain[name].storage_offset()) for name in names)
            for names in sharing_storage(plain)
        )
