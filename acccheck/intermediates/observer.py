"""Listens to the calls of compiled graphs and to their launches, and records the chosen calls."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..base.memory_cap import main_device
from ..base.skips import SkipReason
from ..graph_check.backward import BackwardNode, BackwardPass
from ..graph_check.beside import CallListener
from ..graph_check.checker import GraphChecker
from ..graphs.call import GraphCall
from ..graphs.stage import Stage
from ..session.context import PassContext
from ..session.state import Session
from .recording import Recording

if TYPE_CHECKING:
    from ..kernel_check.checked_launch import CheckedLaunch
    from ..kernel_check.schedule import LaunchSchedule


class Observer(abc.ABC):
    """What `Session.observer` holds. It adds no exception to the user's program."""

    runs_custom_ops = False  # again, which a program that is only watched must not see

    def __init__(self, session: Session) -> None:
        self._session = session
        self._built: dict[Hashable, Callable[..., Any]] = {}

    @abc.abstractmethod
    def begin(self, checker: GraphChecker) -> Recording | None:
        """None leaves this call unrecorded."""

    @abc.abstractmethod
    def ended(self, recording: Recording) -> None:
        """After its forward pass, and again after its backward."""

    def listener(self, checker: GraphChecker) -> CallListener | None:
        recording = self.begin(checker)
        return _RecordedCall(self, self._session, recording) if recording else None

    def wants(self, schedule: LaunchSchedule) -> bool:
        """Whether the wrapper that is running belongs to a recorded call."""
        return self._session.context().recording is not None

    def launched(
        self, schedule: LaunchSchedule, evidence: CheckedLaunch, wrong: Iterable[int] | None
    ) -> None:
        if recording := (context := self._session.context()).recording:
            with recording.guarded(Stage.CODE):
                recording.launches[context.is_backward].add(schedule, evidence, wrong)

    def build(self, checker: GraphChecker, call: GraphCall, stage: Stage) -> Callable[..., Any]:
        """The forward and the backward pass share a build, as do calls with like inputs."""
        key = checker, stage, tuple(map(_form, call.arguments.values()))
        if key not in self._built:
            self._built[key] = checker.compiler.build(call, stage).function
        return self._built[key]


class _RecordedCall(CallListener):
    """Feeds a `Recording` with the forward pass of a call, and with its first backward."""

    def __init__(self, observer: Observer, session: Session, recording: Recording) -> None:
        self._observer, self._session = observer, session
        self._recording: Recording | None = recording
        self._tangents: dict[str, Tensor] | None = None

    def skipped(self, reason: SkipReason) -> None:
        if self._recording:
            self._recording.lack(reason, *Stage)

    def before(self, inputs: Mapping[str, Any], context: PassContext) -> None:
        if recording := self._recording:
            cap = self._session.settings.memory_cap(main_device(inputs.values()), held=True)
            recording.before(inputs, cap, custom_ops=self._observer.runs_custom_ops)
            self._listen(recording, context)

    def after(
        self, values: Mapping[str, Any], context: PassContext, node: BackwardNode | None
    ) -> None:
        if self._recording:
            self._recording.after(values)

    def before_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if self._recording:
            self._listen(self._recording, context)
            self._tangents = {k: v.clone() for k, v in backward.tangents().items()}

    def after_backward(self, backward: BackwardPass, context: PassContext) -> None:
        if self._recording and self._tangents is not None:
            self._recording.after_backward(self._tangents, backward.gradients())

    def end(self, context: PassContext, has_raised: bool) -> None:
        if (recording := self._recording) and not has_raised:
            with recording.guarded(Stage.CODE):
                self._observer.ended(recording)
        if context.is_backward:
            self._recording = self._tangents = None

    def _listen(self, recording: Recording, context: PassContext) -> None:
        context.recording, context.is_compared = recording, True
        if log := recording.new_log():
            context.logs.append(log)


def _form(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return value  # type: ignore[no-any-return]
    # Dynamo passes a float as a tensor, and the compiler may specialize on it.
    return value.item() if value.is_cpu and not value.dim() else value.shape
