"""The plain replay: runs a reference as it is, and tapes the ops that it executes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

from . import foreach, indices, ops, rules
from .compare import any_set
from .ops import Kind
from .tape import DRAW, Ref, Step, Tape, Value, map_leaves, tensors_in

Reference = Callable[..., Sequence[Tensor]]

# A `torch.tensor(...)` up to this size is kept as a list, so that the tape holds no tensor.
_LITERAL_ELEMENTS = 256


def record(reference: Reference, inputs: Sequence[Any]) -> tuple[tuple[Tensor, ...], Tape]:
    """The reference's outputs and its tape. Raises IndexError if it used an index out of range."""
    recorder = _Recorder(inputs)
    try:
        with recorder:
            outputs = tuple(reference(*inputs))
    finally:
        for device, state in recorder.random_states.items():
            _generator(device).set_state(state)
    if any_set(recorder.alarms):
        raise IndexError("the reference uses an index that is out of range")
    recorder.tape.finish(tuple(recorder.slot_of(output) for output in outputs))
    return tuple(output.detach() for output in outputs), recorder.tape


def draw(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """``function(*args)``, which reproduces a kernel's random numbers, as one exact step.

    Replays call it again and never look inside. Its tensors must be among ``args``.
    """
    recorder = _get_current_dispatch_mode()
    if not isinstance(recorder, _Recorder):
        return function(*args)
    with _disable_current_modes():
        result = function(*args)
        recorder.append_draw(functools.partial(draw, function), args, result)
    return result


class _Recorder(TorchDispatchMode):
    """Knows a tensor by its memory and layout, so that it keeps none alive."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op imports Dynamo, which takes seconds

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.tape = Tape()
        self.alarms: list[Tensor] = []
        self.random_states: dict[torch.device, Tensor] = {}
        self._slots: dict[tuple[Any, ...], int] = {}
        self._storages: dict[int, tuple[int, object]] = {}
        for position, given in enumerate(inputs):
            if isinstance(given, Tensor):
                self.tape.inputs[self._add(given)] = position

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(op):  # as in inference mode, where nothing has decomposed it
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if foreach.plain_op(op):
            with self:
                return foreach.unrolled(op, args, kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            self._append_literal(args[0])
            return args[0]
        step = self._describe(op, args, kwargs)
        if ops.has_tag(op, torch.Tag.nondeterministic_seeded):
            return self._run_seeded(step, args, kwargs)
        result = op(*indices.guard(op, args, self.alarms), **kwargs)
        if step.kind is Kind.EMPTY and not result.is_floating_point():
            result.zero_()  # it may serve as an index
        self._append(step, result, args, kwargs)
        return result

    def slot_of(self, tensor: Tensor) -> int:
        slot = self._slots.get(self._identify(tensor)[0])
        if slot is None:
            slot = self._add(tensor)
            self.tape.constants[slot] = tensor
            self.tape.reusable = False
        return slot

    def append_draw(self, function: Any, args: Any, result: Tensor) -> None:
        arguments, _, reads = self._refer(args, {})
        slots = (self._add(result),)
        index = len(self.tape.steps)
        self.tape.append(Step(index, function, DRAW, Kind.MOVE, arguments, {}, reads, (), slots))

    def _describe(self, op: Any, args: Any, kwargs: Any) -> Step:
        arguments = self._refer(args, kwargs)
        writes = tuple(self.slot_of(tensor) for tensor in _written(op, args, kwargs))
        name, kind = ops.base_name(op), rules.classify(op, args, kwargs)
        return Step(len(self.tape.steps), op, name, kind, *arguments, writes, ())

    def _refer(self, args: Any, kwargs: Any) -> tuple[Any, Any, tuple[int, ...]]:
        """The arguments with references in place of their tensors, and the slots of those."""
        reads: dict[int, None] = {}

        def refer(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            slot = self.slot_of(leaf)
            reads[slot] = None
            return Ref(slot)

        return map_leaves(args, refer), map_leaves(kwargs, refer), tuple(reads)

    def _append(self, step: Step, result: Any, args: Any, kwargs: Any) -> None:
        written = _written(step.op, args, kwargs) if step.writes else []
        step.results = tuple(self._add(tensor) for tensor in results_of(result, written))
        if _depends_on_data(step, self.tape):
            self.tape.reusable = False
        if step.results:
            self.tape.append(step)

    def _append_literal(self, tensor: Tensor) -> None:
        make: Callable[[], Tensor]
        if 0 < tensor.numel() <= _LITERAL_ELEMENTS:
            options = {"dtype": tensor.dtype, "device": tensor.device}
            make = functools.partial(torch.tensor, tensor.tolist(), **options)  # type: ignore[arg-type]
        else:
            make, self.tape.reusable = tensor.clone().clone, False
        slots = (self._add(tensor),)
        self.tape.append(Step(len(self.tape.steps), make, "", Kind.MOVE, (), {}, (), (), slots))

    def _run_seeded(self, step: Step, args: Any, kwargs: Any) -> Any:
        """Run an op that may draw random numbers. If it does, replays get the same as literals."""
        device = kwargs.get("device") or next(tensors_in(args), torch.empty(0, device="cpu")).device
        generator = _generator(device)
        before = generator.get_state()
        self.random_states.setdefault(device, before)
        result = step.op(*args, **kwargs)
        if kwargs.get("generator") is None and torch.equal(before, generator.get_state()):
            self._append(step, result, args, kwargs)
            return result
        self.tape.random, self.tape.reusable = True, False
        for tensor in tensors_in(result):
            if step.writes:
                copy = (tensor, tensor.clone())
                self._append(
                    self._describe(torch.ops.aten.copy_.default, copy, {}), tensor, copy, {}
                )
            else:
                self._append_literal(tensor)
        return result

    def _add(self, tensor: Tensor) -> int:
        key, storage = self._identify(tensor)
        stride = tensor.stride() if tensor.layout == torch.strided else None
        self.tape.reusable &= stride is not None
        entries = tensor._values().numel() if tensor.is_sparse else None
        value = Value(tensor.dtype, tensor.shape, stride, tensor.device, storage, entries)
        self.tape.values.append(value)
        self._slots[key] = len(self.tape.values) - 1
        return self._slots[key]

    def _identify(self, tensor: Tensor) -> tuple[tuple[Any, ...], int]:
        memory = tensor.untyped_storage() if tensor.layout == torch.strided else None
        address = tensor._cdata if memory is None else memory._cdata
        if address not in self._storages:
            # A weak reference frees the data, yet keeps the address from being used again.
            keep = tensor if memory is None else StorageWeakRef(memory)
            self._storages[address] = (len(self._storages), keep)
        storage = self._storages[address][0]
        if memory is None:
            return (storage,), storage
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return (storage, tensor.dtype, layout, tensor.is_conj(), tensor.is_neg()), storage


def results_of(result: Any, written: Sequence[Tensor]) -> list[Tensor]:
    """What a call gave: the new tensors that it returned, then those that it overwrote."""
    fresh = [t for t in tensors_in(result) if not any(t is target for target in written)]
    return [*fresh, *written]


def _written(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    names = ops.written_names(op, args, kwargs)
    return list(tensors_in([ops.argument(op, args, kwargs, name) for name in names]))


def _depends_on_data(step: Step, tape: Tape) -> bool:
    if step.name == "index":
        return any(tape.values[slot].dtype in (torch.bool, torch.uint8) for slot in step.reads[1:])
    return (
        not isinstance(step.op, torch._ops.OpOverload)
        or ops.has_tag(step.op, torch.Tag.data_dependent_output)
        or ops.has_tag(step.op, torch.Tag.dynamic_output_shape)
    )


@functools.lru_cache(maxsize=4096)
def _is_composite(op: Any) -> bool:
    if not isinstance(op, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(op.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    own = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return has("CompositeImplicitAutograd") and not any(map(has, own))


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    module = torch.get_device_module(device)
    return module.default_generators[
        module.current_device() if device.index is None else device.index
    ]
