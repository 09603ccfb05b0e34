"""A kernel's folder: `replay.py` for people, and `unit.json` with the same for programs."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from .. import plan
from ..base import devices
from ..base.dump_files import SCRIPT, SUPPORT, UNIT, find_snapshot, with_checksum
from ..base.errors import InputError
from ..base.formats import FileFormat, from_data, to_json, write_text
from ..base.skips import Skip
from ..plan import code
from ..plan.definitions import Definition
from ..plan.slicing import scatters, user_kernels
from ..reference import registry
from ..snapshot import Snapshot
from . import PREAMBLE, copy_support

FORMAT = FileFormat("a kernel dump", 1)


@dataclass(frozen=True)
class KernelSource:
    name: str  # as the wrapper calls it
    definition: Definition
    config: dict[str, Any]


@dataclass(frozen=True)
class KernelDump:
    """All that describes a dumped launch but its tensors. `unit.json` stores these fields."""

    kernel: str
    id: str
    graph: str
    unit: plan.Unit
    sources: tuple[KernelSource, ...]
    tolerance: str = ""
    # Inductor's settings that were not at their defaults when the graph was compiled.
    options: dict[str, Any] = field(default_factory=dict)
    suspects: tuple[str, ...] = ()  # the ops of the slice that the first failure points to
    precision: dict[str, str] = field(default_factory=dict)  # see `base/devices.py`
    threads: int = field(default_factory=torch.get_num_threads)  # C++ kernels depend on it
    format: int = FORMAT.version


def describe(folder: Path, dump: KernelDump) -> None:
    write_text(folder / UNIT, with_checksum(to_json(dump, indent=1)))


def name_suspects(folder: Path, suspects: tuple[str, ...]) -> None:
    """They are found after the folder is written, so that nothing can cost the user the dump."""
    describe(folder, dataclasses.replace(read(folder), suspects=suspects))


def read(folder: Path) -> KernelDump:
    with FORMAT.open(folder / UNIT) as data:
        return from_data(KernelDump, data)


_DOCSTRING = '''\
"""Runs one launch of a torch.compile kernel again, and compares it with eager PyTorch.

    python replay.py [data_fail_N.pth]

Exit status: 0 if they agree, 1 on a mismatch, 2 if it cannot run.
Edit the kernel or the reference below and run it again. Only torch (and Triton) is needed.
"""
'''

_IMPORTS = f"""\
import math
from math import inf, nan

import torch

from {SUPPORT}.reference import eager, memory, registry
from {SUPPORT}.replay import kernel_replay, launcher
from {SUPPORT}.verdict.roundings import reloaded

