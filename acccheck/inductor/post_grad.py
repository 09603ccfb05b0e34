"""Runs the post-grad graphs behind a compiled function eagerly, with no new compilation.

Inductor keeps each post-grad graph as text, also in its caches. While `eagerly` is in force, that
text runs in place of the wrapper, inside AOTAutograd's own runtime code. No kernel is launched.

The backward graph that AOTAutograd hands to compiled autograd, which Inductor never sees.
"""

from __future__ import annotations

import contextlib
import math
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.compiled_autograd import extract_bw_module

_CLASS = re.compile(r"\A\s*class .*\(torch\.nn\.Module\):")
_BASE = "(torch.nn.Module):"


class _State(threading.local):
    is_on = False


_state = _State()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    outer, _state.is_on = _state.is_on, True
    try:
        yield
    finally:
        _state.is_on = outer


def is_eager() -> bool:
    return _state.is_on


def run(graph: Any, inputs: list[Any]) -> list[Any]:
    """Stands in for a call of a `CompiledFxGraph`. It raises if the text is no plain Python."""

    class Printed:
        def __call__(self, *args: Any) -> Any:
            return self.forward(*args)

        def __getattribute__(self, name: str) -> Any:
            if name in graph.constants:
                return graph.constants[name]
            found = super().__getattribute__(name)
            return found() if isinstance(found, type) and name != "__class__" else found

        forward: Any

    text = _CLASS.sub(f"class Graph{_BASE}", graph.inductor_post_grad_graph_str)
    names = {"torch": torch, "device": torch.device, "inf": math.inf, "nan": math.nan}
    names |= {"Printed": Printed}
    exec(compile(text.replace(_BASE, "(Printed):"), "<post-grad graph>", "exec"), names)
    return list(names["Graph"]()(*inputs))  # type: ignore[operator]


@contextlib.contextmanager
def with_eager_backward(function: Any) -> Iterator[None]:
    """As `post_grad.eagerly`, with that graph as the backward of this `CompiledFunction`."""
    module, original = extract_bw_module(function), function._backward_impl

    def backward(ctx: Any, inputs: list[Any]) -> Any:
        return list(module(*inputs)) if is_eager() else original(ctx, inputs)

    function._backward_impl = staticmethod(backward)
    try:
        with eagerly():
            yield
    finally:
        function._backward_impl = staticmethod(original)
