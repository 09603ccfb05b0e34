"""Launching a kernel: its arguments, and one run of its body for each program of the grid.

`install` patches Triton for that. Compiling for a GPU works as before with the patches in place.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import _normalize_ty, mangle_type

from ..base import launch_watch
from ..base.errors import OutOfBoundsError
from ..base.launch_watch import InterpretedLaunch
from ..base.patching import Patch, PatchSet
from .builder import PATCHES, Handle, ProgramAbandoned, plain, program, rounded, tensor
from .language import interpreted
from .memory import Index, LaunchMemory


def launch(
    kernel: Any,
    grid: Sequence[int],
    arguments: Mapping[str, Any],
    types: Mapping[str, str],
    cooperative: bool = False,
) -> None:
    """Runs a `@triton.jit` function, once `install` has been called.

    `types` has Triton's names, such as "*fp32", "i64" or "constexpr"; an argument that it lacks is
    typed by its value. Programs run in order, unless the launch is `cooperative`: those along the
    first axis then run side by side, so that they can wait for each other.
    """
    body = interpreted(kernel)
    x, y, z = (*map(int, grid), 1, 1)[:3]
    watch = launch_watch.current()
    memory = LaunchMemory(watch, x * y * z)
    with np.errstate(all="ignore"):
        values = {name: _value(name, x, types.get(name), memory) for name, x in arguments.items()}
    if watch:
        constants = {name: x for name, x in values.items() if types.get(name) == "constexpr"}
        watch.launches.append(InterpretedLaunch(kernel.fn.__name__, (x, y, z), constants))

    def run(index: Index, failure: threading.Event | None = None) -> None:
        program.grid, program.index, program.failure = (x, y, z), index, failure
        program.memory = memory
        with np.errstate(all="ignore"):
            body(**values)

    try:
        for k, j in itertools.product(range(z), range(y)):
            if cooperative and x > 1:
                _side_by_side(run, [(i, j, k) for i in range(x)])
            else:
                for i in range(x):
                    run((i, j, k))
    except OutOfBoundsError as error:
        if watch and watch.on_stray:
            watch.stop()
            watch.on_stray(error)
        raise
    finally:
        vars(program).clear()
    memory.copy_back()


def _side_by_side(run: Callable[[Index, threading.Event], None], indices: list[Index]) -> None:
    failure = threading.Event()

    def guarded(index: Index) -> None:
        try:
            run(index, failure)
        except ProgramAbandoned:
            pass
        except BaseException:
            failure.set()
            raise

    with ThreadPoolExecutor(len(indices)) as threads:
        try:
            list(threads.map(guarded, indices))
        finally:
            failure.set()


def _value(name: str, argument: Any, type_name: str | None, memory: LaunchMemory) -> Any:
    if type_name == "constexpr" or isinstance(argument, tl.constexpr):
        return plain(argument)
    if isinstance(argument, tuple):
        members = (_value(f"{name}[{i}]", x, None, memory) for i, x in enumerate(argument))
        return stock._tuple_create(argument, members)
    if not isinstance(argument, int | float) and not hasattr(argument, "data_ptr"):
        value = stock._implicit_cvt(argument)
        if hasattr(argument, "block_shape"):  # a tensor descriptor
            value.handle.base.data[...] = memory.pointer(name, argument.base)
        return value
    dtype = tl.str_to_ty(type_name or mangle_type(argument), None)
    if dtype.is_ptr():
        return tensor(Handle(np.array([memory.pointer(name, argument)], np.uint64), dtype), ())
    number = argument.item() if isinstance(argument, torch.Tensor) else argument
    return tensor(rounded(np.array([number]), dtype), ())


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """`kernel[grid](...)` under TRITON_INTERPRET=1."""
    if warmup:
        return
    signature, types = _declaration(kernel.fn)
    kwargs = {name: value for name, value in kwargs.items() if name in signature.parameters}
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    launch(kernel, grid(bound.arguments) if callable(grid) else grid, bound.arguments, types)


@functools.cache
def _declaration(function: Any) -> tuple[inspect.Signature, dict[str, str]]:
    declared = {name: _normalize_ty(kind) for name, kind in function.__annotations__.items()}
    types = {name: kind for name, kind in declared.items() if kind in _DECLARABLE}
    return inspect.signature(function), types


def _call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return interpreted(kernel)(*args, **kwargs)


# The annotations that decide an argument's type.
_DECLARABLE = {"constexpr", "fp16", "bf16", "fp32", "fp64"} | {
    f"{sign}{bits}" for sign in "iu" for bits in (1, 8, 16, 32, 64)
}
_PATCHES = PatchSet(
    [
        *PATCHES,
        Patch("triton.runtime.interpreter:InterpretedFunction.run", lambda _: _run),
        Patch("triton.runtime.interpreter:InterpretedFunction.__call__", lambda _: _call),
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
