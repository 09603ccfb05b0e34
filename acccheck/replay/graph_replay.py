"""What the `replay.py` of a wrong graph runs."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..base import precision
from ..base.errors import InputError
from ..tolerance import Tolerances
from ..trace.graph_outputs import GraphOutputs
from ..trace.graph_recorder import Run, record
from ..verdict.decide import Criteria
from ..verdict.graph.comparison import Comparison, compare
from .graph_dump import GraphDump, read_index

_AGREES, _MISMATCH, _NO_VERDICT = 0, 1, 2


def main(folder: Path, arguments: Sequence[str]) -> int:
    try:
        return _replay(folder, arguments)
    except InputError as error:
        print(f"cannot run: {error}", file=sys.stderr)
    except Exception as error:
        print(f"cannot run: {type(error).__name__}: {error}", file=sys.stderr)
    return _NO_VERDICT


def _replay(folder: Path, arguments: Sequence[str]) -> int:
    if len(arguments) > 1:
        raise InputError("usage: python replay.py [data_fail_N.pth]")
    device = _device(read_index(folder)["facts"]["devices"])
    dump = GraphDump.load(folder / Path(arguments[0]).name if arguments else folder, device)
    facts = dump.facts
    precision.set_flags(facts.get("precision", {}))
    print(f"Stage: {facts['stage']}, culprit: {facts['culprit']}, source: {facts['source']}")
    if facts["comparator"]:
        print("The run had a comparator of its own, which this replay lacks.")
    eager = _run(folder, "eager", dump, device)
    if facts.get("eager_error"):
        return _rejected(folder, eager, dump, device)
    if eager.error:
        raise InputError(f"eager.py raises {eager.error}")
    status = _AGREES
    for name in ("before", "after"):
        if name not in dump.traces:
            continue
        run = _run(folder, name, dump, device)
        if run.error and not (name == "after" and facts["error"]):
            raise InputError(f"{name}.py raises {run.error}")
        if run.error:
            print(f"{name}.py: MISMATCH: it raises {run.error}")
        # That of the last graph is the script's.
        status = _MISMATCH if run.error else _judge(f"{name}.py", eager, run.outcome, dump)
    if "after" not in dump.traces:
        print("Generated code is not run again: its results are the saved ones.")
        saved = dump.actual
        values = {k: v.to(eager.outcome.values[k].device) for k, v in saved.values.items()}
        outcome = GraphOutputs(eager.outcome.values | values, saved.aliases)
        status = _judge("generated code", eager, outcome, dump)
    # These traces have neither autograd nor the effects in them, so the finding stands as it was.
    for text in facts["differences"] if status == _AGREES and _is_beyond_traces(facts) else ():
        print(f"the compiled call: MISMATCH: {text}")
        status = _MISMATCH
    return status


def _is_beyond_traces(facts: dict[str, Any]) -> bool:
    return bool({"HISTORY", "IDENTITY"}.intersection(facts.get("kinds", ()))) or not facts["labels"]


def _rejected(folder: Path, eager: Run, dump: GraphDump, device: str) -> int:
    """For a call that eager refused, and the compiled graph did not."""
    if not eager.error:
        print("eager.py does not raise here.")
        return _AGREES
    print(f"eager.py raises {eager.error}")
    if "after" in dump.traces and (error := _run(folder, "after", dump, device).error):
        print(f"after.py: agrees with eager.py: it raises {error}")
        return _AGREES
    print(f"{'after.py' if 'after' in dump.traces else 'generated code'}: MISMATCH: it returns")
    return _MISMATCH


def _device(recorded: Sequence[str]) -> str:
    kind = next((name.partition(":")[0] for name in recorded if name != "cpu"), "cpu")
    if torch.get_device_module(kind).is_available():
        return kind
    print(f"No {kind} device here: running on the CPU.")
    return "cpu"


def _run(folder: Path, name: str, dump: GraphDump, device: str) -> Run:
    graph, trace = runpy.run_path(str(folder / f"{name}.py"))["graph"], dump.traces[name]

    def call(values: dict[str, object]) -> dict[str, object]:
        return graph(**{key: values[key] for key in trace.inputs}, **trace.constants, device=device)

    return record(call, dump.snapshot.arguments, max_bytes=sys.maxsize)


def _judge(name: str, eager: Run, outcome: GraphOutputs, dump: GraphDump) -> int:
    """Prints how an outcome compares with eager's, and gives the exit status for it."""
    tolerance = dump.facts["tolerance"]
    criteria = Criteria(tolerance and Tolerances.parse(tolerance), max_bytes=sys.maxsize)
    found = compare(eager, dump.snapshot.arguments, outcome, criteria, dump.facts["labels"])
    if "NOT_FINITE" in dump.facts.get("kinds", ()):
        found = Comparison(found.not_finite)
    for difference in found.differences:
        print(f"{name}: MISMATCH: {difference.describe()}\n  {difference.mismatch.describe()}")
    if found.differences:
        return _MISMATCH
    if found.undecided:
        print(f"{name}: UNDECIDED: {found.undecided}")
        return _NO_VERDICT
    print(f"{name}: agrees with eager.py")
    return _AGREES
