"""A kernel's folder: `replay.py` for people, and `unit.json` with the same for programs."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import plan
from ..base.errors import InputError
from ..base.files import write_text
from ..base.integrity import with_checksum
from ..plan.definitions import Definition

FORMAT = 1
SCRIPT, DESCRIPTION, FIRST = "replay.py", "unit.json", "data.pth"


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
    format: int = FORMAT


def failure_name(invocation: int) -> str:
    return f"data_fail_{invocation}.pth"


def describe(folder: Path, dump: KernelDump) -> None:
    write_text(folder / DESCRIPTION, with_checksum(plan.to_json(dump, indent=1)))


def name_suspects(folder: Path, suspects: tuple[str, ...]) -> None:
    """They are found after the folder is written, so that nothing can cost the user the dump."""
    describe(folder, dataclasses.replace(read(folder), suspects=suspects))


def read(folder: Path) -> KernelDump:
    path = folder / DESCRIPTION
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise InputError(f"{path} has format {data['format']}; upgrade acccheck to read it")
        data.pop("checksum", None)
        return plan.from_data(KernelDump, data)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, or is not from acccheck") from None
