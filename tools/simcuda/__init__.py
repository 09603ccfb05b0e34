"""A simulated `cuda` device for a CPU-only torch: host memory, the CPU's kernels, and CUDA's rules.

    python -m tools.simcuda script.py ARGS

It lets acccheck's CUDA paths run where there is no GPU. docs/simulator.md says which rules it
keeps and what it cannot show. Importing this package changes nothing; `install` does.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from . import library
from .library import Unavailable

__all__ = ["Counts", "Unavailable", "counts", "environment", "install", "is_installed", "memory"]

_STARTUP = str(Path(__file__).parent / "startup")
_MEMORY = "SIMCUDA_MEMORY"


class Counts(NamedTuple):
    """What the device has done. The difference of two readings is what it did in between."""

    ops: int  # ATen kernels and copies; views and allocations launch nothing
    launches: int  # Triton kernels
    bytes: int  # the sizes of the tensors that those ops and launches were given or made
    launch_bytes: int  # the part of `bytes` that is the launches'
    syncs: int  # times that the host waited for the device
    replays: int  # of CUDA graphs; their ops and launches are counted too

    def __sub__(self, earlier: Counts) -> Counts:
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def counts() -> Counts:
    return Counts(*library.call("read_counts", results=len(Counts._fields)))


@contextlib.contextmanager
def memory(capacity: int) -> Iterator[None]:
    """Inside, the device has `capacity` bytes in all, including those that are in use already."""
    before = library.call("read_memory", results=5)[0]
    library.call("set_capacity", capacity)
    try:
        yield
    finally:
        library.call("set_capacity", before)


def environment(capacity: int | None = None) -> dict[str, str]:
    """The variables that put a new Python process, and its children, on the simulated device."""
    library.built()
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    paths = [_STARTUP, *(path for path in others if path and path != _STARTUP)]
    size = {} if capacity is None else {_MEMORY: str(capacity)}
    return {"PYTHONPATH": os.pathsep.join(paths), **size}


def is_installed() -> bool:
    return any(isinstance(finder, _ImportHooks) for finder in sys.meta_path)


def install() -> None:
    """Puts this process and its children on the simulated device. Call before importing torch."""
    if is_installed():
        return
    if "torch" in sys.modules:
        raise Unavailable("the simulated device must be installed before torch is imported")
    os.environ.update(environment())
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _ImportHooks())  # type: ignore[arg-type]


def _part(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name}")


def _load_library() -> None:
    library.loaded()
    if _MEMORY in os.environ:
        library.call("set_capacity", int(os.environ[_MEMORY]))


class _ImportHooks:
    """Sets each part up as the module that needs it is imported, so that none is paid for early."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        if name not in _BEFORE and name not in _AFTER:
            return None
        spec: Any = PathFinder.find_spec(name, path, target)
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if name in _BEFORE:
                _BEFORE[name]()
            execute(module)
            if name in _AFTER:
                _AFTER[name]()

        spec.loader.exec_module = exec_module
        return spec


_BEFORE = {
    # Torch asks only once whether it has CUDA.
    "torch": _load_library,
    # Torch's own `torch.cuda` then finds the bindings that it has in a CUDA build.
    "torch.cuda": lambda: _part("bindings").install(),
}
_AFTER = {
    "torch": lambda: _part("bindings").start(),
    "triton": lambda: _part("launches").install(),
    "torch._inductor.compile_fx": lambda: _part("launches").install_in_inductor(),
}
