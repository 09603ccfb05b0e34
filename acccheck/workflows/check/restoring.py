"""Undoes what a run changes outside its copies: random state, closures and globals."""

from __future__ import annotations

import contextlib
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType, FunctionType
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...base.contents import contents, global_names, is_users_class
from ...base.copies import has_memory, raw_bytes
from ...base.devices import is_in_use
from ...base.isolation import unobserved
from ...trace.ops import leaves, written_tensors


@contextlib.contextmanager
def same_random_numbers() -> Iterator[None]:
    states = random.getstate(), numpy.random.get_state()
    gpus = range(torch.accelerator.device_count()) if is_in_use() else ()
    kind = torch.accelerator.current_accelerator() or torch.device("cuda")
    try:
        with torch.random.fork_rng(list(gpus), device_type=kind.type):
            yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])


@contextlib.contextmanager
def same_python_state(roots: Mapping[str, Any]) -> Iterator[None]:
    """Puts back the closures, globals and containers that the user's code reaches from `roots`.

    Copying a function copies none of those.
    """
    own = {id(value) for _, value in contents(roots) if not isinstance(value, FunctionType)}
    reached = {id(v): v for _, v in contents(roots, into_code=True) if id(v) not in own}
    with contextlib.ExitStack() as stack:
        for value in reached.values():
            _save(value, stack.callback)
        yield


def _save(value: Any, later: Callable[..., object]) -> None:
    if isinstance(value, CellType):
        with contextlib.suppress(ValueError):  # it is empty
            later(setattr, value, "cell_contents", value.cell_contents)
    elif isinstance(value, FunctionType):
        later(value.__globals__.update, {n: value.__globals__[n] for n in global_names(value)})
    elif type(value) in (dict, OrderedDict, defaultdict, Counter, set):
        later(_refill, value, value.update, value.copy())
    elif type(value) in (list, deque):
        later(_refill, value, value.extend, value.copy())
    elif is_users_class(type(value)) and not isinstance(value, Tensor):
        _save(getattr(value, "__dict__", {}), later)


def _refill(container: Any, fill: Callable[[Any], None], saved: Any) -> None:
    container.clear()
    fill(saved)


class ExternalTensors(TorchDispatchMode):
    """Watches an eager run for tensors that are not among its copies, and can restore them.

    A model may write to a global or to a tensor in a closure, which copying the model does not
    protect. The mode saves such a storage before the first write to it, along with each tensor's
    `.grad` and version counter, so that every later run starts from the same state.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._inside: set[int] = set()  # storages
        self._met: dict[int, tuple[Tensor, Tensor | None, int]] = {}  # with .grad and version
        self._bytes: dict[int, tuple[Tensor, Tensor]] = {}

    def besides(self, tensors: Iterable[Any]) -> ExternalTensors:
        """Marks these tensors as the run's own, which need no restoring."""
        self._inside = set(map(_storage, filter(has_memory, tensors)))
        return self

    def restore(self) -> None:
        with unobserved():
            for memory, saved in self._bytes.values():
                memory.copy_(saved)
            for tensor, gradient, version in self._met.values():
                if tensor.is_leaf and tensor.grad is not gradient:
                    tensor.grad = gradient
                if tensor._version != version:
                    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [value for value in leaves((args, kwargs)) if _is_plain(value)]
        for tensor in given:
            if _storage(tensor) not in self._inside and not tensor.is_inference():
                gradient = tensor.grad if tensor.is_leaf else None
                self._met.setdefault(id(tensor), (tensor, gradient, tensor._version))
        if isinstance(op, torch._ops.OpOverload):
            for tensor in filter(_is_plain, written_tensors(op, args, kwargs)):
                self._save(tensor)
        result = op(*args, **kwargs)
        made = {_storage(value) for value in leaves(result) if _is_plain(value)}
        self._inside |= made.difference(map(_storage, given))
        return result

    def _save(self, tensor: Tensor) -> None:
        if (key := _storage(tensor)) not in self._inside and key not in self._bytes:
            with torch.inference_mode(False):
                memory = raw_bytes(tensor, 0, tensor.untyped_storage().nbytes())
                self._bytes[key] = memory, memory.clone()


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and has_memory(value)


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
