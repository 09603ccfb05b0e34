"""Builds the simulator's C++ part on first use, and calls into it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_SOURCES = Path(__file__).parent / "native"
# The simulator stands in for torch's private CUDA bindings, which change with each release.
_TORCH_SERIES = "2.13."


class Unavailable(RuntimeError):
    """The simulator cannot run with this torch or on this machine. The message says why."""


@functools.cache
def built() -> Path:
    """The shared library for this torch and these sources. It is compiled if no process has yet."""
    torch = importlib.metadata.distribution("torch")
    root = Path(str(torch.locate_file("torch")))
    if sys.platform != "linux":
        raise Unavailable("the simulated device needs Linux")
    if any((root / "lib").glob("libc10_*")) or not torch.version.startswith(_TORCH_SERIES):
        raise Unavailable(
            f"the simulated device needs a CPU-only build of torch {_TORCH_SERIES}x, "
            f"and this is torch {torch.version}"
        )
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    key = hashlib.sha256(sources + f"{torch.version} {root}".encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simcuda")
    library = cache / f"{key}.so"
    if not library.exists():
        import filelock

        cache.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(root, library)
    return library


def _compile(torch: Path, library: Path) -> None:
    """The library appears whole or not at all, so that those who find it need no lock."""
    print("simcuda: building the simulated device, once", file=sys.stderr)
    unfinished = library.with_suffix(".part")
    command = [
        os.environ.get("CXX", "g++"),
        *("-std=c++20", "-O1", "-shared", "-fPIC", str(_SOURCES / "device.cpp")),
        *("-isystem", f"{torch}/include", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib"),
        *("-lc10", "-ltorch_cpu", "-o", str(unfinished)),
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise Unavailable(f"the simulated device needs a C++ compiler: {command[0]}") from None
    if result.returncode:
        raise RuntimeError(f"the simulated device does not compile:\n{result.stderr}")
    unfinished.replace(library)


@functools.cache
def loaded() -> ctypes.CDLL:
    return ctypes.CDLL(str(built()))


def call(name: str, *args: Any, results: int = 0) -> list[int]:
    """Calls a function of native/device.cpp, and gives the `results` integers that it wrote."""
    function = getattr(loaded(), name)
    function.restype = ctypes.c_char_p
    out = (ctypes.c_int64 * results)()
    error = function(*(ctypes.c_int64(x) if isinstance(x, int) else x for x in args), out)
    if error is not None:
        raise RuntimeError(error.decode())
    return list(out)
