"""Dispatch modes that the user's other threads cannot notice.

acccheck runs references in the middle of the user's program. Saving a global, changing it and
restoring it is not safe there: whatever another thread did to it in between is lost. The modes
here avoid the two globals that recording would otherwise touch, which are torch's "in a dispatch
mode" flags and its default random generators.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from . import ops


class ThreadLocalMode(TorchDispatchMode):
    """A dispatch mode that only goes on its own thread's mode stack.

    `TorchDispatchMode` also sets process-wide flags on entry, and restores them on exit. When two
    threads overlap, the later one restores what the earlier one set, and the flags stay on.
    """

    def __init_subclass__(cls) -> None:
        # Inside a compiled function, Dynamo would otherwise try to compile the mode's own code.
        super().__init_subclass__()
        if dispatch := vars(cls).get("__torch_dispatch__"):
            skip = eval_frame._FrameAction.SKIP
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(dispatch.__code__, strategy)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way to skip it imports Dynamo, which takes seconds

    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _pop_mode(self.__dict__.get("_mode_key"))


class ThreadLocalFakeMode(FakeTensorMode, ThreadLocalMode):
    """A `FakeTensorMode` that leaves the process-wide flags alone, as `ThreadLocalMode` does."""


class PrivateDraws(ThreadLocalMode):
    """Runs random ops on clones of the default generators, which therefore never move.

    Each device's generator is cloned at its first draw, so the numbers are those that a plain run
    would have got at that moment. Dropout is the exception, since its fused kernels take no
    generator: `native_dropout` gets another mask, and attention runs without any. Nothing compares
    a value that depends on a draw with the compiled one.

    It can be entered as a mode, or given single calls through `run`.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not ops.draws(op, args, kwargs) or (device := _device(args, kwargs)).type == "meta":
            return op(*args, **kwargs)
        if ops.takes(op, "generator"):
            own = ops.argument(op, args, kwargs, "generator") or self._generator(device)
            args, kwargs = ops.with_argument(op, args, kwargs, "generator", own)
            return op(*args, **kwargs)
        if ops.takes(op, "dropout_p"):
            args, kwargs = ops.with_argument(op, args, kwargs, "dropout_p", 0.0)
            return op(*args, **kwargs)
        if ops.base_name(op) == "inductor_rand_eager_offsets":
            # On a GPU it advances the default generator directly. On a CPU it gives zeros.
            return op(args[0], torch.device("cpu")).to(device)
        with self:
            if op is torch.ops.aten.native_dropout.default:
                return _dropout(*args[:2])
            # The kernel of `rand` and the like calls an op that does take a generator.
            key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
            return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)

    def _generator(self, device: torch.device) -> torch.Generator:
        default = torch.default_generator
        if device.type != "cpu":
            module = torch.get_device_module(device)
            current = module.current_device()  # also initializes the generators
            default = module.default_generators[current if device.index is None else device.index]
        if default.device not in self._generators:
            self._generators[default.device] = default.clone_state()
        return self._generators[default.device]


def _device(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device:
    """Where a random op makes its result: the device that it is told, or that of a tensor."""
    given = ops.leaves((args, dict(kwargs)))
    devices = [value for value in given if isinstance(value, torch.device)]
    devices += [value.device for value in given if isinstance(value, Tensor)]
    return devices[0] if devices else torch.device("cpu")


def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask
