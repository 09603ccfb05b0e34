"""The patches of Triton. Compiling for a GPU works as before with them in place."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import _normalize_ty

from ..base import launch_watch
from ..base.patching import Patch, PatchSet
from .builder import numpy_dtype
from .language import interpreted
from .programs import launch
from .semantic import BUILDER, SEMANTIC

_Function = Callable[..., Any]


def _operator(builtin: _Function) -> _Function:
    """Python calls an operator without the `_semantic` that the compiler passes."""

    @functools.wraps(builtin)
    def operator(*args: Any, _semantic: Any = SEMANTIC, **kwargs: Any) -> Any:
        return builtin(*args, **kwargs, _semantic=_semantic)

    return operator


def _remembering_shapes(initialize: _Function) -> _Function:
    """Building a tensor's shape out of constants costs more than most operations on its data."""
    known: dict[str, dict[str, Any]] = {}

    def __init__(tensor: Any, handle: Any, type: Any) -> None:
        if not isinstance(handle, stock.TensorHandle):
            initialize(tensor, handle, type)
        elif type.name in known:
            vars(tensor).update(known[type.name], handle=handle, type=type, dtype=type.scalar)
        else:
            initialize(tensor, handle, type)
            known[type.name] = {**vars(tensor), "handle": None}

    return __init__


def _to_ir(original: _Function) -> _Function:
    """The builder works on the language's own types, which know their signedness."""
    return lambda dtype, builder: dtype if builder is BUILDER else original(dtype, builder)


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """`kernel[grid](...)` under TRITON_INTERPRET=1."""
    if warmup:
        return
    signature = inspect.signature(kernel.fn)
    kwargs = {name: value for name, value in kwargs.items() if name in signature.parameters}
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    declared = {name: _normalize_ty(kind) for name, kind in kernel.fn.__annotations__.items()}
    types = {name: kind for name, kind in declared.items() if kind in _DECLARABLE}
    launch(kernel, grid(bound.arguments) if callable(grid) else grid, bound.arguments, types)


def _call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return interpreted(kernel)(*args, **kwargs)


# The annotations that decide an argument's type.
_DECLARABLE = {"constexpr", "fp16", "bf16", "fp32", "fp64"} | {
    f"{sign}{bits}" for sign in "iu" for bits in (1, 8, 16, 32, 64)
}
_CORE = "triton.language.core"
_STOCK = "triton.runtime.interpreter"
_PATCHES = PatchSet(
    [
        *(
            Patch(f"{_CORE}:tensor.{name}", _operator)
            for name, member in vars(tl.tensor).items()
            if name.startswith("__") and tl.core.is_builtin(member)
        ),
        Patch(f"{_CORE}:tensor.T", lambda _: property(lambda x: SEMANTIC.permute(x, (1, 0)))),
        Patch(f"{_CORE}:tensor.__init__", _remembering_shapes),
        Patch(f"{_CORE}:dtype.to_ir", _to_ir),
        Patch(f"{_CORE}:block_type.to_ir", _to_ir),
        Patch(f"{_STOCK}:_get_np_dtype", lambda _: numpy_dtype),
        Patch(f"{_STOCK}:interpreter_semantic", lambda _: SEMANTIC),
        Patch(f"{_STOCK}:InterpretedFunction.run", lambda _: _run),
        Patch(f"{_STOCK}:InterpretedFunction.__call__", lambda _: _call),
    ]
)


def install() -> None:
    """Makes `launch` work, and corrects the kernels that TRITON_INTERPRET=1 interprets."""
    if _PATCHES.installed:
        return
    _PATCHES.install()
    launch_watch.is_served.set()
    # An addition, which replaces nothing.
    tl.tensor.__index__ = lambda value: int(value.handle.data.item())