aten, prims = torch.ops.aten, torch.ops.prims"""

# What a wrapper's statements may use besides its kernels.
_WRAPPER_NAMES = {
    "reinterpret_tensor": "reinterpret_tensor = torch._C._dynamo.guards._reinterpret_tensor",
    "extern_kernels": "from torch._inductor import lowering  # registers the library calls\n"
    "from torch._inductor.select_algorithm import extern_kernels",
    "device": "from torch import device",
    "empty_strided_cpu": "empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu",
}


def write_dump(folder: Path, dump: KernelDump) -> None:
    copy_support(folder)
    describe(folder, dump)
    write_text(folder / SCRIPT, replay_script(dump))


def replay_script(dump: KernelDump) -> str:
    unit = dump.unit
    sections = [
        _DOCSTRING + "\n" + PREAMBLE,
        "\n".join([_IMPORTS, *_wrapper_names(dump), "", *_settings(dump)]),
        *map(_kernel, dump.sources),
        *_user_references(dump),
        "# The slice of the FX graph that the kernel was generated from.\n"
        + code.reference_source(unit.marked_slice, comments=True),
        "# The launch, as in Inductor's wrapper.\n" + code.launch_source(unit),
        "# The reference's inputs, among the launch's arguments.\n" + code.inputs_source(unit),
        "# Symbolic sizes, from the shapes of the arguments.\n" + code.sizes_source(unit),
        # Without its last line the script still parses, and so can say that it was cut short.
        'if __name__ == "__main__":\n'
        "    arguments = sys.argv[1:]\n"
        "    sys.exit(kernel_replay.main(globals(), arguments))",
    ]
    return "\n\n\n".join(section.rstrip("\n") for section in sections) + "\n"


def _settings(dump: KernelDump) -> Iterator[str]:
    backends = {source.definition.backend for source in dump.sources}
    yield f"KERNEL = {dump.kernel!r}"
    yield f"TOLERANCE = {dump.tolerance or None!r}  # or fixed, as in 'rtol=1e-3,atol=1e-5'"
    yield "# The floats in a kernel that rounds to 16 bits only as it stores; None for any other."
    if dump.unit.reloaded:
        yield "# In the reference, reloaded() marks each value that it stores and loads again."
    yield f"LITERALS = {dump.unit.literals if dump.unit.in_float32 else None!r}"
    yield f"SCATTERS = {scatters(dump.unit.slice.ops)}  # if so, two stores that meet are no race"
    triton = "triton" in backends
    yield f"DEVICE = kernel_replay.choose_device({dump.unit.device!r}, triton={triton})"
    if "cpp" in backends:
        yield f"kernel_replay.require_cpu({torch.backends.cpu.get_cpu_capability()!r})"
    yield from devices.statements(dump.precision)


def _wrapper_names(dump: KernelDump) -> list[str]:
    tree = ast.parse("\n".join(dump.unit.launch))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return [line for name, line in _WRAPPER_NAMES.items() if name in used]


def _kernel(kernel: KernelSource) -> str:
    definition, source = kernel.definition, _long_string(kernel.definition.source)
    if definition.backend == "cpp":
        return f"{kernel.name} = launcher.cpp_kernel({list(definition.argtypes)!r}, {source})"
    arguments = f"{definition.function!r}, {source}, config={kernel.config!r}"
    return f"{kernel.name} = launcher.triton_kernel({arguments})"


def _long_string(text: str) -> str:
    """Readable where that is safe, and exact either way."""
    readable = f"r'''{text}'''"
    with contextlib.suppress(SyntaxError, ValueError):
        if "'''" not in text and ast.literal_eval(readable) == text:
            return readable
    return repr(text)


def _user_references(dump: KernelDump) -> Iterator[str]:
    for name in user_kernels(dump.unit.slice.ops):
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(registry.lookup(name).reference)))
        except (OSError, TypeError, SyntaxError, Skip):
            tree = ast.Module([], [])
        if tree.body and isinstance(function := tree.body[0], ast.FunctionDef):
            function.decorator_list, function.name = [], "users_reference"
            yield f"@registry.register_reference({name!r})\n{ast.unparse(function)}"
        else:
            yield f"# The kernel's reference goes here: registry.register_reference({name!r}, ...)"


@dataclass(frozen=True)
class LoadedDump:
    """A kernel's folder and one of its snapshots, read back for the commands that work on it."""

    dump: KernelDump
    path: Path  # of the snapshot
    snapshot: Snapshot

    @classmethod
    def read(cls, folder: Path, given: Path | None) -> LoadedDump:
        """Without a snapshot given, the folder's first failure, or else its first launch."""
        dump = read(folder)
        path = given or find_snapshot(folder)
        snapshot = Snapshot.load(path)
        if snapshot.name != dump.kernel:
            raise InputError(f"{path} is a snapshot of {snapshot.name!r}, not of {dump.kernel}")
        if any(variable.name not in snapshot.arguments for variable in dump.unit.variables):
            raise InputError(f"{path} is from another launch site of {dump.kernel}")
        return cls(dump, path, snapshot)

    @property
    def is_triton(self) -> bool:
        return any(source.definition.backend == "triton" for source in self.dump.sources)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The symbolic sizes that the shapes of the arguments determine."""
        return dict(self._functions["sizes"](**self.snapshot.arguments))

    def arguments(self, device: str, *, copy: bool = True) -> dict[str, Any]:
        """The launch's arguments, with every symbol. Without `copy` they are only for reading."""
        return self.sizes | self.snapshot.arguments_on(device, copy=copy)

    def inputs(self, arguments: Mapping[str, Any]) -> Sequence[Any]:
        """The reference's."""
        return self._functions["inputs"](**arguments)  # type: ignore[no-any-return]

    @cached_property
    def _functions(self) -> dict[str, Any]:
        unit = self.dump.unit
        source = code.sizes_source(unit) + code.inputs_source(unit)
        return code.define(source, code.namespace(unit.device))
