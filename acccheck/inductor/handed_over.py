"""The backward graph that AOTAutograd hands to compiled autograd, which Inductor never sees."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch._dynamo.compiled_autograd import extract_bw_module

from . import post_grad


@contextlib.contextmanager
def eagerly(function: Any) -> Iterator[None]:
    """As `post_grad.eagerly`, with that graph as the backward of this `CompiledFunction`."""
    module, original = extract_bw_module(function), function._backward_impl

    def backward(ctx: Any, inputs: list[Any]) -> Any:
        return list(module(*inputs)) if post_grad.is_eager() else original(ctx, inputs)

    function._backward_impl = staticmethod(backward)
    try:
        with post_grad.eagerly():
            yield
    finally:
        function._backward_impl = staticmethod(original)
