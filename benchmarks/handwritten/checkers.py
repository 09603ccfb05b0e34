"""The three checkers. Each is given a kernel, its reference and one example."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import acccheck
from acccheck.base.errors import OutOfBoundsError

Function = Callable[..., Any]


def values(function: Function, args: Sequence[Any], *, wide: bool = False) -> list[Tensor]:
    """Results and gradients, for a seeded `randn` as the incoming gradient. `wide` is float64."""
    leaves = [
        x.detach().to(torch.float64 if wide and x.is_floating_point() else x.dtype, copy=True)
        for x in args
    ]
    wanted = [
        leaf.requires_grad_() for leaf, x in zip(leaves, args, strict=True) if x.requires_grad
    ]
    results = [x for x in tree_leaves(function(*(x.clone() for x in leaves))) if x is not None]
    kept = [x.detach().clone() for x in results]
    if not wanted:
        return kept
    generator = torch.Generator().manual_seed(2**31)  # no example's seed
    # Every type holds a bfloat16, so the kernel and both references get the same numbers.
    incoming = [torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype) for x in results]
    return [*kept, *torch.autograd.grad(results, wanted, incoming, materialize_grads=True)]


def usual_rules(kernel: Function, reference: Function, args: Sequence[Any]) -> dict[str, bool]:
    """Whether each of the two usual rules fails the kernel. Both get results and gradients."""
    plain, exact = values(reference, args), values(reference, args, wide=True)
    try:
        actual = values(kernel, args)
    except OutOfBoundsError:  # Only the interpreter sees that, but it is counted for them.
        return {"assert_close": True, "twice": True}
    is_close = is_near = True
    for got, own, truth in zip(actual, plain, exact, strict=True):
        try:
            torch.testing.assert_close(got.to(own.dtype), own)
        except AssertionError:
            is_close = False
        is_near &= bool((got - truth).abs().max() <= 2 * (own - truth).abs().max())
    return {"assert_close": not is_close, "twice": not is_near}


def all_three(
    kernel: Function, reference: Function, args: Sequence[Any], **options: Any
) -> dict[str, Any]:
    """True is for a checker that fails the kernel."""
    row: dict[str, Any] = usual_rules(kernel, reference, args)
    started = time.process_time()
    try:
        report = acccheck.assert_matches(kernel, reference, args, **options)
        row |= {"acccheck": False, "message": str(report)}
    except acccheck.AccuracyError as error:
        is_undecided = error.failures[0].details.get("undecided", False)
        row |= {"acccheck": not is_undecided, "undecided": is_undecided, "message": str(error)}
    return row | {"seconds": round(time.process_time() - started, 2)}
