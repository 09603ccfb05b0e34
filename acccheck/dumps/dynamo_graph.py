"""The whole graph around a failure, kept beside its dump: many bugs need more than one kernel."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from .. import plan
from ..base.errors import InputError
from ..base.files import write_text
from ..base.integrity import with_checksum
from ..plan.subject import GraphSpec, Subject
from ..snapshot import Snapshot

FORMAT = 1
FILE, INPUTS = "surroundings.json", "surroundings.pth"


@dataclass(frozen=True)
class _Stored:
    recipe: GraphSpec
    snapshot: str  # the file with the inputs
    names: tuple[str, ...]
    format: int = FORMAT


def save(recipe: GraphSpec, snapshot: Path, names: tuple[str, ...]) -> None:
    """`snapshot` holds the graph's inputs, which have these `names`."""
    stored = _Stored(recipe, snapshot.name, names)
    write_text(snapshot.with_name(FILE), with_checksum(plan.to_json(stored, indent=1)))


def load(folder: Path) -> Subject | None:
    path = folder / FILE
    if not path.exists():
        return None
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise InputError(f"{path} has format {data['format']}; upgrade acccheck to read it")
        data.pop("checksum", None)
        stored = plan.from_data(_Stored, data)
        snapshot = Snapshot.load(folder / Path(stored.snapshot).name)
        values = snapshot.arguments_on(require_device(stored.recipe.device), copy=False)
        return Subject(stored.recipe, {name: values[name] for name in stored.names})
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, or is not from acccheck") from None


def require_device(recorded: str) -> str:
    """The kind of device, which is all that a script should name."""
    import torch

    kind = torch.device(recorded).type
    if not torch.get_device_module(kind).is_available():
        raise InputError(f"the failure was on {recorded}, and there is no {kind} device here")
    return kind
