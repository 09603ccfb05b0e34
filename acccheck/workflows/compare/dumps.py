"""Finds the dumped graphs in the folder that the user names, and loads one stage of each.

Pairs the graphs, nodes and inputs of two dumps, or tells that they are of different code.
"""

from __future__ import annotations

import dataclasses
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base import dump_files
from ...base.dump_files import require_whole
from ...base.errors import InputError
from ...graph_check.values import pairing
from ...graph_check.values import store as catalogue
from ...graph_check.values.recording import inputs_of, outputs_of, stage_values
from ...graph_check.values.store import (
    INPUT,
    SUMMED,
    Catalogue,
    Node,
    StageValues,
    Store,
    ValueEntry,
)
from ...graphs.stage import Stage
from ...replay.graph_replay import GraphDump
from ...settings import Globs
from ...trace import graph_trace
from ...trace.graph_recorder import record
from ...trace.graph_trace import Trace

# The dump of a wrong graph also has the graphs on either side of the guilty rewrite.
STAGES = (*(stage.value for stage in Stage), "before", "after")
_RANK = re.compile(r"_rank(\d+)")


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the values of one graph, from one dump, at one compiler stage."""

    graph: str
    nodes: tuple[Node, ...]
    stage: StageValues
    store: Store
    environment: dict[str, Any]


@dataclass(frozen=True)
class ComparedDump:
    """The graph folders of the run that a path on the command line stands for."""

    folder: Path  # a run's, or one graph's
    graphs: tuple[Path, ...]
    others: int = 0  # runs beside it that were passed over

    @classmethod
    def find(cls, path: Path) -> ComparedDump:
        """Searches in and below `path`, and takes the newest run of the lowest rank."""
        if not path.exists():
            raise InputError(f"{path} does not exist")
        path = path if path.is_dir() else path.parent
        runs = defaultdict(list)
        for name in (catalogue.FILE, dump_files.GRAPHS):
            for index in sorted(path.rglob(name)):
                runs[index.parent if index.parent == path else index.parent.parent].append(index)
        if not runs:
            raise InputError(_why_none(path))
        run = max(runs, key=lambda r: (-_rank(r), max(i.stat().st_mtime_ns for i in runs[r])))
        return cls(run, tuple(index.parent for index in runs[run]), len(runs) - 1)

    def sides(self, stage: str, wanted: Globs, scratch: Path) -> list[Side]:
        """Loads the wanted graphs at one stage, in the order in which they first ran."""
        found, names = [], []
        for folder in self.graphs:
            if (folder / catalogue.FILE).is_file():
                listed = Catalogue.load(folder)
                names.append(name := listed.graph)
                side = Side(
                    name, listed.nodes, listed.stage(stage), Store(folder), listed.environment
                )
                found.append((listed.number, side))
            else:
                require_whole(folder)
                dump = GraphDump.load(folder)
                names.append(name := dump.snapshot.name)
                if is_wanted(name, wanted):
                    found.append((len(found), _replayed(dump, stage, Store(scratch))))
        sides = [side for _, side in sorted(found, key=lambda pair: pair[0])]
        if not (sides := [side for side in sides if is_wanted(side.graph, wanted)]):
            raise InputError(f"--graph matches no graph of {self.folder}: {', '.join(names)}")
        return sides


def stage_named(text: str) -> str:
    """A stage's name, or a part that is in only one, such as `aot` or `code`."""
    text = text.strip().lower().replace("-", "_")
    found = [name for name in STAGES if text in name]
    if len(found) != 1:
        raise InputError(f"{text!r} is not one stage; the stages are {', '.join(STAGES)}")
    return found[0]


def is_wanted(graph: str, globs: Globs) -> bool:
    return globs.matches(graph, graph.partition("#")[0])


def _rank(run: Path) -> int:
    return int(match[1]) if (match := _RANK.search(run.name)) else 0


def _why_none(path: Path) -> str:
    advice = "Run the program with ACCCHECK=dump, and leave ACCCHECK_STAGES on"
    if (path / dump_files.UNIT).is_file():
        return f"{path} holds one kernel, and compare works on graphs. Name the folder above it"
    return f"there are no values of a graph in or below {path}. {advice}"


