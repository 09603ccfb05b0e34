"""Listens to the calls of compiled graphs and to their launches, and records the chosen calls."""

from __future__ import annotations

import abc
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..base.devices import is_capturing
from ..base.memory_cap import main_device
from ..graph_check.backward import BackwardTap, Observed
from ..graph_check.checker import GraphChecker
from ..graphs.call import GraphCall
from ..graphs.stage import Stage
from ..session.state import Session
from ..trace.graph_outputs import labelled
from .recording import Recording

if TYPE_CHECKING:
    from ..kernel_check.checked_launch import CheckedLaunch
    from ..kernel_check.schedule import LaunchSchedule


class Observer(abc.ABC):
    """What `Session.observer` holds. It adds no exception to the user's program."""

    runs_custom_ops = False  # again, which a program that is only watched must not see

    def __init__(self, session: Session) -> None:
        self._session, self._settings = session, session.settings
        self._thread = threading.local()
        # By the sequence numbers of the autograd nodes that the call made. Their hooks own it.
        self._waiting: weakref.WeakValueDictionary[range, Recording] = weakref.WeakValueDictionary()
        self._built: dict[Hashable, Callable[..., Any]] = {}

    @abc.abstractmethod
    def begin(self, checker: GraphChecker) -> Recording | None:
        """None leaves this call unrecorded."""

    @abc.abstractmethod
    def ended(self, recording: Recording) -> None:
        """After its forward pass, and again after its backward."""

    def call(self, checker: GraphChecker, run: Callable[[], Any], args: Sequence[Any]) -> Any:
        if is_capturing() or (recording := self.begin(checker)) is None:
            return run()
        inputs, tap, first = {}, None, torch.autograd._get_sequence_nr()
        with recording.guarded(*Stage):
            inputs = checker.graph.bind(args)
            cap = self._settings.memory_cap(main_device(inputs.values()))
            recording.before(inputs, cap, custom_ops=self.runs_custom_ops)
            tap = BackwardTap(inputs) if torch.is_grad_enabled() else None
        outer, self._thread.recording = getattr(self._thread, "recording", None), recording
        try:
            with self._session.entered.logging(__name__, recording.new_log()):
                result = run()
        finally:
            self._thread.recording = outer
        with recording.guarded(Stage.CODE):
            values = labelled(result, inputs)
            numbers = range(first, torch.autograd._get_sequence_nr())
            listener = functools.partial(self._on_backward, recording, numbers)
            if tap and tap.attach(
                values, listener, functools.partial(self._log_backward, recording)
            ):
                self._waiting[numbers] = recording
            recording.after(values)
            self.ended(recording)
        return result

    def wants(self, schedule: LaunchSchedule) -> bool:
        """Whether the wrapper that is running belongs to a recorded call."""
        return self._recording(schedule) is not None

    def launched(
        self, schedule: LaunchSchedule, evidence: CheckedLaunch, wrong: Iterable[int] | None
    ) -> None:
        if recording := self._recording(schedule):
            with recording.guarded(Stage.CODE):
                recording.launches[_is_backward(schedule)].add(schedule, evidence, wrong)

    def build(self, checker: GraphChecker, call: GraphCall, stage: Stage) -> Callable[..., Any]:
        """The forward and the backward pass share a build, as do calls with like inputs."""
        key = checker, stage, tuple(map(_form, call.arguments.values()))
        if key not in self._built:
            self._built[key] = checker.compiler.build(call, stage).function
        return self._built[key]

    def _recording(self, schedule: LaunchSchedule) -> Recording | None:
        if not _is_backward(schedule):
            return getattr(self._thread, "recording", None)
        node = torch._C._current_autograd_node()
        number = -1 if node is None else node._sequence_nr()
        return next((found for made, found in self._waiting.items() if number in made), None)

    def _log_backward(self, recording: Recording, _: object) -> None:
        self._session.entered.log_backward(__name__, recording.new_log())

    def _on_backward(self, recording: Recording, numbers: range, observed: Observed) -> None:
        self._waiting.pop(numbers, None)
        self._session.entered.log_backward(__name__, None)
        with recording.guarded(*Stage):
            recording.after_backward(*observed.read())
        with recording.guarded(Stage.CODE):
            self.ended(recording)


def _is_backward(schedule: LaunchSchedule) -> bool:
    return schedule.graph.startswith("backward")


def _form(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return value  # type: ignore[no-any-return]
    # Dynamo passes a float as a tensor, and the compiler may specialize on it.
    return value.item() if value.is_cpu and not value.dim() else value.shape
