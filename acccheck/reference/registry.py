"""References for users' own Triton kernels."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch

from ..base.skips import Reason, Skip

_references: dict[str, Callable[..., object]] = {}


def register_reference(kernel: Any, reference: Callable[..., object] | None = None) -> Any:
    """Has a `@triton.jit` kernel (or the one of that name) checked against `reference`.

    The reference does the work of the whole grid in plain PyTorch. It takes, by name, whichever
    of the kernel's arguments it needs, and writes to the same tensors as the kernel.
    Without `reference`, this is a decorator.
    """
    name = kernel if isinstance(kernel, str) else kernel_name(kernel)
    if reference is None:
        return lambda function: register_reference(name, function)
    if not callable(reference):
        raise TypeError(f"the reference of {name} must be a function, not {reference!r}")
    _references[name] = reference
    return reference


def kernel_name(kernel: Any) -> str:
    # Autotuning and heuristics each wrap the kernel once more.
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    if not inspect.isfunction(kernel):
        raise TypeError(f"expected a Triton kernel or its name, not {kernel!r}")
    return kernel.__name__


def named_in(code: str) -> list[str]:
    """The kernels whose references a slice's code calls."""
    return list(dict.fromkeys(re.findall(r"registry\.user_kernel\('(\w+)'", code)))


def lookup(name: str) -> Callable[..., object]:
    if name not in _references:
        raise Skip(Reason.USER_KERNEL)
    return _references[name]


def user_kernel(name: str, written: list[str], /, **arguments: Any) -> dict[str, torch.Tensor]:
    """What the reference leaves in the arguments that the kernel writes."""
    reference = lookup(name)
    copies = {id(arguments[key]): arguments[key].clone() for key in written}
    arguments = {key: copies.get(id(value), value) for key, value in arguments.items()}
    parameters = inspect.signature(reference).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    try:
        reference(**{k: v for k, v in arguments.items() if takes_all or k in parameters})
    except Exception as error:
        raise Skip(Reason.NO_REFERENCE, f"the one registered raised {error!r}") from None
    return {key: arguments[key] for key in written}
