"""A kernel's folder, read back for the commands that work on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..base.dump_files import find_snapshot
from ..base.errors import InputError
from ..plan import code
from ..snapshot import Snapshot
from . import kernel_dump as dumps


@dataclass(frozen=True)
class LoadedDump:
    dump: dumps.KernelDump
    path: Path  # of the snapshot
    snapshot: Snapshot

    @classmethod
    def read(cls, folder: Path, given: Path | None) -> LoadedDump:
        """Without a snapshot given, the folder's first failure, or else its first launch."""
        dump = dumps.read(folder)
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
