"""The whole graph around a failure, kept beside its dump: many bugs need more than one kernel."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import plan
from ..errors import InputError
from ..files import write_text
from ..guard import guard
from ..integrity import with_checksum
from ..report.results import Failure
from ..settings import interpreting
from ..snapshot import Snapshot
from .spelling import Unspeakable, spell_graph
from .subject import NO_BACKWARD, ONES, Recipe, Subject

if TYPE_CHECKING:
    from ..session import Session
    from ..stages.call import Call
    from ..stages.graph import GraphCopy

FORMAT = 1
FILE, INPUTS = "surroundings.json", "surroundings.pth"
# A kernel's folder gets the model's weights only if they are small beside the default disk cap.
_MAX_BYTES = 256 << 20


@dataclass(frozen=True)
class _Stored:
    recipe: Recipe
    snapshot: str  # the file with the inputs
    names: tuple[str, ...]
    format: int = FORMAT


def keep(
    session: Session, failures: Sequence[Failure], graph: GraphCopy, call: Call, compiler: Any
) -> None:
    """For the failures of one checked call of a graph. Never raises: the dump is good without."""
    with guard("keeping the graph around a failure"), contextlib.suppress(Unspeakable):
        for failure in failures:
            if failure.snapshot:
                with session.lock, session.folder.writing():
                    _write(session, failure, _recipe(graph, call, compiler), call)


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


def _write(session: Session, failure: Failure, recipe: Recipe, call: Call) -> None:
    path = session.folder.path() / str(failure.snapshot)
    if path.with_name(FILE).exists():
        return
    if failure.level == "kernel":  # a graph's own snapshot has the inputs already
        path = path.with_name(INPUTS)
        snapshot = Snapshot(failure.graph, failure.invocation, call.arguments, whole_storage=True)
        if snapshot.size > _MAX_BYTES or not session.folder.reserve(snapshot.size):
            return
        snapshot.save(path)
    stored = _Stored(recipe, path.name, tuple(call.arguments))
    write_text(path.with_name(FILE), with_checksum(plan.to_json(stored, indent=1)))


def _recipe(graph: GraphCopy, call: Call, compiler: Any) -> Recipe:
    from ..inductor.options import essential

    device = next((device.type for device in call.devices if device.type != "cpu"), "cpu")
    with_grad = call.leaves | call.interior if call.grad_enabled else ()
    return Recipe(
        *spell_graph(graph.module),
        device=device,
        interpreted=device == "cpu" and interpreting(os.environ),
        options=essential(compiler.changed_options()),
        dynamic=any(compiler.symbolic_dims.values()),
        no_grad=not call.grad_enabled,
        autocast=str(call.autocast.get(device, "")),
        requires_grad=tuple(sorted(with_grad)),
        backward=ONES if call.tangents else NO_BACKWARD,
        warm=compiler.overlap_is_new(call),
    )
