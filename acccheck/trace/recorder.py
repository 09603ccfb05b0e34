"""The dispatch mode that both checks record eager runs with, unnoticed by the user's threads.

acccheck runs references in the middle of the user's program. Saving a global, changing it and
restoring it is not safe there: whatever another thread did to it in between is lost. The modes
here avoid the two globals that recording would otherwise touch, which are torch's "in a dispatch
mode" flags and its default random generators.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch as dispatch
from torch.utils.weak import WeakIdKeyDictionary

from . import asserts, ops
from .graph_trace import NameRef


class ThreadLocalMode(dispatch.TorchDispatchMode):
    """A dispatch mode that only goes on its own thread's mode stack.

    `TorchDispatchMode` also sets process-wide flags on entry, and restores them on exit. When two
    threads overlap, the later one restores what the earlier one set, and the flags stay on.
    """

    def __init_subclass__(cls) -> None:
        # Inside a compiled function, Dynamo would otherwise try to compile the mode's own code.
        super().__init_subclass__()
        if handler := vars(cls).get("__torch_dispatch__"):
            skip = eval_frame._FrameAction.SKIP
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(handler.__code__, strategy)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way to skip it imports Dynamo, which takes seconds

    def __enter__(self) -> Any:
        dispatch._push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        dispatch._pop_mode(self.__dict__.get("_mode_key"))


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
    given = ops.leaves((args, kwargs))
    devices = [value for value in given if isinstance(value, torch.device)]
    devices += [value.device for value in given if isinstance(value, Tensor)]
    return devices[0] if devices else torch.device("cpu")


def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask


class Recorder(ThreadLocalMode, asserts.Guarding):
    """Breaks a function down into ATen calls, names their tensors, and runs them without harm.

    Composite ops are decomposed, so that a function gives the same calls with and without autograd.
    Each remaining call goes to `record`, where a subclass writes it down and runs it. It does so
    through `_draws`, and guards the operands, since on a GPU a bad one would end the user's job.
    A tensor is known by its memory and layout, so the recorder keeps none alive, and `x.detach()`
    has the name of `x`.

    The subclasses differ in what they are for. The verdict's makes a `Tape` (`record.py`). It
    must never wait for the device, and writes fused ops as formulas whose rounding can be followed.
    The graph check's makes a `Trace` (`graph_recorder.py`). It keeps the user's ops, since their
    results are what eager gives, and raises at the very op that eager would.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._draws = PrivateDraws()
        self._names: dict[tuple[Any, ...], Any] = {}  # by `_identity`
        self._storages: dict[int, tuple[int, object]] = {}  # by address
        self._without_storage = WeakIdKeyDictionary()  # the numbers of sparse and mkldnn tensors
        self._numbers = itertools.count()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Records `function(*args)`. Inside, `with self` records what stands for a single op."""
        # This flag is thread-local. It fails Dynamo's guards, so that a compiled function that is
        # called from here runs eagerly, where its ops can be seen.
        dispatch.set_is_in_mode_without_ignore_compile_internals(True)
        try:
            with self:
                return function(*args)
        finally:
            outer = dispatch._get_current_dispatch_mode_stack()
            hidden = all(mode.ignore_compile_internals() for mode in outer)
            dispatch.set_is_in_mode_without_ignore_compile_internals(not hidden)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not ops.is_composite(op):
            return self.record(op, args, kwargs or {})
        with self:
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs or {})

    def record(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Writes down one call of an op that has a kernel of its own, and returns its result."""
        raise NotImplementedError

    def name_of(self, tensor: Tensor) -> Any:
        name = self._names.get(self._identity(tensor))
        return self._name_unseen(tensor) if name is None else name

    def _name_unseen(self, tensor: Tensor) -> Any:
        """Names a tensor that is no input, and that no recorded op has made."""
        raise NotImplementedError

    def _refer(self, argument: Any) -> Any:
        return NameRef(self.name_of(argument)) if isinstance(argument, Tensor) else argument

    def _remember(self, tensor: Tensor, name: Any) -> int:
        """Gives the tensor this name from now on, and returns the number of its storage."""
        identity = self._identity(tensor)
        self._names[identity] = name
        return identity[0]

    def _identity(self, tensor: Tensor) -> tuple[Any, ...]:
        """It starts with the number of the storage. A sparse tensor counts as a storage itself."""
        if tensor.layout != torch.strided:
            if tensor not in self._without_storage:
                self._without_storage[tensor] = next(self._numbers)
            return (self._without_storage[tensor],)
        memory = tensor.untyped_storage()
        if (known := self._storages.get(memory._cdata)) is None:
            # A weak reference frees the data, yet keeps the address from being used again.
            known = self._storages[memory._cdata] = next(self._numbers), StorageWeakRef(memory)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return known[0], tensor.dtype, layout, tensor.is_conj(), tensor.is_neg()
