"""The whole graph around a failure, kept beside its dump: many bugs need more than one kernel."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from ..base.dump_files import DYNAMO_GRAPH
from ..base.errors import InputError
from ..base.files import write_text
from ..base.formats import FileFormat, decoding, from_data, to_json
from ..base.integrity import with_checksum
from ..plan.subject import GraphSpec, Subject
from ..snapshot import Snapshot

FORMAT = FileFormat("a Dynamo graph", 1)


@dataclass(frozen=True)
class _Stored:
    recipe: GraphSpec
    snapshot: str  # the file with the inputs
    names: tuple[str, ...]
    format: int = FORMAT.version


def save(recipe: GraphSpec, snapshot: Path, names: tuple[str, ...]) -> None:
    """`snapshot` holds the graph's inputs, which have these `names`."""
    stored = _Stored(recipe, snapshot.name, names)
    write_text(snapshot.with_name(DYNAMO_GRAPH), with_checksum(to_json(stored, indent=1)))


def load(folder: Path) -> Subject | None:
    path = folder / DYNAMO_GRAPH
    if not path.exists():
        return None
    with FORMAT.open(path) as data:
        stored = from_data(_Stored, data)
        device = require_device(stored.recipe.device)
    values = Snapshot.load(folder / Path(stored.snapshot).name).arguments_on(device, copy=False)
    with decoding(path):
        return Subject(stored.recipe, {name: values[name] for name in stored.names})


def require_device(recorded: str) -> str:
    """The kind of device, which is all that a script should name."""
    import torch

    kind = torch.device(recorded).type
    if not torch.get_device_module(kind).is_available():
        raise InputError(f"the failure was on {recorded}, and there is no {kind} device here")
    return kind
