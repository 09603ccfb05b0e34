"""Copies a model and its arguments, so that a run cannot change the user's own."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ...base.contents import contents
from ...base.copies import copy_values
from ...base.errors import InputError
from ...base.interrupts import reraise_interrupt
from ...base.isolation import unobserved
from ...graphs.call import GraphCall


def copied(roots: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Returns a deep copy of the roots, and the copy's autograd leaves by path.

    Unlike `deepcopy` alone, it accepts tensors that have an autograd history, and it shares the
    objects that cannot be copied.
    """
    objects = {id(value): (path, value) for path, value in reversed(list(contents(roots)))}
    tensors = {p: v for p, v in reversed(objects.values()) if type(v) in (Tensor, Parameter)}
    leaves, copies = _copied_tensors(tensors)
    memo = {id(tensors[path]): tensor for path, tensor in copies.items()}
    try:
        return copy.deepcopy(dict(roots), dict(memo)), leaves
    except Exception as error:
        reraise_interrupt(error)
        memo |= {key: value for key, (_, value) in objects.items() if _has_no_copy(value)}
    try:
        return copy.deepcopy(dict(roots), memo), leaves
    except Exception as error:
        reraise_interrupt(error)
        raise InputError(
            f"check runs on copies of the model and its arguments, and copying them raised "
            f"{type(error).__name__}: {error}. Pass a function that calls the model"
        ) from None


def _copied_tensors(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    tracked = frozenset(path for path, tensor in tensors.items() if tensor.requires_grad)
    interior = frozenset(path for path in tracked if not tensors[path].is_leaf)
    with unobserved():
        values = dict(zip(tensors, copy_values(list(tensors.values()), margin=None), strict=True))
        leaves, copies = GraphCall(
            tensors, leaves=tracked - interior, interior=interior
        ).with_history(values)
        for path, tensor in tensors.items():
            if isinstance(tensor, Parameter):
                copies[path] = Parameter(values[path], tensor.requires_grad)
                leaves |= {path: copies[path]} if path in leaves else {}
            if path not in interior and tensor.grad is not None:
                copies[path].grad = tensor.grad.clone()
            vars(copies[path]).update(vars(tensor))  # such as the marks of `mark_dynamic`
    return leaves, copies


def _has_no_copy(value: Any) -> bool:
    """Whether `deepcopy` would refuse it, as it does a lock, a file or a process group."""
    if isinstance(value, (Tensor, torch.nn.Module)) or hasattr(type(value), "__deepcopy__"):
        return False
    try:
        value.__reduce_ex__(4)
    except Exception as error:
        reraise_interrupt(error)
        return True
    return False
