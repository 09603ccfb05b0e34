"""The dispatch mode that both checks record eager runs with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    _get_current_dispatch_mode_stack,
    set_is_in_mode_without_ignore_compile_internals,
)

from . import asserts, ops
from .modes import PrivateDraws, ThreadLocalMode


class OpCall(NamedTuple):
    """One call of an op that has a kernel of its own, and what the call is going to do."""

    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    written: list[Tensor]
    draws: bool


class Recorder(ThreadLocalMode, asserts.Guarding):
    """Breaks a function down into ATen calls, and runs them without harm to the user's program.

    Composite ops are decomposed, so that a function gives the same calls with and without autograd.
    Each remaining call goes to `record`, where a subclass writes it down and runs it by `execute`.
    The kernel check's subclass makes a `Tape` (`record.py`), and the graph check's a `Trace`
    (`graph_recorder.py`).
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.alarms: list[Tensor] = []  # 0-d flags, true where an operand was out of range
        self._draws = PrivateDraws()
        self._depth = 0

    def __enter__(self) -> Any:
        # This flag is thread-local. It fails Dynamo's guards, so that a compiled function that is
        # called from here runs eagerly, where its ops can be seen.
        set_is_in_mode_without_ignore_compile_internals(True)
        self._depth += 1
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._depth -= 1
        if not self._depth:
            outer = _get_current_dispatch_mode_stack()
            hidden = all(mode.ignore_compile_internals() for mode in outer)
            set_is_in_mode_without_ignore_compile_internals(not hidden)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if ops.is_composite(op):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        written, draws = ops.written_tensors(op, args, kwargs), ops.draws(op, args, kwargs)
        return self.record(OpCall(op, args, kwargs, written, draws))

    def record(self, call: OpCall) -> Any:
        """Writes the call down, and returns its result."""
        raise NotImplementedError

    def execute(self, call: OpCall) -> Any:
        """Runs the call, with private random numbers and with its operands forced into range.

        On a GPU a bad value is a device assert, which would end the user's job. The subclass reads
        `alarms` to learn of one, at a time when it can afford to wait for the device.
        """
        args, kwargs = asserts.guard(call.op, call.args, call.kwargs, self.alarms)
        if call.draws:
            return self._draws.run(call.op, args, kwargs)
        return call.op(*args, **kwargs)
