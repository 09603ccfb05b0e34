"""One call of a kernel and of its reference, taken apart so that both can take other tensors."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...base.errors import InputError

KERNEL, REFERENCE = 0, 1
# Functions and objects are searched this deep for the modules and tensors that they use.
_DEPTH = 4
_NUMBERS = (int, float, bool)


class Held(NamedTuple):
    """A tensor that a function uses without being passed it: a parameter, a buffer or a global."""

    name: str
    tensor: Tensor
    owner: nn.Module | None = None

    def now(self) -> Tensor:
        """A module may have replaced its buffer with a new tensor."""
        return getattr(self.owner, self.name.rpartition(".")[2]) if self.owner else self.tensor


class Returned(NamedTuple):
    results: dict[str, Any]  # tensors and numbers, by names such as "result[1]"
    tensors: list[Tensor]  # those of the call, as the function saw them


class PairedCall:
    """The example's arguments as a flat list of `tensors`, with their `names`, and `numbers`.

    After the first `arguments` tensors come those that the two functions hold. Two parameters that
    correspond count as one tensor, so that the reference runs with the kernel's values. For the
    length of a run each is given other data, and afterwards the modules are as they were.
    """

    def __init__(
        self,
        functions: tuple[Callable[..., Any], Callable[..., Any]],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.functions = functions
        args = [tuple(arg) if isinstance(arg, torch.Size) else arg for arg in args]
        paths, self._structure = pytree.tree_flatten_with_path((args, dict(kwargs)))
        self._leaves = [leaf for _, leaf in paths]
        self.numbers: dict[str, Any] = {}
        self.tensors: list[Tensor] = []
        self.names: list[str] = []
        parameters = _parameter_names(functions, len(args))
        for (_, first, *rest), leaf in paths:
            name = parameters[first.idx] if hasattr(first, "idx") else first.key  # type: ignore[attr-defined]
            name += pytree.keystr(tuple(rest))
            if type(leaf) in _NUMBERS:
                self.numbers[name] = leaf
            elif isinstance(leaf, Tensor) and not any(leaf is known for known in self.tensors):
                self.names.append(name)
                self.tensors.append(leaf)
        self.arguments = len(self.tensors)
        self._modules: list[nn.Module] = []
        self._generators: list[torch.Generator] = []
        others = [leaf for leaf in self._leaves if not isinstance(leaf, Tensor)]
        found = (
            {id(held.tensor): held for own in (function, *others) for held in self._held_by(own)}
            for function in functions
        )
        self.held = _paired(*(list(own.values()) for own in found))
        for pair in self.held:
            own = pair[KERNEL] or pair[REFERENCE]
            assert own is not None
            self.names.append(own.name + "'" * self.names.count(own.name))
            # Not the parameter itself, whose data is about to be exchanged.
            self.tensors.append(own.tensor.detach().requires_grad_(own.tensor.requires_grad))
        for name, tensor in zip(self.names, self.tensors, strict=True):
            if tensor.layout != torch.strided or tensor.is_meta:
                raise InputError(
                    f"{name} is sparse or has no data, and only dense tensors are taken"
                )
        if not self.tensors:
            raise InputError("the example has no tensor")

    @property
    def unpaired(self) -> list[int]:
        """The positions of the tensors that only one of the two functions holds."""
        return [at for at, pair in enumerate(self.held, self.arguments) if None in pair]

    @contextlib.contextmanager
    def run(
        self, side: int, tensors: Sequence[Tensor], numbers: Mapping[str, Any]
    ) -> Iterator[Returned]:
        """Calls the `KERNEL` or the `REFERENCE`. A backward pass belongs inside the block."""
        given = {id(own): new for own, new in zip(self.tensors, tensors, strict=True)}
        counts = iter(numbers.values())
        leaves = [
            next(counts) if type(leaf) in _NUMBERS else given.get(id(leaf), leaf)
            for leaf in self._leaves
        ]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        held = {at: own for at, p in enumerate(self.held, self.arguments) if (own := p[side])}
        with contextlib.ExitStack() as stack:
            for generator in self._generators:
                stack.callback(generator.set_state, generator.get_state())
            for module in self._modules:
                for table in (vars(module), module._buffers, module._parameters):
                    stack.callback(_restore, table, dict(table))
            for at, own in held.items():
                stack.callback(setattr, own.tensor, "data", own.tensor.data)
                # A reference module may be a float32 copy of a 16-bit one.
                follows = own.tensor.dtype == self.tensors[at].dtype
                own.tensor.data = tensors[at] if follows else tensors[at].to(own.tensor.dtype)
            results = dict(_flattened(self.functions[side](*args, **kwargs), "result"))
            seen = [held[at].now() if at in held else t for at, t in enumerate(tensors)]
            yield Returned(results, seen)

    def _held_by(self, value: Any, name: str = "", depth: int = _DEPTH) -> Iterator[Held]:
        inner: Mapping[str, Any] = {}
        if isinstance(value, Tensor):
            yield Held(name, value)
        elif isinstance(value, torch.Generator):
            self._generators.append(value)
        elif isinstance(value, nn.Module):
            for path, module in value.named_modules():
                self._modules.append(module)
                own = (*module.named_parameters(path, False), *module.named_buffers(path, False))
                yield from (Held(key, tensor, module) for key, tensor in own)
        elif isinstance(value, functools.partial):
            inner = {"": value.func, **value.keywords}
            inner |= {f"args[{at}]": arg for at, arg in enumerate(value.args)}
        elif inspect.ismethod(value):
            inner = {"": value.__self__}
        elif inspect.isfunction(value):
            with contextlib.suppress(ValueError):  # a variable that it uses is not set yet
                used = inspect.getclosurevars(value)
                inner = {**used.globals, **used.nonlocals}
        elif dataclasses.is_dataclass(value) or (depth == _DEPTH and callable(value)):
            inner = {} if isinstance(value, type) else getattr(value, "__dict__", {})
        for key, member in inner.items() if depth else ():
            yield from self._held_by(member, key, depth - 1)


def _restore(table: dict[str, Any], saved: dict[str, Any]) -> None:
    table.clear()
    table.update(saved)


def _parameter_names(functions: Sequence[Callable[..., Any]], count: int) -> list[str]:
    """From the first function whose signature names them all."""
    for function in functions:
        with contextlib.suppress(TypeError, ValueError):
            owner = getattr(function, "__self__", None)
            is_apply = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
            target: Any = owner if is_apply else function
            parameters = inspect.signature(getattr(target, "forward", target)).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            names = names[is_apply and names[:1] == ["ctx"] :]
            if len(names) >= count:
                return names
    return [f"args[{at}]" for at in range(count)]


def _paired(ours: list[Held], theirs: list[Held]) -> list[tuple[Held | None, Held | None]]:
    """Pairs the very same tensors, then those with equal names, then those with equal values."""
    rules: tuple[Callable[[Held, Held], bool], ...] = (
        lambda a, b: a.tensor is b.tensor,
        lambda a, b: a.name == b.name and bool(a.owner and b.owner),
        lambda a, b: a.tensor.requires_grad and torch.equal(a.tensor, b.tensor.to(a.tensor)),
    )
    pairs: list[tuple[Held | None, Held | None]] = []
    for rule in rules:
        for own in list(ours):
            alike = (b for b in theirs if b.tensor.shape == own.tensor.shape and rule(own, b))
            if (other := next(alike, None)) is not None:
                pairs.append((own, other))
                ours = [held for held in ours if held is not own]
                theirs = [held for held in theirs if held is not other]
    return [*pairs, *((own, None) for own in ours), *((None, other) for other in theirs)]


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """A tuple is like a list, and like its only item. Other objects, and None, are left out."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flattened(item, f"{name}[{key!r}]")
    elif isinstance(value, tuple | list):
        is_single = sum(item is not None for item in value) == 1
        for at, item in enumerate(value):
            yield from _flattened(item, name if is_single else f"{name}[{at}]")
    elif isinstance(value, Tensor | int | float | str):
        yield name, value
