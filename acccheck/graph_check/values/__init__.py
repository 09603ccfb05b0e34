"""The recorded values of a call on disk: `values.json` lists them, and `tensors/` holds them.

Most tensors are the same at every stage of the compiler, so each file is named after its content.
The fields of the dataclasses here are the stored format. `recording` writes them, and `pairing`
tells which value of one stage is which of another.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...base.dump_files import require_archive
from ...base.errors import InputError
from ...base.formats import FileFormat, atomic, from_data, to_json, write_text
from ...trace.graph_trace import GRADIENT

FORMAT = FileFormat("a list of values", 1)
FILE, FOLDER = "values.json", "tensors"
# What a value is to the graph: given to it, on the way to a node's result, such a result, or seen
# by the caller.
INPUT, INNER, RESULT, OUTPUT = "input", "inner", "result", "output"
# After the name of a node: the sum of its gradient and those that came before, for one tensor.
SUMMED = " (summed)"
WIDE = "wide"  # beside the compiler's stages: Dynamo's graph in the next wider type
TANGENT = "tangent_"  # starts the name of each gradient that a backward pass is given
RANDOM = "depends on random numbers"
FULL = "not saved: ACCCHECK_MAX_DISK is used up"


@dataclass(frozen=True)
class ValueEntry:
    """One tensor of one stage: what it is to Dynamo's graph, and which file holds it."""

    name: str  # the node of the stage's own graph, or the label of an input or output
    role: str
    node: str = ""  # of Dynamo's graph
    op: str = ""
    source: str = ""
    backward: bool = False
    users: tuple[str, ...] = ()  # the other nodes of Dynamo's graph, and the outputs, that take it
    random: bool = False
    view: bool = False
    moved: bool = False  # its node has only viewed, copied or cast what it was given
    shape: tuple[int, ...] = ()
    dtype: str = ""
    file: str = ""  # in the store; empty if there is no tensor,
    missing: str = ""  # for this reason
    kernel: str = ""  # in generated code: the launch that wrote it,
    passed: bool | None = None  # and that launch's verdict


@dataclass(frozen=True)
class Node:
    """A call in Dynamo's graph."""

    name: str
    op: str
    source: str = ""
    module: str = ""


@dataclass(frozen=True)
class StageValues:
    stage: str
    values: tuple[ValueEntry, ...] = ()  # forward, then backward, each in order
    missing: str = ""  # why it has none, or lacks some


@dataclass(frozen=True)
class Catalogue:
    """The content of `values.json`: one call of one graph, with its values at each stage."""

    graph: str
    number: int  # counts the calls that a process recorded
    nodes: tuple[Node, ...]
    stages: tuple[StageValues, ...]
    environment: dict[str, Any] = field(default_factory=dict)
    # The verdict on the call. For each stage that is wrong, a sentence on its first fault;
    faults: dict[str, str] = field(default_factory=dict)
    # and why some of the call was not judged, which is empty if all of it was.
    unjudged: str = "an older acccheck made the dump, and stored no verdict in it. Dump again"
    format: int = FORMAT.version

    def stage(self, name: str) -> StageValues:
        absent = StageValues(name, missing="the dump does not hold this stage")
        return next((found for found in self.stages if found.stage == name), absent)

    def save(self, folder: Path) -> None:
        write_text(folder / FILE, to_json(self) + "\n")

    @classmethod
    def load(cls, folder: Path) -> Catalogue:
        with FORMAT.open(folder / FILE) as data:
            return from_data(cls, data)


class Store:
    """A folder of tensors, so that a model's intermediate values need not fit in memory."""

    def __init__(self, folder: Path, reserve: Callable[[int], bool] = lambda size: True) -> None:
        """`folder` holds `values.json`. `reserve` tells whether so many bytes may be written."""
        self.folder, self._reserve = folder, reserve
        self.is_full = False  # whether a tensor has been left out
        self._checked: set[Path] = set()

    def put(self, value: ValueEntry, tensor: Tensor) -> ValueEntry:
        """The value with its form, and with its file or the reason why it has none."""
        dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
        dtype = str(dense.dtype).removeprefix("torch.")
        value = dataclasses.replace(value, shape=tuple(dense.shape), dtype=dtype)
        own = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense)
        digest = hashlib.sha256(f"{value.shape}{dtype}".encode())
        digest.update(own.view(-1).view(torch.uint8).numpy().data)
        path = self.folder / FOLDER / f"{digest.hexdigest()[:32]}.pth"
        if not path.exists():
            if not self._reserve(own.nbytes):
                self.is_full = True
                return dataclasses.replace(value, file="", missing=FULL)
            path.parent.mkdir(exist_ok=True)
            with atomic(path) as file:
                torch.save(own, file)
        return dataclasses.replace(value, file=path.name, missing="")

    def put_inputs(self, arguments: Mapping[str, Any], *, backward: bool) -> list[ValueEntry]:
        """Stores the tensors that one pass is given."""
        return [
            self.put(ValueEntry(name, INPUT, backward=backward), tensor)
            for name, tensor in arguments.items()
            if isinstance(tensor, Tensor) and name.startswith(TANGENT) == backward
        ]

    def put_outputs(
        self, tensors: Mapping[str, Tensor], labels: Iterable[str], random: Collection[str] = ()
    ) -> list[ValueEntry]:
        values = (
            ValueEntry(label, OUTPUT, backward=label.startswith(GRADIENT), random=label in random)
            for label in labels
        )
        return [self.put(value, tensors[value.name]) for value in values if value.name in tensors]

    def get(self, value: ValueEntry) -> Tensor:
        """Mapped, so that only the pages in use take memory."""
        path = self.folder / FOLDER / Path(value.file).name
        if path not in self._checked:
            require_archive(path)
            self._checked.add(path)
        try:
            tensor = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception:  # torch.load raises many kinds for a bad file
            raise InputError(f"{path} is damaged") from None
        if not isinstance(tensor, Tensor) or tuple(tensor.shape) != value.shape:
            raise InputError(f"{path} is not the tensor that the dump lists")
        return tensor
