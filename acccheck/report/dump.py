"""A kernel's folder: `replay.py` for people, and `unit.json` with the same for programs."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import plan
from ..definitions import Definition
from ..errors import InputError
from ..files import write_text
from .support import copy_support

FORMAT = 1
SCRIPT, DESCRIPTION, FIRST = "replay.py", "unit.json", "data.pth"


@dataclass(frozen=True)
class KernelSource:
    name: str  # as the wrapper calls it
    definition: Definition
    config: dict[str, Any]


@dataclass(frozen=True)
class Dump:
    kernel: str
    id: str
    graph: str
    unit: plan.Unit
    sources: tuple[KernelSource, ...]
    tolerance: str = ""
    format: int = FORMAT


def failure_name(invocation: int) -> str:
    return f"data_fail_{invocation}.pth"


def write(folder: Path, dump: Dump) -> None:
    from .script import replay_script

    copy_support(folder)
    write_text(folder / DESCRIPTION, plan.to_json(dump, indent=1) + "\n")
    write_text(folder / SCRIPT, replay_script(dump))


def read(folder: Path) -> Dump:
    path = folder / DESCRIPTION
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise InputError(f"{path} has format {data['format']}; upgrade acccheck to read it")
        return plan.from_data(Dump, data)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, or is not from acccheck") from None
