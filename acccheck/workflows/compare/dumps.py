"""Finds the dumped graphs in the folder that the user names, and loads one stage of each."""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ...base import dump_files
from ...base.errors import InputError
from ...graph_check.values import FILE, INPUT, Catalogue, Node, StageValues, Store
from ...graph_check.values.pairing import seen_labels
from ...graph_check.values.recording import stage_values
from ...graphs.stage import Stage
from ...replay.graph_replay import GraphDump
from ...settings import Globs
from ...trace.graph_recorder import record

_IN_ORDER = [stage.value for stage in Stage]
# The dump of a wrong graph also has the graphs on either side of the guilty rewrite.
STAGES = (*_IN_ORDER, "before", "after")
_GO_UP = "Name the folder above it"
_DUMP_IT = "Run the program with ACCCHECK=dump, and leave ACCCHECK_STAGES on"


@dataclass(frozen=True)
class Side:
    """One side of a comparison: the values of one graph, from one dump, at one compiler stage."""

    folder: Path
    catalogue: Catalogue
    stage: StageValues
    store: Store

    @property
    def graph(self) -> str:
        return self.catalogue.graph

    def at(self, stage: str) -> Side:
        return replace(self, stage=self.catalogue.stage(stage))

    def inputs(self) -> list[str]:
        return [v.name for v in self.stage.values if v.role == INPUT and not v.backward]

    def faults(self) -> list[str]:
        """What the verdict found wrong with this stage, or with an earlier one."""
        count = _IN_ORDER.index(name) + 1 if (name := self.stage.stage) in _IN_ORDER else 0
        return [text for at, text in self.catalogue.faults.items() if at in _IN_ORDER[:count]]

    def unjudged(self) -> str:
        """Why this stage is not known to be within rounding of eager. Empty if it is."""
        if (name := self.stage.stage) == Stage.CODE.value:
            return self.catalogue.unjudged
        is_eager = name == Stage.EAGER.value
        return "" if is_eager else f"stage {name} has no verdict; {Stage.CODE.value} has"


class ComparedDump:
    """The dumped graphs of the run that a path on the command line stands for.

    It searches in and below the path, and takes the newest run of the lowest rank. `folder` is that
    run's folder, or a graph's if the path names one.
    """

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        path = path if path.is_dir() else path.parent
        runs = defaultdict(list)
        for index in (*sorted(path.rglob(FILE)), *sorted(path.rglob(dump_files.GRAPHS))):
            runs[index.parent if index.parent == path else index.parent.parent].append(index)
        if not runs and (path / dump_files.UNIT).is_file():
            raise InputError(f"{path} holds one kernel, and compare works on graphs. {_GO_UP}")
        if not runs:
            raise InputError(f"there are no values of a graph in or below {path}. {_DUMP_IT}")
        run = max(runs, key=lambda r: (-_rank(r), max(i.stat().st_mtime_ns for i in runs[r])))
        self.folder, self._runs = run, len(runs)
        self._graphs = [index.parent for index in runs[run]]

    def sides(self, stage: str, wanted: Globs, scratch: Path) -> list[Side]:
        """Loads the wanted graphs at one stage, in the order in which they first ran."""
        found = []
        for folder in self._graphs:
            if (folder / FILE).is_file():
                catalogue, store = Catalogue.load(folder), Store(folder)
            else:
                store = Store(scratch)
                catalogue = _replayed(folder, stage, wanted, store)
            found.append(Side(folder.resolve(), catalogue, catalogue.stage(stage), store))
        found.sort(key=lambda side: side.catalogue.number)
        if not (sides := [side for side in found if _is_wanted(side.graph, wanted)]):
            names = ", ".join(side.graph for side in found)
            raise InputError(f"--graph matches no graph of {self.folder}: {names}")
        return sides

    def describe(self, side: Side) -> str:
        facts = side.catalogue.environment
        made = f" (torch {facts.get('torch')}, {facts.get('gpu') or 'CPU'})" if facts else ""
        chosen = f", chosen from {self._runs} runs" if self._runs > 1 else ""
        return f"{side.stage.stage} of {self.folder}{made}{chosen}"


def stage_named(text: str) -> str:
    """The stage that the user means. A unique part of its name will do, such as `aot`."""
    text = text.strip().lower().replace("-", "_")
    found = [name for name in STAGES if text in name]
    if len(found) != 1:
        raise InputError(f"{text!r} is not one stage; the stages are {', '.join(STAGES)}")
    return found[0]


def _is_wanted(graph: str, globs: Globs) -> bool:
    return globs.matches(graph, graph.partition("#")[0])


def _rank(run: Path) -> int:
    return int(match[1]) if (match := re.search(r"_rank(\d+)", run.name)) else 0


def _replayed(folder: Path, stage: str, wanted: Globs, store: Store) -> Catalogue:
    """A failure's dump holds graphs and inputs, so its values are computed here, on the CPU."""
    dump_files.require_whole(folder)
    dump = GraphDump.load(folder)
    name, arguments, missing = dump.snapshot.name, dump.snapshot.arguments, ""
    if not _is_wanted(name, wanted):
        return Catalogue(name, 0, (), ())
    values = [v for way in (False, True) for v in store.put_inputs(arguments, backward=way)]
    if stage == Stage.CODE.value:
        values += store.put_outputs(dump.actual.values, dump.actual.values)
        missing = "the dump of a failure has only the wrong outputs of generated code"
    elif (trace := dump.traces.get(stage)) is None:
        values, missing = [], f"the dump of this failure has only {', '.join(dump.traces)}"
    elif (run := record(trace.run, arguments, max_bytes=sys.maxsize)).error:
        values, missing = [], f"run eagerly, this graph raises {run.error}"
    else:
        run = replace(run, trace=trace)
        for backward in (False, True):
            labels = seen_labels(trace, backward=backward)
            values += stage_values(run, arguments, labels, store, backward)
    origins = {step.origin.node: step.origin for step in dump.traces["eager"].steps}
    nodes = tuple(Node(node, node, origin.source or "") for node, origin in origins.items() if node)
    fault = {dump.facts["stage"]: f"the graph {name} failed its check"}
    stages = (StageValues(stage, tuple(values), missing),)
    return Catalogue(name, 0, nodes, stages, faults=fault, unjudged="the dump is that of a failure")
