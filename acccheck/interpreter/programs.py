"""Launching a kernel: its arguments, and one run of its body for each program of the grid.

The patches of Triton. Compiling for a GPU works as before with them in place.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.jit import _normalize_ty, mangle_type

from ..base import launch_watch
from ..base.errors import OutOfBoundsError
from ..base.launch_watch import LaunchWatch
from ..base.patching import Patch, PatchSet
from .builder import (
    BUILDER,
    SEMANTIC,
    Abandoned,
    Handle,
    numpy_dtype,
    plain,
    program,
    rounded,
    tensor,
)
from .language import interpreted
from .memory import Index, LaunchMemory, Storage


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
    with _host_addresses() as address:
        with np.errstate(all="ignore"):
            values = {name: _value(x, types.get(name), address) for name, x in arguments.items()}
        watch = launch_watch.current()
        memory = _memory_of(arguments, address, watch if x * y * z > 1 else None)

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
            program.memory = None


def _memory_of(
    arguments: Mapping[str, Any], address: Callable[[Any], int], watch: LaunchWatch | None
) -> LaunchMemory | None:
    """A tensor counts with its whole storage, which `as_strided` may read."""
    found = []
    for name, argument in arguments.items():
        if isinstance(argument, tuple) or hasattr(argument, "block_shape"):
            return None
        if hasattr(argument, "data_ptr"):
            storage = stock._unwrap_tensor(argument).untyped_storage()
            start = address(argument) - argument.data_ptr() + storage.data_ptr()
            is_watched = watch is not None and (
                watch.written is None or storage.data_ptr() in watch.written
            )
            found.append(
                Storage(name, address(argument), start, start + storage.nbytes(), is_watched)
            )
    return LaunchMemory(found, watch) if found else None


def _side_by_side(run: Callable[[Index, threading.Event], None], indices: list[Index]) -> None:
    failure = threading.Event()

    def guarded(index: Index) -> None:
        try:
            run(index, failure)
        except Abandoned:
            pass
        except BaseException:
            failure.set()
            raise

    with ThreadPoolExecutor(len(indices)) as threads:
        try:
            list(threads.map(guarded, indices))
        finally:
            failure.set()


@contextmanager
def _host_addresses() -> Iterator[Callable[[Any], int]]:
    """Gives tensors' addresses. Memory on a GPU is copied to the host, and back at the end."""
    copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def address(argument: Any) -> int:
        if argument.device.type == "cpu":
            return argument.data_ptr()
        storage = stock._unwrap_tensor(argument).untyped_storage()
        start = storage.data_ptr()
        if start not in copies:
            copies[start] = storage, storage.cpu()
        return copies[start][1].data_ptr() + argument.data_ptr() - start

    yield address
    for storage, copy in copies.values():
        storage.copy_(copy)


def _value(argument: Any, type_name: str | None, address: Callable[[Any], int]) -> Any:
    if type_name == "constexpr" or isinstance(argument, tl.constexpr):
        return plain(argument)
    if isinstance(argument, tuple):
        return stock._tuple_create(argument, (_value(x, None, address) for x in argument))
    if not isinstance(argument, int | float) and not hasattr(argument, "data_ptr"):
        return stock._implicit_cvt(argument)
    dtype = tl.str_to_ty(type_name or mangle_type(argument), None)
    if dtype.is_ptr():
        return tensor(Handle(np.array([address(argument)], np.uint64), dtype), ())
    number = argument.item() if isinstance(argument, torch.Tensor) else argument
    return tensor(rounded(np.array([number]), dtype), ())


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