def _replayed(dump: GraphDump, stage: str, store: Store) -> Side:
    """A failure's dump holds graphs and inputs, so its values are computed here, on the CPU."""
    arguments, missing = dump.snapshot.arguments, ""
    values = [v for way in (False, True) for v in inputs_of(arguments, store, backward=way)]
    if stage == Stage.CODE.value:
        values += outputs_of(dump.actual.values, (), store)
        missing = "the dump of a failure has only the wrong outputs of generated code"
    elif stage not in dump.traces:
        values, missing = [], f"the dump of this failure has only {', '.join(dump.traces)}"
    else:
        try:
            values += _values_of(dump.traces[stage], arguments, store)
        except RuntimeError as error:
            values, missing = [], f"run eagerly, this graph raises {error}"
    origins = {step.origin.node: step.origin for step in dump.traces["eager"].steps}
    nodes = tuple(Node(name, name, origin.source or "") for name, origin in origins.items() if name)
    return Side(dump.snapshot.name, nodes, StageValues(stage, tuple(values), missing), store, {})


def _values_of(trace: Trace, arguments: dict[str, Any], store: Store) -> Iterator[ValueEntry]:
    run = record(trace.run, arguments, max_bytes=sys.maxsize)
    if run.error:
        raise RuntimeError(run.error)
    for backward in (False, True):
        if labels := pairing.seen_labels(trace, backward=backward):
            yield from stage_values(dataclasses.replace(run, trace=trace), arguments, labels, store)


class Unrelated(Exception):
    """Two graphs cannot be compared. The message says why."""


def paired(first: Sequence[Side], second: Sequence[Side]) -> list[tuple[Side | None, Side | None]]:
    """Pairs graphs by name. If both sides have equally many left over, those pair up in order."""
    ours, theirs = _by_name(first), _by_name(second)
    left = [key for key in ours if key not in theirs], [key for key in theirs if key not in ours]
    if len(left[0]) == len(left[1]):
        theirs |= {own: theirs.pop(other) for own, other in zip(*left, strict=True)}
    return [(ours.get(key), theirs.get(key)) for key in {**ours, **theirs}]


def renaming(first: Side, second: Side) -> dict[str, str]:
    """Maps the first's names of nodes, inputs and labels to the second's. Raises `Unrelated`."""
    for side in (first, second):
        if all(value.role == INPUT for value in side.stage.values):
            why = side.stage.missing or "the graph computes nothing"
            raise Unrelated(f"it has no values at stage {side.stage.stage}: {why}")
    names = _nodes(first.nodes, second.nodes)
    names |= {own + SUMMED: other + SUMMED for own, other in names.items()}
    for own, other in _inputs(first, second).items():
        names |= {
            kind + own: kind + other for kind in ("", graph_trace.INPUT, graph_trace.GRADIENT)
        }
    return names


def _by_name(sides: Sequence[Side]) -> dict[tuple[str, int], Side]:
    """Keys each graph by name and occurrence, since names repeat after Dynamo is reset."""
    turns: Counter[str] = Counter()
    found = {}
    for side in sides:
        found[side.graph, turns[side.graph]] = side
        turns[side.graph] += 1
    return found


def _nodes(ours: Sequence[Node], theirs: Sequence[Node]) -> dict[str, str]:
    shared = pairing.paired_nodes(ours, theirs)
    if 2 * len(shared) < min(len(ours), len(theirs)):
        raise Unrelated(
            f"the two graphs are of different code: of their {len(ours)} and {len(theirs)} nodes, "
            f"only {len(shared)} are the same ops in the same order"
        )
    return {node.name: shared.get(node.name, f"{node.name} of the first") for node in ours}


def _inputs(first: Side, second: Side) -> dict[str, str]:
    ours, theirs = (
        [value.name for value in side.stage.values if value.role == INPUT and not value.backward]
        for side in (first, second)
    )
    left = [name for name in ours if name not in theirs], [n for n in theirs if n not in ours]
    if len(left[0]) == len(left[1]):
        return dict(zip(*left, strict=True))
    if left[0] and left[1]:
        raise Unrelated(
            f"the two graphs take different inputs: only the first has {left[0][0]}, "
            f"and only the second has {left[1][0]}"
        )
    return {}
