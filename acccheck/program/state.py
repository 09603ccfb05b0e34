"""The state that a compiled function can reach, as a digest for each path that leads into it."""

from __future__ import annotations

import contextlib
import enum
import inspect
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..base.contents import Children, contents, fact, is_users_class, is_users_file
from ..base.isolation import unobserved
from ..base.skips import Skip, SkipReason
from ..trace.graph_outputs import overlaps
from ..trace.subclasses import awaited, flattened, is_wrapper
from .digests import Digest, digest, is_tensor

# How the paths begin that are about a tensor, and lead to no object.
GRADIENT, TANGENT, ALIASING = "the gradient of ", "the tangent of ", "the memory of "
# On what `torch.compile` returned, this attribute holds what it was given.
UNCOMPILED = "_acccheck_uncompiled"

# Their objects describe how code is compiled, which differs from run to run.
_COMPILERS = ("torch._dynamo", "torch._inductor", "torch._functorch", "triton.", "acccheck.")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_LONGEST_TEXT = 2000


class State:
    """All that the roots reach at one moment: tensors, Python values, and which tensors alias.

    It holds the user's tensors, so only its `digests` may be kept.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.digests: dict[str, Digest] = {}
        self.tensors: dict[str, Tensor] = {}  # each under the first path to it
        self._paths: dict[int, str] = {}
        self._parts: dict[str, Tensor] = {}
        with torch._C.DisableTorchFunction():
            for path, value in contents(roots, into_code=True, amend=_amended):
                self._add(path, value)
            with unobserved():
                for first, second in overlaps(self._parts):
                    self.digests.setdefault(ALIASING + second, f"shared with {first}")

    def _add(self, path: str, value: Any) -> None:
        if isinstance(value, numpy.generic):
            value = value.item()
        if isinstance(value, Tensor):
            self._add_tensor(path, awaited(value))
        elif isinstance(value, numpy.ndarray) and value.dtype.char in "?bBhHiIlLqQefdFD":
            copy = value.astype(value.dtype.newbyteorder("="), order="C", subok=False)
            self.digests |= digests_of(path, torch.from_numpy(copy))
        elif isinstance(value, float):
            self.digests[path] = float(value)
        elif (text := value if isinstance(value, enum.Enum) else fact(value)) is not None:
            if len(text := str(text)) > _LONGEST_TEXT:
                text = f"{text[:200]}... ({zlib.crc32(text.encode(errors='replace')):x})"
            self.digests[path] = text
        if is_users_class(type(value)) and not isinstance(value, Tensor):
            self.digests[f"the class of {path}"] = type(value).__name__

    def _add_tensor(self, path: str, tensor: Tensor) -> None:
        if (first := self._paths.setdefault(id(tensor), path)) != path:
            self.digests[ALIASING + path] = f"that of the very tensor {first}"
            self.digests |= {path: self.digests[first]} if first in self.digests else {}
            return
        if torch.nn.parameter.is_lazy(tensor):
            self.digests[path] = "not initialized"
            return
        self.tensors[path] = tensor
        self.digests |= digests_of(path, tensor)
        parts = flattened({path: tensor}).items()
        self._parts |= {name: part for name, part in parts if is_tensor(self.digests[name])}
        if tensor.is_leaf and tensor.requires_grad and tensor.grad is not None:
            self.digests |= digests_of(GRADIENT + path, tensor.grad)
        if forward_ad._current_level >= 0:
            tangent = forward_ad.unpack_dual(tensor).tangent
            self.digests |= {} if tangent is None else digests_of(TANGENT + path, tangent)


def digests_of(path: str, tensor: Tensor) -> dict[str, Digest]:
    """A subclass that wraps tensors gives one for each of them."""
    with unobserved(), torch._C._DisableFuncTorch():
        kind = type(tensor := awaited(tensor))
        suffix = "" if kind in (Tensor, torch.nn.Parameter) else f", a {kind.__name__}"
        suffix += ", which requires grad" * tensor.requires_grad
        try:
            return {name: digest(part, suffix) for name, part in flattened({path: tensor}).items()}
        except RuntimeError as error:  # as for an output that a CUDA graph has overwritten
            raise Skip(SkipReason(None, f"{path} cannot be read: {error!s:.100}")) from None


def _groups(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{key: item for key, item in group.items() if key != "capturable"} for group in groups]


def _states(states: dict[Any, Any]) -> dict[Any, Any]:
    return {
        key: state | {"step": float(state["step"])} if _has_step(state) else state
        for key, state in states.items()
    }


def _has_step(state: Any) -> bool:
    return isinstance(state, dict) and isinstance(state.get("step"), Tensor)


# Dynamo makes an optimizer capturable by design, and so moves its count of steps to the device.
_OF_OPTIMIZERS: dict[str, Any] = {".param_groups": _groups, ".state": _states}


def _amended(value: Any, children: Children) -> Children:
    """Adds what a function can change unseen by `contents`, and drops the compiler's own state."""
    if isinstance(value, Tensor):
        attributes = {} if is_wrapper(value) else vars(value)
        return [(f".{name}", item) for name, item in attributes.items() if "dynamo" not in name]
    if isinstance(value, torch.library.CustomOpDef):
        return [("", value._init_fn)]
    if type(value).__module__.startswith(_COMPILERS):
        return [pair for pair in children if pair[0] == "._orig_mod"]
    if isinstance(value, torch.nn.Module):
        # The keys of a table of hooks count all hooks of the process, ours included.
        hooks = ((f".{name}", list(vars(value).get(name, {}).values())) for name in _HOOKS)
        return [*children, *(pair for pair in hooks if pair[1])]
    if isinstance(value, torch.optim.Optimizer):
        return [(step, _OF_OPTIMIZERS.get(step, lambda x: x)(child)) for step, child in children]
    if callable(value) and UNCOMPILED in getattr(value, "__dict__", ()):
        return [("", vars(value)[UNCOMPILED])]
    if isinstance(value, types.FunctionType):
        return [*children, *_in_modules(value, children)]
    return [*children, *_in_slots(value)] if is_users_class(type(value)) else children


def _in_modules(function: types.FunctionType, children: Children) -> Iterator[tuple[str, Any]]:
    """What the function names in the user's other modules, as in `config.steps += 1`."""
    for step, child in children:
        is_module = isinstance(child, types.ModuleType) and vars(child).get("__file__")
        if is_module and is_users_file(child.__file__):
            names = (name for name in function.__code__.co_names if name in vars(child))
            yield from ((f"{step}.{name}", vars(child)[name]) for name in names)


def _in_slots(value: Any) -> Iterator[tuple[str, Any]]:
    for kind in filter(is_users_class, type(value).__mro__):
        for name, slot in vars(kind).items():
            if inspect.ismemberdescriptor(slot):
                with contextlib.suppress(AttributeError):  # it is empty
                    yield f".{name}", slot.__get__(value)
