"""A kernel's folder: `replay.py` for people, and `unit.json` with the same for programs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import plan
from ..base.dump_files import UNIT
from ..base.files import write_text
from ..base.formats import FileFormat, from_data, to_json
from ..base.integrity import with_checksum
from ..plan.definitions import Definition

FORMAT = FileFormat("a kernel dump", 1)


@dataclass(frozen=True)
class KernelSource:
    name: str  # as the wrapper calls it
    definition: Definition
    config: dict[str, Any]


@dataclass(frozen=True)
class KernelDump:
    kernel: str
    id: str
    graph: str
    unit: plan.Unit
    sources: tuple[KernelSource, ...]
    tolerance: str = ""
    # Inductor's settings that were not at their defaults when the graph was compiled.
    options: dict[str, Any] = field(default_factory=dict)
    suspects: tuple[str, ...] = ()  # the ops of the slice that the first failure points to
    precision: dict[str, str] = field(default_factory=dict)  # see `base/precision.py`
    format: int = FORMAT.version


def describe(folder: Path, dump: KernelDump) -> None:
    write_text(folder / UNIT, with_checksum(to_json(dump, indent=1)))


def name_suspects(folder: Path, suspects: tuple[str, ...]) -> None:
    """They are found after the folder is written, so that nothing can cost the user the dump."""
    describe(folder, dataclasses.replace(read(folder), suspects=suspects))


def read(folder: Path) -> KernelDump:
    with FORMAT.open(folder / UNIT) as data:
        return from_data(KernelDump, data)
