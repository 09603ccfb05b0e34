"""What the `replay.py` of a wrong graph runs."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ..errors import InputError
from ..tolerance import Tolerances
from .comparison import Criteria, compare
from .dump import GraphDump, read_index
from .outcome import Outcome
from .recorder import Run, record


def main(folder: Path, arguments: Sequence[str]) -> int:
    try:
        return _replay(folder, arguments)
    except InputError as error:
        print(f"cannot run: {error}", file=sys.stderr)
    except Exception as error:
        print(f"cannot run: {type(error).__name__}: {error}", file=sys.stderr)
    return 2


def _replay(folder: Path, arguments: Sequence[str]) -> int:
    if len(arguments) > 1:
        raise InputError("usage: python replay.py [data_fail_N.pth]")
    device = _device(read_index(folder)["facts"]["devices"])
    dump = GraphDump.load(folder / Path(arguments[0]).name if arguments else folder, device)
    facts = dump.facts
    print(f"Stage: {facts['stage']}, culprit: {facts['culprit']}, source: {facts['source']}")
    if facts["comparator"]:
        print("The run had a comparator of its own, which this replay lacks.")
    eager = _run(folder, "eager", dump, device)
    if eager.error:
        raise InputError(f"eager.py raises {eager.error}")
    wrong = False
    for name in ("before", "after"):
        if name not in dump.traces:
            continue
        run = _run(folder, name, dump, device)
        if run.error and not (name == "after" and facts["error"]):
            raise InputError(f"{name}.py raises {run.error}")
        if run.error:
            print(f"{name}.py: MISMATCH: it raises {run.error}")
        differs = bool(run.error) or _differs(f"{name}.py", eager, run.outcome, dump)
        wrong |= differs and name == "after"
    if "after" not in dump.traces:
        print("Generated code is not run again: its results are the saved ones.")
        saved = dump.actual
        values = {k: v.to(eager.outcome.values[k].device) for k, v in saved.values.items()}
        outcome = Outcome(eager.outcome.values | values, saved.aliases)
        wrong = _differs("generated code", eager, outcome, dump)
    return int(wrong)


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


def _differs(name: str, eager: Run, outcome: Outcome, dump: GraphDump) -> bool:
    tolerance = dump.facts["tolerance"]
    criteria = Criteria(tolerance and Tolerances.parse(tolerance), max_bytes=sys.maxsize)
    found = compare(eager, dump.snapshot.arguments, outcome, criteria, dump.facts["labels"])
    for difference in found.differences:
        print(f"{name}: MISMATCH: {difference.describe()}\n  {difference.mismatch.describe()}")
    if not found.differences:
        print(f"{name}: agrees with eager.py")
    return bool(found.differences)
