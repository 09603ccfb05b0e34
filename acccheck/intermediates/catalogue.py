"""`values.json`: which values a call of a graph had at each stage, and where each came from."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..base.files import write_text
from ..base.formats import FileFormat, from_data, to_json

FORMAT = FileFormat("a list of values", 1)
FILE = "values.json"
# What a value is to the graph: given to it, on the way to a node's result, such a result, or seen
# by the caller.
INPUT, INNER, RESULT, OUTPUT = "input", "inner", "result", "output"
# After the name of a node: the sum of its gradient and those that came before, for one tensor.
SUMMED = " (summed)"
RANDOM = "depends on random numbers"


@dataclass(frozen=True)
class ValueEntry:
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
    graph: str
    number: int  # counts the calls that a process recorded
    nodes: tuple[Node, ...]
    stages: tuple[StageValues, ...]
    environment: dict[str, Any] = field(default_factory=dict)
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
